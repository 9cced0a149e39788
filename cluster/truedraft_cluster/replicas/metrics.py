"""What the front door reports about its replicas: metrics, the load log, and a poor drafter."""

import asyncio
import logging
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from truedraft_cluster.protocol.engine import EngineRequest, Replica, ReplicaLostError, Update

logger = logging.getLogger(__name__)

_Samples = Mapping[str, float]

_RECOVERY_BUCKETS = (1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640, 1280)
_MIN_ACCEPTANCE_RATE = 0.1
"""The drafter of the right model has a rate of about half or more, and any other next to none."""
_ALLOWANCE = 2
"""Accepted tokens that bad luck may have cost. They are few, as `--width auto` soon stops."""
_MAX_TEMPERATURE = 1.0


class PoolMetrics:
    def __init__(self, replicas: int) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._labelled = replicas > 1
        self._registry = registry = CollectorRegistry()
        up = Gauge("truedraft_replica_up", "1 while it serves.", ["replica"], registry=registry)
        restarts = Counter(
            "truedraft_replica_restarts", "Times that it was lost.", ["replica"], registry=registry
        )
        self.up = [up.labels(index) for index in range(replicas)]
        for gauge in self.up:
            gauge.set(1)
        self.restarts = [restarts.labels(index) for index in range(replicas)]
        self.recovery = Histogram(
            "truedraft_recovery_seconds",
            "From noticing a loss until that replica serves again.",
            buckets=_RECOVERY_BUCKETS,
            registry=registry,
        )
        self.resumed = Counter(
            "truedraft_resumed_requests", "Requests that outlived their replica.", registry=registry
        )
        self.crashing = Counter(
            "truedraft_crashing_requests", "Requests failed for causing a loss.", registry=registry
        )
        self.waiting = Gauge(
            "truedraft_waiting_requests", "Requests that are on no replica.", registry=registry
        )

    def render(self, pages: Mapping[int, bytes]) -> bytes:
        """Joins the pool's metrics with the replicas' pages, labelled if there are several."""
        own = generate_latest(self._registry)
        if not self._labelled:
            return b"".join([*pages.values(), own])
        merged: dict[str, Metric] = {}
        for index, page in pages.items():
            for family in text_string_to_metric_families(page.decode()):
                empty = Metric(family.name, family.documentation, family.type)
                merged.setdefault(family.name, empty).samples += [
                    sample._replace(labels={**sample.labels, "replica": str(index)})
                    for sample in family.samples
                ]
        return generate_latest(_Families(merged.values())) + own


class _Families:
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


async def log_load(replica: Replica, interval_seconds: float, index: int | None) -> None:
    """Logs speed and load until it is cancelled or the replica is lost. A lone one has no index."""
    prefix = "" if index is None else f"replica {index}: "
    with suppress(ReplicaLostError):
        before, then = read_metrics(await replica.metrics()), time.monotonic()
        while True:
            await asyncio.sleep(interval_seconds)
            after, now = read_metrics(await replica.metrics()), time.monotonic()
            if line := describe_load(before, after, now - then):
                logger.info("%s%s", prefix, line, extra={"replica": index or 0})
            before, then = after, now


def read_metrics(text: bytes) -> _Samples:
    """Reads the samples without labels, and those of the target's pool and of failed writes."""
    return {
        sample.name.removeprefix("truedraft_"): sample.value
        for family in text_string_to_metric_families(text.decode())
        for sample in family.samples
        if sample.labels in ({}, {"pool": "target"}, {"outcome": "failed"})
    }


def describe_load(before: _Samples, after: _Samples, seconds: float) -> str | None:
    """The log line for an interval, or None if there was no work in it."""

    def increase(counter: str) -> float:
        return after.get(f"{counter}_total", 0) - before.get(f"{counter}_total", 0)

    running, queued = after.get("running_requests", 0), after.get("queued_requests", 0)
    if not (increase("rounds") or running or queued):
        return None
    prefilled = increase("prompt_tokens") - increase("cached_prompt_tokens")
    parts = [
        f"prefill {prefilled / seconds:.1f} tokens/s",
        f"decode {increase('generation_tokens') / seconds:.1f} tokens/s",
    ]
    accepted = increase("spec_accepted_drafts")
    if passes := increase("spec_verify_passes"):
        parts.append(f"{1 + accepted / passes:.2f} tokens a pass")
    if proposed := increase("spec_proposed_drafts"):
        parts.append(f"{accepted / proposed:.0%} of drafts accepted")
    kv_use = after["kv_cache_used_tokens"] / after["kv_cache_capacity_tokens"]
    parts += [f"{running:.0f} running", f"{queued:.0f} queued", f"KV cache {kv_use:.0%} used"]
    if failed := increase("disk_cache_files"):
        parts.append(f"{failed:.0f} files could not be written to --cache-dir")
    return ", ".join(parts)


class AcceptanceMonitor:
    """Warns once if the acceptance rate is so low that the drafter must be another model's.

    It counts only the drafter's first token in a round, which neither lookup nor the width changes.
    """

    def __init__(self) -> None:
        self._proposed = self._accepted = 0
        self._warned = False

    def observe(self, request: EngineRequest, update: Update) -> None:
        if self._warned or update.first_choice_right is None or not _is_representative(request):
            return
        self._proposed += 1
        self._accepted += update.first_choice_right
        if self._accepted + _ALLOWANCE < _MIN_ACCEPTANCE_RATE * self._proposed:
            self._warned = True
            logger.warning(
                "the drafter's first token was accepted in only %d of %d rounds, so it probably "
                "belongs to another model. Output is unaffected; for speed, use another --draft "
                "or adapt this one with truedraft train-draft",
                self._accepted,
                self._proposed,
            )


def _is_representative(request: EngineRequest) -> bool:
    """A mask, a bias or a high temperature's noise can make both models choose the same token."""
    sampling = request.sampling
    steered = request.grammar is not None or sampling.logit_bias
    return not steered and sampling.temperature <= _MAX_TEMPERATURE
