"""When a grammar's time costs its request its drafts, and when it does not."""

import pytest

from truedraft_cluster.scheduler.sequence import Pace, settle
from truedraft_workers.protocol.plan import StepResult

PASS_SECONDS = 0.02


def narrows(mask_seconds, masks, alone):
    """Whether it ever loses drafts, in rounds that each yield one token."""
    pace = Pace()
    seconds = masks * mask_seconds
    ran = {pace: StepResult((1,), masks - 1, 0, 0, grammar_seconds=seconds, grammar_masks=masks)}
    if not alone:
        ran[Pace()] = StepResult((1,), 0, 0, 0)
    for _ in range(100):
        settle([pace], ran, PASS_SECONDS + seconds)
        if pace.narrow_steps or pace.rests:
            return True
    return False


@pytest.mark.parametrize("alone", [False, True])
def test_usual_masks_for_many_wrong_guesses_are_free(alone):
    assert not narrows(0.0005, 32, alone)


def test_slow_masks_cost_drafts_only_where_others_wait():
    assert narrows(0.02, 5, alone=False)
    assert not narrows(0.02, 5, alone=True)


def test_a_request_alone_may_not_keep_the_next_arrival_waiting_for_long():
    assert narrows(0.02, 32, alone=True)
