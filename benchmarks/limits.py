"""The least time that a pass can take: the larger of bytes ÷ bandwidth and operations ÷ peak."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from truedraft_workers.config.checkpoint import Checkpoint
from truedraft_workers.config.kv_cache import PAGE_TOKENS
from truedraft_workers.config.model import MoeConfig, Quantization
from truedraft_workers.loader.shapes import EMBEDDING
from truedraft_workers.ops.cpu.probes import bandwidth_meter, measure_peak
from truedraft_workers.quantization.formats import FORMAT_OF_DTYPE, size_in_memory

_PEAK_STEPS = 2_000_000


@dataclass(frozen=True)
class Speeds:
    """What the machine reads and computes in a second. A multiply-add is two operations."""

    bandwidth: float
    peak: float
    integer_peak: float


class Probe:
    """Measures the present speeds, which drift on a shared host, in a fraction of a second."""

    def __init__(self, cores: Sequence[int]) -> None:
        self._cores, self._read = cores, bandwidth_meter(cores)

    def __call__(self) -> Speeds:
        peaks = [measure_peak(self._cores, _PEAK_STEPS, 2, integers) for integers in (False, True)]
        return Speeds(self._read(), *peaks)


@dataclass(frozen=True)
class Work:
    bytes: float
    float_operations: float
    integer_operations: float

    def arithmetic_seconds(self, speeds: Speeds) -> float:
        return self.float_operations / speeds.peak + self.integer_operations / speeds.integer_peak

    def least_seconds(self, speeds: Speeds) -> float:
        return max(self.bytes / speeds.bandwidth, self.arithmetic_seconds(speeds))


@dataclass(frozen=True)
class Timing:
    """How long some work took, and the machine's speeds at that time."""

    seconds: float
    work: Work
    speeds: Speeds

    @property
    def over_limit(self) -> float:
        return self.seconds / self.work.least_seconds(self.speeds)

    @property
    def share_of_bandwidth(self) -> float:
        return self.work.bytes / self.seconds / self.speeds.bandwidth

    @property
    def share_of_peak(self) -> float:
        return self.work.arithmetic_seconds(self.speeds) / self.seconds


def needed_work(
    model: Checkpoint,
    rows: int,
    context: int = 0,
    *,
    prefill: bool = False,
    active_experts: Sequence[int] = (),
    quantize: Quantization | None = None,
) -> Work:
    """Counts only what the result needs, for a model whose layers all attend to every token.

    Attention is causal. A prefill needs logits for one row, so its other rows need no more of the
    last layer than their keys and values. `active_experts` has the number that the rows chose in
    each layer, and without it all experts count as read.
    """
    config, last = model.config, model.config.num_hidden_layers - 1
    outputs = 1 if prefill else rows
    routers = [each.mlp.router for each in model.stack.layers if isinstance(each.mlp, MoeConfig)]
    experts = sum(router.experts for router in routers)
    head = EMBEDDING if config.tie_word_embeddings else "lm_head.weight"

    def attended(count: int) -> float:
        """The keys that the last `count` rows see."""
        return count * (context + rows - (count - 1) / 2)

    size: float = (context + rows) * model.stack.footprint("bf16").page / PAGE_TOKENS
    width = config.num_attention_heads * config.head_dim
    floats, integers = 4 * width * (last * attended(rows) + attended(outputs)), 0.0
    for name, tensor in model.tensors.items():
        if len(tensor.shape) != 2 or (name == EMBEDDING and name != head):
            continue
        in_last_layer = f".layers.{last}." in name and not (".k_proj" in name or ".v_proj" in name)
        operations: float = 2 * math.prod(tensor.shape)
        operations *= outputs if name == head or in_last_layer else rows
        form = "int8" if quantize and name == head else quantize
        read: float = size_in_memory(tensor, form)
        if ".experts." in name:
            operations *= sum(router.chosen for router in routers) / experts
            read *= sum(active_experts) / experts if active_experts else 1
        size += read
        if FORMAT_OF_DTYPE[tensor.dtype].under(form).int8_activations:
            integers += operations
        else:
            floats += operations
    return Work(size, floats, integers)
