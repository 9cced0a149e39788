"""Estimates a step's time on more sockets and hosts than were measured. See docs/hardware.md."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from truedraft_workers.ops.operands import PICK_WIDTH

ACTIVATION_BYTES = 4
KV_BYTES = 2


@dataclass(frozen=True)
class Model:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    vocabulary: int

    @property
    def head_dim(self) -> int:
        return self.hidden // self.heads

    @property
    def multiplied_weights(self) -> int:
        outputs = 2 * self.hidden + 2 * self.kv_heads * self.head_dim + 3 * self.intermediate
        return self.hidden * (self.layers * outputs + self.vocabulary)

    def gathered_widths(self, ranks: int) -> list[int]:
        layer = [self.hidden, self.hidden, self.intermediate, self.hidden]
        return [ranks * self.hidden, *layer * self.layers, ranks * PICK_WIDTH]


MODELS = {
    "8B": Model(32, 4096, 14336, 32, 8, 128_256),
    "70B": Model(80, 8192, 28672, 64, 8, 128_256),
}


@dataclass(frozen=True)
class Assumptions:
    socket_bytes_per_second: float
    socket_flops: float
    network_latency_seconds: float
    """One way."""
    network_bytes_per_second: float
    kernel_factor: float
    """A pass's time over the machine's limit, as `benchmarks.passes` prints it."""
    control_seconds: float
    bytes_per_weight: float
    context: int


@dataclass(frozen=True)
class GatherCosts:
    """Seconds for a gather between two ranks, by the bytes of its whole result."""

    shm: Mapping[int, float]
    gloo: Mapping[int, float]
    peer_seconds: float
    """What one more message each way adds to an exchange over gloo."""


class Step(NamedTuple):
    seconds: float
    gather_seconds: float


@dataclass(frozen=True)
class Estimator:
    model: Model
    costs: GatherCosts
    assumed: Assumptions

    def step(self, hosts: int, sockets: int, streams: int = 1, rows_each: int = 1) -> Step:
        """For one replica, with a rank on each of the `sockets` of each of its `hosts`."""
        ranks, rows = hosts * sockets, streams * rows_each
        gathers = sum(
            self.gather_seconds(hosts, sockets, rows * width * ACTIVATION_BYTES)
            for width in self.model.gathered_widths(ranks)
        )
        kernels = self.kernel_seconds(ranks, streams, rows)
        return Step(kernels + gathers + self.assumed.control_seconds, gathers)

    def throughput(self, replicas: int, hosts: int, sockets: int, streams: int) -> float:
        """Tokens a second of plain decoding, with `streams` divided evenly among the replicas."""
        return streams / self.step(hosts, sockets, streams // replicas).seconds

    def kernel_seconds(self, ranks: int, streams: int, rows: int) -> float:
        model, assumed = self.model, self.assumed
        weights = model.multiplied_weights / ranks
        # A head is never split, so ranks beyond the number of heads do not shorten attention.
        per_head = model.layers * model.head_dim * assumed.context
        kv_bytes = 2 * KV_BYTES * per_head * math.ceil(model.kv_heads / ranks)
        row_flops = 2 * weights + 4 * per_head * math.ceil(model.heads / ranks)
        read = weights * assumed.bytes_per_weight + streams * kv_bytes
        limit = max(read / assumed.socket_bytes_per_second, rows * row_flops / assumed.socket_flops)
        return limit * assumed.kernel_factor

    def gather_seconds(self, hosts: int, sockets: int, size: int) -> float:
        costs, assumed = self.costs, self.assumed
        if hosts == 1:
            return cost_at(costs.shm, size) if sockets > 1 else 0.0
        within = cost_at(costs.shm, size / hosts) + cost_at(costs.shm, size) if sockets > 1 else 0.0
        received = size * (hosts - 1) / hosts
        # Each of the two measured ranks received half of its gather.
        software = cost_at(costs.gloo, 2 * received) + (hosts - 2) * costs.peer_seconds
        # Gloo sends a block only once the receiver has asked for it, which makes two trips.
        wire = 2 * assumed.network_latency_seconds + received / assumed.network_bytes_per_second
        return within + software + wire


def cost_at(measured: Mapping[int, float], size: float) -> float:
    """Interpolates. Below the measured sizes the cost is fixed, and above them proportional."""
    sizes = sorted(measured)
    seconds = float(np.interp(size, sizes, [measured[each] for each in sizes]))
    return seconds * max(1.0, size / sizes[-1])
