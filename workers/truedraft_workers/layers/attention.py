"""Grouped-query attention with rotary embeddings."""

import decimal
import math
from dataclasses import replace
from functools import cache
from itertools import pairwise

import torch

from truedraft_workers._native import MAX_HEAD_DIM
from truedraft_workers.config.attention import (
    ROPE_DIVISORS,
    AttentionConfig,
    DividedScaling,
    Llama3Scaling,
    Rotary,
    YarnScaling,
)
from truedraft_workers.config.sharding import (
    columns_of,
    heads_read_by,
    shifted,
    side_by_side,
    split,
)
from truedraft_workers.layers.batch import Batch
from truedraft_workers.layers.kv_cache import LayerState
from truedraft_workers.layers.linear import Linear, LocalLinear, take_columns
from truedraft_workers.layers.norm import RmsNorm
from truedraft_workers.loader.reader import ShardReader
from truedraft_workers.ops.interface import Ops
from truedraft_workers.ops.operands import ChosenGroups, HeadNorms, Placement, Rows
from truedraft_workers.utils.startup import SetupError


class Attention:
    """Split by query head. A rank holds the KV heads that its own query heads read."""

    def __init__(self, reader: ShardReader, name: str, config: AttentionConfig) -> None:
        size = config.head_dim
        if size > MAX_HEAD_DIM:
            raise SetupError(f"head_dim {size} is above the largest supported, {MAX_HEAD_DIM}")
        self.config, self._rotary = config, _with_divisors(reader, config.rotary)
        self._score_scale, self._angle_scale = _scales(config)
        heads, head_shards = _divide_heads(config, reader.index, reader.ranks)
        self._heads = heads
        self._shards = [columns_of(each, size) for each in head_shards]
        q = columns_of(heads, 2 * size if config.gate == "in_q_proj" else size)
        kv = columns_of(heads_read_by(heads, config.group), size)
        self.qkv_proj = reader.matrix(_projections(name, config, q, kv)[: len(config.projected)])
        widths = (len(kv) * (kind in config.projected) for kind in "kv")
        self._q, self._k, self._v = side_by_side(len(q), *widths)
        self._norms = _head_norms(reader, name, config)
        eps = reader.checkpoint.config.rms_norm_eps
        self._v_norm = RmsNorm.bare(size, eps) if config.v_norm else None
        self.gate_proj = (
            LocalLinear(reader, f"{name}.gate_proj", q) if config.gate == "gate_proj" else None
        )
        if config.gate == "by_head":
            self.gate_proj = LocalLinear(reader, f"{name}.gate_proj", heads, small=True)
        self.o_proj = Linear(reader, f"{name}.o_proj")
        self._sinks = reader.tensor(f"{name}.sinks", heads) if config.sinks else None

    def forward(
        self, ops: Ops, batch: Batch, state: LayerState, x: Rows, out: Rows, epilogue: Placement
    ) -> None:
        config, cache = self.config, state.kv["kv"]
        qkv = ops.scratch("qkv", x.count, self.qkv_proj.padded_outputs)
        mixed = ops.scratch("mixed", x.count, self._shards[-1].stop)
        own = mixed.columns(columns_of(self._heads, config.head_dim))
        ops.matmul(x, self.qkv_proj, qkv)
        q, gates = self._queries_and_gates(ops, x, qkv.columns(self._q))
        self._cache(ops, q, qkv, batch, state)
        heads, scale, layout = self._heads, self._score_scale, batch.layout
        scoring = config.window, config.score_cap, self._sinks, self._choose(ops, x, batch, state)
        ops.attention(q, layout, cache, heads, config.group, scale, own, *scoring)
        if gates and self._heads:
            ops.gate(own, gates, own)
        ops.all_gather(mixed, self._shards)
        self.o_proj.forward(ops, mixed, out, epilogue)

    def cache_only(self, ops: Ops, x: Rows, batch: Batch, state: LayerState) -> None:
        """Stores the keys and values of rows that ask no queries."""
        qkv = ops.scratch("qkv", x.count, self.qkv_proj.padded_outputs)
        kv = range(self._k.start, self._v.stop)
        ops.matmul(x, self.qkv_proj.outputs(kv), qkv.columns(kv))
        self._cache(ops, qkv.columns(range(0)), qkv, batch, state)

    def _choose(self, ops: Ops, x: Rows, batch: Batch, state: LayerState) -> ChosenGroups | None:
        """Sparse attention narrows what the rows attend to."""
        return None

    def _cache(self, ops: Ops, q: Rows, qkv: Rows, batch: Batch, state: LayerState) -> None:
        k, v, cache = qkv.columns(self._k), qkv.columns(self._v), state.kv["kv"]
        if self.config.kv_layer is not None:
            cache = replace(cache, tensor=cache.tensor[:, :0])
        elif self._v_norm and k.width:
            values = ops.scratch("values", k.count, k.width)
            v = self._v_norm.forward(ops, k if self.config.keys_as_values else v, values)
        angles = angles_of(ops, batch, self._rotary, scale=self._angle_scale)
        if self.config.interleaved:
            for each in (q, k):
                ops.rotate_pairs(each, self.config.head_dim, 0, angles)
            angles = angles.columns(range(0))
        ops.rope_and_cache(q, k, v, self._norms, angles, batch.layout, cache)

    def _queries_and_gates(self, ops: Ops, x: Rows, q: Rows) -> tuple[Rows, Rows | None]:
        if self.config.gate != "in_q_proj":
            return q, self.gate_proj.into(ops, x, "gates") if self.gate_proj else None
        size = self.config.head_dim
        halves = [range(start, start + size) for start in range(0, q.width, size)]
        queries = take_columns(ops, q, halves[::2], "queries")
        return queries, take_columns(ops, q, halves[1::2], "gates")


def _divide_heads(config: AttentionConfig, rank: int, ranks: int) -> tuple[range, list[range]]:
    """The query heads that this rank computes, and those that each rank gives to the gather.

    On a cache that was divided by another number of heads, a rank computes all that can read it.
    """
    shards = split(theirs := config.owner_heads or config.heads, ranks)
    if theirs == config.heads:
        return shards[rank], shards
    held = heads_read_by(shards[rank], theirs // config.kv_heads)
    edges = [-(-edge * config.heads // theirs) for edge in (0, *(each.stop for each in shards))]
    return columns_of(held, config.group), [range(*pair) for pair in pairwise(edges)]


def _projections(
    name: str, config: AttentionConfig, q: range, kv: range
) -> list[tuple[str, range]]:
    """Where the checkpoint has these rows of the queries, of the keys and of the values."""
    if not config.fused:
        return [(f"{name}.q_proj", q), (f"{name}.k_proj", kv), (f"{name}.v_proj", kv)]
    keys = shifted(kv, config.heads * config.head_dim)
    values = shifted(keys, config.kv_heads * config.head_dim)
    return [(f"{name}.qkv_proj", rows) for rows in (q, keys, values)]


def _head_norms(reader: ShardReader, name: str, config: AttentionConfig) -> HeadNorms | None:
    eps = reader.checkpoint.config.rms_norm_eps
    if config.qk_norm == "none":
        return None
    if config.qk_norm == "bare":
        q, k = (RmsNorm.bare(config.head_dim, eps, scale) for scale in (config.query_scale, 1.0))
    else:
        q = RmsNorm.read(reader, f"{name}.q_norm")
        k = RmsNorm.read(reader, f"{name}.k_norm") if "k" in config.projected else q
    return HeadNorms(q.weight, k.weight, eps)


def _scales(config: AttentionConfig) -> tuple[float, float]:
    """What multiplies the scores, and what multiplies the rope's cosines and sines."""
    scale, scaling = config.score_scale or 1 / math.sqrt(config.head_dim), config.rotary.scaling
    gain = scaling.attention_factor if isinstance(scaling, YarnScaling | DividedScaling) else 1.0
    if isinstance(scaling, YarnScaling) and config.rotary.size == config.head_dim:
        return scale * (gain * gain), 1.0
    return scale, gain


def _with_divisors(reader: ShardReader, rotary: Rotary) -> Rotary:
    if not rotary.reads_divisors:
        return rotary
    assert isinstance(rotary.scaling, DividedScaling)
    divisors = tuple(reader.tensor(ROPE_DIVISORS).tolist())
    if not all(each > 0 for each in divisors):
        raise SetupError(f"{ROPE_DIVISORS} must hold positive numbers")
    return replace(rotary, scaling=replace(rotary.scaling, divisors=divisors))


def angles_of(ops: Ops, batch: Batch, rotary: Rotary, back: int = 0, scale: float = 1.0) -> Rows:
    """The rotary angles at each row's position less `back`, computed once for all layers."""
    key = (rotary, back, scale, batch)
    if key not in ops.recorded:
        ops.recorded[key] = out = ops.scratch(f"angles {key[:3]}", batch.rows, rotary.size)
        batch.rope_angles(ops, rope_frequencies(rotary), out, back)
        if scale != 1 and rotary.size:
            ops.soft_cap(out, scale, None)
    return ops.recorded[key]


@cache
def rope_frequencies(rotary: Rotary) -> torch.Tensor:
    """Uses `decimal`, because the last bits of the maths library vary between platforms."""
    size, scaling = rotary.size, rotary.scaling
    with decimal.localcontext(decimal.Context(prec=40)):
        log_theta = decimal.Decimal(rotary.theta).ln()
        frequencies = [float((log_theta * -i / size).exp()) for i in range(0, size, 2)]
        if isinstance(scaling, YarnScaling):
            frequencies = _yarn(frequencies, log_theta, scaling)
    if isinstance(scaling, Llama3Scaling):
        frequencies = [_stretch(frequency, scaling) for frequency in frequencies]
    if isinstance(scaling, DividedScaling):
        # In fp32, as transformers and GGUF files hold them.
        divisors = torch.tensor(scaling.divisors, dtype=torch.float32).expand(size // 2).tolist()
        frequencies = [a / b for a, b in zip(frequencies, divisors, strict=True)]
    return torch.tensor(frequencies, dtype=torch.float32)


def _yarn(
    frequencies: list[float], log_theta: decimal.Decimal, scaling: YarnScaling
) -> list[float]:
    """YaRN blends by index, between the pairs that turn `beta_fast` and `beta_slow` times."""
    pairs = len(frequencies)

    def index_turning(times: float) -> decimal.Decimal:
        period = scaling.original_max_position_embeddings / (times * math.tau)
        return pairs * decimal.Decimal(period).ln() / log_theta

    low, high = index_turning(scaling.beta_fast), index_turning(scaling.beta_slow)
    first = max(math.floor(low) if scaling.truncate else float(low), 0)
    last = min(math.ceil(high) if scaling.truncate else float(high), 2 * pairs - 1)
    slowed = [min(max((i - first) / (last - first or 0.001), 0), 1) for i in range(pairs)]
    return [
        frequency * (1 - share + share / scaling.factor)
        for frequency, share in zip(frequencies, slowed, strict=True)
    ]


def _stretch(frequency: float, scaling: Llama3Scaling) -> float:
    """Llama 3's scaling slows low frequencies, keeps high ones, and blends those between."""
    turns = scaling.original_max_position_embeddings * frequency / math.tau
    if turns >= scaling.high_freq_factor:
        return frequency
    if turns <= scaling.low_freq_factor:
        return frequency / scaling.factor
    kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
    return (1 - kept) * frequency / scaling.factor + kept * frequency
