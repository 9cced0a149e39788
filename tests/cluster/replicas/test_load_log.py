import logging
import queue
import re
from logging.handlers import QueueHandler
from types import SimpleNamespace

from tests.support.inprocess import inprocess_server
from tests.support.tiny import save_tiny
from truedraft_cluster.config import ServiceOptions
from truedraft_cluster.replicas import metrics as load_log
from truedraft_cluster.replicas.metrics import describe_load, read_metrics
from truedraft_cluster.scheduler.metrics import Metrics
from truedraft_workers.protocol.plan import RoundResult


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


def test_a_server_logs_its_work(tmp_path, caplog, monkeypatch):
    records = queue.Queue()
    caplog.set_level(logging.INFO, load_log.logger.name)
    monkeypatch.setattr(load_log.logger, "handlers", [QueueHandler(records)])

    with inprocess_server(save_tiny(tmp_path), service=ServiceOptions(log_seconds=0.02)) as served:
        served.client.generate("hi", max_tokens=200, ignore_eos=True)
        line = records.get(timeout=60).getMessage()

    assert re.fullmatch(r"prefill [\d.]+ tokens/s, decode .* KV cache \d+% used", line)
