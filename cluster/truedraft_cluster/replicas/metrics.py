"""The fleet's own metrics, and those of its replicas as one page.

The periodic log line with speed, acceptance and load.

Notices a drafter that is wrong so often that it probably belongs to another model.
"""

import asyncio
import logging
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from truedraft_cluster.protocol.engine import EngineRequest, Replica, ReplicaLostError, Update

_RECOVERY_BUCKETS = (1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640, 1280)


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
        """With the pages of the replicas that answered."""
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


logger = logging.getLogger(__name__)

Reading = Mapping[str, float]


async def log_load(replica: Replica, interval_seconds: float, index: int | None) -> None:
    """Runs until it is cancelled or the replica is lost. The only replica needs no `index`."""
    prefix = "" if index is None else f"replica {index}: "
    with suppress(ReplicaLostError):
        before, then = read_metrics(await replica.metrics()), time.monotonic()
        while True:
            await asyncio.sleep(interval_seconds)
            after, now = read_metrics(await replica.metrics()), time.monotonic()
            if line := describe_load(before, after, now - then):
                logger.info("%s%s", prefix, line, extra={"replica": index or 0})
            before, then = after, now


def read_metrics(text: bytes) -> Reading:
    """Those without labels, and the target's pool."""
    return {
        sample.name.removeprefix("truedraft_"): sample.value
        for family in text_string_to_metric_families(text.decode())
        for sample in family.samples
        if sample.labels in ({}, {"pool": "target"})
    }


def describe_load(before: Reading, after: Reading, seconds: float) -> str | None:
    """None if there was no work."""

    def grown(counter: str) -> float:
        return after.get(f"{counter}_total", 0) - before.get(f"{counter}_total", 0)

    running, queued = after.get("running_requests", 0), after.get("queued_requests", 0)
    if not (grown("rounds") or running or queued):
        return None
    prefilled = grown("prompt_tokens") - grown("cached_prompt_tokens")
    parts = [
        f"prefill {prefilled / seconds:.1f} tokens/s",
        f"decode {grown('generation_tokens') / seconds:.1f} tokens/s",
    ]
    accepted = grown("spec_accepted_drafts")
    if passes := grown("spec_verify_passes"):
        parts.append(f"{1 + accepted / passes:.2f} tokens a pass")
    if proposed := grown("spec_proposed_drafts"):
        parts.append(f"{accepted / proposed:.0%} of drafts accepted")
    kv_use = after["kv_cache_used_tokens"] / after["kv_cache_capacity_tokens"]
    parts += [f"{running:.0f} running", f"{queued:.0f} queued", f"KV cache {kv_use:.0%} used"]
    return ", ".join(parts)


_LOWEST_SHARE = 0.1
"""A drafter that fits gets about half or more, and an unrelated one next to none."""
_ALLOWANCE = 2
"""Right guesses that bad luck may have cost. Few, since `--width auto` soon stops asking."""
_HIGHEST_TEMPERATURE = 1.0


class DrafterWatch:
    """Goes by the network's first guess in a round, which neither lookup nor the width changes.

    It sees all replicas and outlasts their rebuilds, so it warns once.
    """

    def __init__(self) -> None:
        self._guesses = self._right = 0
        self._warned = False

    def observe(self, request: EngineRequest, update: Update) -> None:
        if self._warned or update.first_guess_right is None or not _is_fair(request):
            return
        self._guesses += 1
        self._right += update.first_guess_right
        if self._right + _ALLOWANCE < _LOWEST_SHARE * self._guesses:
            self._warned = True
            logger.warning(
                "the drafter's first guess was right in only %d of %d rounds, so it probably "
                "belongs to another model. Output is unaffected; for speed, use another --draft "
                "or adapt this one with truedraft train-draft",
                self._right,
                self._guesses,
            )


def _is_fair(request: EngineRequest) -> bool:
    """Masks, biases and the noise of a high temperature can choose a token for both models."""
    sampling = request.sampling
    steered = request.grammar is not None or sampling.logit_bias
    return not steered and sampling.temperature <= _HIGHEST_TEMPERATURE
