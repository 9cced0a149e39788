"""How kernels that treat every element alike divide them, and how results are written."""

import triton.language as tl

from truedraft_workers.ops.gpu.kernels.declare import helper

ROWS = tl.constexpr(8)
COLUMNS = tl.constexpr(256)


@helper
def own_rows(count: tl.tensor, HEIGHT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """As a column, in 64 bits because a buffer of logits can have more than 2^31 elements."""
    rows = (tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)).to(tl.int64)[:, None]
    return rows, rows < tl.load(count)


@helper
def own_tile(count: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, ...]:
    """Its rows and columns, which of the rows are in use, and which of the elements."""
    rows, used = own_rows(count, ROWS)
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    return rows, columns, used, used & (columns < width)


@helper
def put(places: tl.tensor, values: tl.tensor, mask: tl.tensor, ADD: tl.constexpr) -> None:
    """Waits for the program's other threads, which may still be reading what this overwrites."""
    if ADD:
        values += tl.load(places, mask, other=0.0)
    tl.debug_barrier()
    tl.store(places, values, mask)
