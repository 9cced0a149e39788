import logging
import queue
import re
from dataclasses import replace
from logging.handlers import QueueHandler
from types import SimpleNamespace

import pytest

from tests.support.inprocess import inprocess_server
from tests.support.tiny import save_tiny, save_tiny_dflash
from truedraft_cluster.config import ServiceOptions
from truedraft_cluster.protocol.engine import EngineRequest, Update
from truedraft_cluster.replicas.metrics import (
    AcceptanceMonitor,
    describe_load,
    logger,
    read_metrics,
)
from truedraft_cluster.scheduler.metrics import Metrics
from truedraft_workers.protocol.disk import DiskCounts, DiskResult, DiskStep
from truedraft_workers.protocol.plan import RoundResult
from truedraft_workers.protocol.sampling_params import SamplingParams

ENOUGH_ROUNDS = 21
REQUEST = EngineRequest("id", (1,), 10, SamplingParams())


def test_the_line_covers_only_its_interval_and_only_if_there_was_work():
    metrics = Metrics()
    for kind, used in (("target", 1), ("draft", 3)):
        metrics.watch_pool(kind, SimpleNamespace(size=4, used=used, cached=0))

    def work(proposed, accepted):
        metrics.prompt_tokens.inc(100)
        metrics.cached_prompt_tokens.inc(32)
        metrics.generation_tokens.inc(9)
        for _ in range(2):
            metrics.record_pass(proposed, accepted)
        metrics.record_round(RoundResult((), 0, 0), 0, ())
        return read_metrics(metrics.render())

    first, second = work(8, 0), work(4, 3)
    metrics.running_requests.set(2)
    metrics.queued_requests.set(5)
    plain = work(0, 0)

    assert describe_load(first, first, 2) is None
    assert describe_load(first, second, 2) == (
        "prefill 34.0 tokens/s, decode 4.5 tokens/s, 4.00 tokens a pass, 75% of drafts accepted, "
        "0 running, 0 queued, KV cache 25% used"
    )
    assert "1.00 tokens a pass, 2 running, 5 queued" in describe_load(second, plain, 2)

    metrics.record_disk(DiskStep(), DiskResult((), 0, False, DiskCounts(5, failed=3), 0, 0))
    line = describe_load(plain, work(0, 0), 2)
    assert line.endswith(", 3 files could not be written to --cache-dir")


def test_a_server_logs_its_work(tmp_path, caplog, monkeypatch):
    records = queue.Queue()
    caplog.set_level(logging.INFO, logger.name)
    monkeypatch.setattr(logger, "handlers", [QueueHandler(records)])

    with inprocess_server(save_tiny(tmp_path), service=ServiceOptions(log_seconds=0.02)) as served:
        served.client.generate("hi", max_tokens=200, ignore_eos=True)
        line = records.get(timeout=60).getMessage()

    assert re.fullmatch(r"prefill [\d.]+ tokens/s, decode .* KV cache \d+% used", line)


def misfit_warnings(caplog):
    return [each for each in caplog.records if "belongs to another model" in each.getMessage()]


@pytest.mark.parametrize(("draft", "warnings"), [("dflash", 1), ("bare", 0), ("lookup", 0)])
def test_only_another_model_s_drafter_gets_a_warning_and_only_one(
    tmp_path, caplog, draft, warnings
):
    model = save_tiny(tmp_path / "model")
    drafts = {"dflash": save_tiny_dflash(tmp_path / "dflash", model), "bare": model}
    with inprocess_server(model, drafts.get(draft, draft), width=1) as served:
        served.client.generate("Hello", max_tokens=4 * ENOUGH_ROUNDS, ignore_eos=True)
    assert [each.levelno for each in misfit_warnings(caplog)] == [logging.WARNING] * warnings


@pytest.mark.parametrize(
    "steered",
    [
        replace(REQUEST, grammar="start: /a+/"),
        replace(REQUEST, sampling=SamplingParams(temperature=1.5)),
        replace(REQUEST, sampling=SamplingParams(logit_bias=((3, 100.0),))),
    ],
    ids=["grammar", "temperature", "bias"],
)
def test_a_steered_request_neither_blames_nor_clears_a_drafter(caplog, steered):
    monitor = AcceptanceMonitor()
    for right in (False, True):
        for _ in range(2 * ENOUGH_ROUNDS):
            monitor.observe(steered, Update("id", first_choice_right=right))
            monitor.observe(REQUEST, Update("id"))
    assert not misfit_warnings(caplog)
    for _ in range(ENOUGH_ROUNDS):
        monitor.observe(REQUEST, Update("id", first_choice_right=False))
    assert len(misfit_warnings(caplog)) == 1


def test_a_weak_drafter_that_fits_gets_no_warning(caplog):
    monitor = AcceptanceMonitor()
    for index in range(10 * ENOUGH_ROUNDS):
        monitor.observe(REQUEST, Update("id", first_choice_right=index % 8 == 7))
    assert not misfit_warnings(caplog)
