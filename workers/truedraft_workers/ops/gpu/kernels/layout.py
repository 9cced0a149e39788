"""What a row can see of its sequence. A layout is [rows, 5], with the fields of `Layout`."""

import triton.language as tl

from truedraft_workers import plan
from truedraft_workers.ops.gpu.kernels.declare import helper

FIELDS = ("position", "slot", "parent", "visible", "table")
POSITION, SLOT, PARENT, VISIBLE, TABLE, _STRIDE = map(tl.constexpr, range(len(FIELDS) + 1))
PAGE_TOKENS = tl.constexpr(plan.PAGE_TOKENS)
_ROWS_AT_ONCE = tl.constexpr(256)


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
    """Beyond the row's own position only in a block, whose rows all see each other."""
    return tl.maximum(field(layout, row, VISIBLE), field(layout, row, POSITION) + 1)


@helper
def window_of(
    layout: tl.tensor,
    row: tl.tensor,
    behind: tl.tensor,
    ahead: tl.tensor,
    first_slot: tl.tensor,
    ANCHORED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The first position that the row sees, and the one after the last."""
    position = field(layout, row, POSITION)
    origin = position
    if ANCHORED:
        origin = field(layout, first_row_of(layout, row), POSITION)
    end = tl.minimum(end_of(layout, row), position + ahead + 1)
    return tl.maximum(origin - behind, first_slot), end


@helper
def slots_of(layout: tl.tensor, row: tl.tensor, positions: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Where some positions before `end` are stored. A tree's ancestors may be displaced."""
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
