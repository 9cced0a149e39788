"""What the Triton kernels share: how they are declared, and helpers for arithmetic and indexing.

By default Triton compiles a variant for each alignment of each argument, and the order of its sums
can differ between variants. Strides and offsets change with the TP size, so `kernel` lets only
constants select a variant. No constant may depend on the row count or the TP size.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from triton.language.extra import cuda

from truedraft_workers.config import kv_cache

INFINITY = tl.constexpr(float("inf"))
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_INTEGER_ROUNDER = tl.constexpr(1.5 * 2**23)
_SMALLEST_PEAK = tl.constexpr(2.0**-100)

ROWS = tl.constexpr(8)
COLUMNS = tl.constexpr(256)
"""An elementwise kernel gives each program a tile of ROWS by COLUMNS."""

FIELDS = ("position", "slot", "parent", "visible", "table")
"""A kernel gets a `Layout` as one array of [rows, these fields]."""
POSITION, SLOT, PARENT, VISIBLE, TABLE, _STRIDE = map(tl.constexpr, range(len(FIELDS) + 1))
PAGE_TOKENS = tl.constexpr(kv_cache.PAGE_TOKENS)
_ROWS_AT_ONCE = tl.constexpr(256)


@dataclass(frozen=True)
class Kernel:
    function: Any
    parameters: tuple[str, ...]
    aligned: tuple[str, ...]
    """The pointers that are always multiples of 16, and so can be read in wide loads."""
    warps: int
    pipelined: bool
    """Whether its loop prefetches into shared memory."""
    overlaps: bool
    """Whether it may start before the previous kernel ends. It must call `await_previous`."""


def kernel(
    *aligned: str,
    warps: int = 4,
    pipelined: bool = False,
    overlaps: bool = False,
) -> Callable[[Callable[..., None]], Kernel]:
    def declare(source: Callable[..., None]) -> Kernel:
        parameters = inspect.signature(source).parameters
        loose = [
            name
            for name, each in parameters.items()
            if each.annotation is not tl.constexpr and name not in aligned
        ]
        function = triton.jit(source, do_not_specialize=loose)
        return Kernel(function, tuple(parameters), aligned, warps, pipelined, overlaps)

    return declare


def helper(source: Callable[..., Any]) -> Any:
    """A function that kernels call."""
    return triton.jit(source)


@helper
def await_previous() -> None:
    """Until this, a kernel that overlaps may read only weights and what the host has sent."""
    if not _INTERPRETED and tl.target_info.cuda_capability_geq(9):
        cuda.gdc_wait()


@helper
def start_next() -> None:
    """Lets the next kernel start, if it overlaps, once every program of this one has got here."""
    if not _INTERPRETED and tl.target_info.cuda_capability_geq(9):
        cuda.gdc_launch_dependents()


@helper
def upper_half(x: tl.tensor) -> tl.tensor:
    """From fp32 to bf16, toward zero."""
    return (x.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@helper
def to_bf16(x: tl.tensor) -> tl.tensor:
    """To nearest, ties to even. In integers, because the interpreter's own cast truncates."""
    bits = tl.where(x != x, 0x7FC00000, x.to(tl.int32, bitcast=True))
    return upper_half((bits + 0x7FFF + (bits >> 16 & 1)).to(tl.float32, bitcast=True))


@helper
def to_int8(x: tl.tensor, AXIS: tl.constexpr, AXES: tl.constexpr = 1) -> tuple[tl.tensor, ...]:
    """Codes from -127 to 127, and their scale, which is NaN if any element is not finite.

    One scale covers `AXES` axes from `AXIS` on. Reshaping them into one would be wrong, since
    Triton then takes the maximum over the wrong threads.
    """
    magnitudes = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    for axis in tl.static_range(AXIS, AXIS + AXES):
        magnitudes = tl.max(magnitudes, axis, keep_dims=True)
    peak = magnitudes.to(tl.float32, bitcast=True)
    inverse = tl.where(peak > _SMALLEST_PEAK, tl.div_rn(127.0, peak), 0.0)
    codes = (x * inverse + _INTEGER_ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)
    return codes, peak * (1.0 / 127) + (peak - peak)


@helper
def _dot_in_bf16(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    if _INTERPRETED:  # It would multiply the bits of bf16 numbers as integers.
        sums = tl.dot(a.to(tl.float32), b.to(tl.float32), sums, input_precision="ieee")
    else:
        sums = tl.dot(a, b, sums)
    return sums


@helper
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """Adds a @ b, and rounds neither: TF32 is never used.

    An fp32 number is the sum of three in bf16, so matrix units can multiply it by one in bf16.
    """
    if b.dtype == tl.int8:
        b = upper_half(b.to(tl.float32))
    if b.dtype != tl.bfloat16:
        sums = tl.dot(a, b.to(tl.float32), sums, input_precision="ieee")
    elif a.dtype == tl.bfloat16:
        sums = _dot_in_bf16(a, b, sums)
    else:
        for _ in tl.static_range(3):
            part = upper_half(a)
            sums = _dot_in_bf16(part, b, sums)
            a -= part.to(tl.float32)
    return sums


@helper
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-x))


@helper
def silu(x: tl.tensor) -> tl.tensor:
    return x / (1.0 + tl.exp(-x))


@helper
def gelu_tanh(x: tl.tensor) -> tl.tensor:
    """x / 2 * (1 + tanh(y)) is x * sigmoid(2 * y), which cancels nothing."""
    return x / (1.0 + tl.exp(x * (x * x * -0.0713548163 - 1.5957691216)))


@helper
def activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "sigmoid":
        x = sigmoid(x)
    elif ACTIVATION == "silu":
        x = silu(x)
    elif ACTIVATION == "gelu":
        x = x * 0.5 * (1.0 + tl.erf(x * 0.7071067812))
    elif ACTIVATION == "gelu_tanh":
        x = gelu_tanh(x)
    elif ACTIVATION == "signed_sqrt":
        root = tl.sqrt_rn(tl.maximum(tl.abs(x), 1e-6))
        x = tl.where(x > 0.0, root, tl.where(x < 0.0, -root, x))
    return x


@helper
def capped(x: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """cap * tanh(x / cap)"""
    return (1.0 - 2.0 / (tl.exp(2.0 * (x / cap)) + 1.0)) * cap


@helper
def softplus(x: tl.tensor) -> tl.tensor:
    """The quotient corrects for the rounding of the sum."""
    power = tl.exp(x)
    total = 1.0 + power
    return tl.where(
        x > 20.0, x, tl.where(total == 1.0, power, tl.log(total) * power / (total - 1.0))
    )


@helper
def weigh(scores: tl.tensor, peak: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, ...]:
    """An online softmax step: the weights, the factor for earlier sums, the peak and the total."""
    joint = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
    base = tl.where(joint == -INFINITY, 0.0, joint)
    weights, shrink = tl.exp(scores - base), tl.exp(peak - base)
    return weights, shrink, joint, total * shrink + tl.sum(weights, 1, keep_dims=True)


@helper
def own_rows(count: tl.tensor, HEIGHT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's rows, in 64 bits because logits can have more than 2^31 elements."""
    rows = (tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)).to(tl.int64)[:, None]
    return rows, rows < tl.load(count)


@helper
def own_tile(count: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, ...]:
    """This program's rows and columns, and masks for the rows and for the elements in use."""
    rows, used = own_rows(count, ROWS)
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    return rows, columns, used, used & (columns < width)


@helper
def put(places: tl.tensor, values: tl.tensor, mask: tl.tensor, ADD: tl.constexpr) -> None:
    """Stores after a barrier, since other threads may still be reading what this overwrites."""
    if ADD:
        values += tl.load(places, mask, other=0.0)
    tl.debug_barrier()
    tl.store(places, values, mask)


@helper
def put_rounded(
    rounded: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
) -> None:
    """Stages a result for the product that follows, unless the stride is 0."""
    tl.store(rounded + rows * stride + columns, to_bf16(values), mask & (stride != 0))


@helper
def field(layout: tl.tensor, row: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(layout + row * _STRIDE + FIELD)


@helper
def fields(layout: tl.tensor, rows: tl.tensor, mask: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(layout + rows * _STRIDE + FIELD, mask, other=-1)


@helper
def rows_with(layout: tl.tensor, table: tl.tensor, end: tl.tensor) -> tl.tensor:
    """How many rows before `end` belong to the sequence that has this page table."""
    found = 0
    for first in range(0, end, _ROWS_AT_ONCE):
        rows = first + tl.arange(0, _ROWS_AT_ONCE)
        found += tl.sum((fields(layout, rows, rows < end, TABLE) == table).to(tl.int32))
    return found


@helper
def first_row_of(layout: tl.tensor, row: tl.tensor) -> tl.tensor:
    return row - rows_with(layout, field(layout, row, TABLE), row)


@helper
def end_of(layout: tl.tensor, row: tl.tensor) -> tl.tensor:
    """The position after the last that a row sees. In a draft block, rows see later rows too."""
    return tl.maximum(field(layout, row, VISIBLE), field(layout, row, POSITION) + 1)


@helper
def window_of(
    layout: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    behind: tl.tensor,
    ahead: tl.tensor,
    first_slot: tl.tensor,
    ANCHORED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """For `rows` of the sequence of `row`, the first position seen and the one after the last."""
    position = field(layout, rows, POSITION)
    origin = position
    if ANCHORED:
        origin = tl.zeros_like(position) + field(layout, first_row_of(layout, row), POSITION)
    end = tl.minimum(end_of(layout, rows), position + ahead + 1)
    return tl.maximum(origin - behind, first_slot), end


@helper
def slots_of(layout: tl.tensor, row: tl.tensor, positions: tl.tensor, end: tl.tensor) -> tl.tensor:
    """The cache slots of some positions before `end`. They differ on a tree's side branch."""
    position, visible = field(layout, row, POSITION), field(layout, row, VISIBLE)
    slots = positions
    ancestor = row
    for back in range(tl.where(end > visible, position + 1 - visible, 0)):
        slots = tl.where(positions == position - back, field(layout, ancestor, SLOT), slots)
        ancestor = field(layout, ancestor, PARENT)
    return slots


@helper
def pages_at(pages: tl.tensor, table: tl.tensor, slots: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """In 64 bits, because a pool can have more than 2^31 elements."""
    return tl.load(pages + table + slots // PAGE_TOKENS, mask, other=0).to(tl.int64)
