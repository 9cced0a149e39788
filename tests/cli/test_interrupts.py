import signal
from contextlib import suppress

import pytest

from truedraft_cli import interrupts
from truedraft_cli.interrupts import Interrupted
from truedraft_workers.utils.startup import SetupError

pytestmark = pytest.mark.usefixtures("signal_handlers")


def test_a_second_signal_does_not_abort_the_clean_up():
    cleaned = False
    with pytest.raises(Interrupted) as first, interrupts.raised():
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            signal.raise_signal(signal.SIGINT)
            cleaned = True
    assert cleaned and first.value.number == signal.SIGTERM


def test_a_signal_does_not_abort_the_clean_up_after_a_failed_start():
    with pytest.raises((SetupError, Interrupted)) as ending, interrupts.raised():
        try:
            raise SetupError("truncated weights")
        finally:
            signal.raise_signal(signal.SIGINT)
    assert ending.type is SetupError


def test_a_swallowed_signal_does_not_silence_the_next():
    with pytest.raises(Interrupted), interrupts.raised():
        with suppress(Interrupted):
            signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)


def test_a_closed_terminal_counts_as_sigterm():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    with pytest.raises(Interrupted) as ending, interrupts.raised():
        signal.raise_signal(signal.SIGHUP)
    assert ending.value.number == signal.SIGTERM


def test_an_error_caused_by_a_signal_counts_as_the_signal():
    with pytest.raises(Interrupted), interrupts.raised():
        try:
            signal.raise_signal(signal.SIGINT)
        except Interrupted as interrupt:
            raise ImportError from interrupt


def test_an_error_after_a_signal_counts_as_the_signal_even_without_a_cause():
    with pytest.raises(Interrupted) as ending, interrupts.raised():
        with suppress(Interrupted):
            signal.raise_signal(signal.SIGTERM)
        raise ValueError("could not determine the shape of object")
    assert ending.value.number == signal.SIGTERM


def test_an_error_without_a_signal_stays_an_error():
    with pytest.raises(ValueError, match="a bug"), interrupts.raised():
        raise ValueError("a bug")


def test_nohup_is_respected():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with interrupts.raised():
        assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
