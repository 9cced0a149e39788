"""Gated DeltaNet layers.

Prefill, decoding and verification all take one token after another, through the same code. Programs
divide sequences and the columns of a state, which are independent.
"""

import triton.language as tl

from truedraft_workers.ops.gpu.kernels.common import (
    COLUMNS,
    PARENT,
    TABLE,
    field,
    first_row_of,
    helper,
    kernel,
    put,
    rows_with,
    sigmoid,
    silu,
    softplus,
)

STRIP = tl.constexpr(32)


@kernel()
def convolve_history(
    count: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    width: tl.tensor,
    weights: tl.tensor,
    taps: tl.tensor,
    layout: tl.tensor,
    pool: tl.tensor,
    slot_floats: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
) -> None:
    """Saves the history after each row that has a slot in `targets`. `out` is optional.

    A history that replaces the one that other rows read must be saved by a later launch.
    """
    row = tl.program_id(0)
    if row >= tl.load(count):
        return
    target = tl.load(targets + row).to(tl.int64)
    if out is None:  # noqa: SIM102 (only the outer condition is known when it is compiled)
        if target < 0:
            return
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    own_taps, first_row = tl.arange(0, TAPS)[:, None], first_row_of(layout, row)
    # The rows before the sequence's first stand for its history.
    rows, ancestor = tl.zeros((TAPS, 1), tl.int64), row
    for back in range(taps):
        rows = tl.where(own_taps == taps - 1 - back, ancestor, rows)
        parent = field(layout, tl.maximum(ancestor, first_row), PARENT)
        ancestor = tl.where(ancestor > first_row, parent, ancestor - 1)
    mask, is_new = (own_taps < taps) & (columns < width), rows >= first_row
    source = tl.load(sources + first_row).to(tl.int64)
    history = pool + source * slot_floats + (rows - first_row + taps - 1) * width + columns
    inputs = tl.where(
        is_new,
        tl.load(x + rows * x_stride + columns, mask & is_new, other=0.0),
        tl.load(history, mask & ~is_new & (source >= 0), other=0.0),
    )
    if out is not None:
        terms = tl.load(weights + own_taps * width + columns, mask, other=0.0) * inputs
        filtered = tl.sum(terms, 0, keep_dims=True)
        if SILU:
            filtered = silu(filtered)
        tl.store(out + row.to(tl.int64) * out_stride + columns, filtered, columns < width)
    places = pool + target * slot_floats + (own_taps - 1) * width + columns
    put(places, inputs, mask & (own_taps > 0) & (target >= 0), False)


@helper
def _ancestor(layout: tl.tensor, row: tl.tensor, back: tl.tensor) -> tl.tensor:
    for _ in range(back):
        row = field(layout, row, PARENT)
    return row


@kernel()
def delta_rule(
    count: tl.tensor,
    q: tl.tensor,
    q_stride: tl.tensor,
    k: tl.tensor,
    k_stride: tl.tensor,
    v: tl.tensor,
    v_stride: tl.tensor,
    a: tl.tensor,
    a_stride: tl.tensor,
    b: tl.tensor,
    b_stride: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    key_dim: tl.tensor,
    value_dim: tl.tensor,
    group: tl.tensor,
    group_offset: tl.tensor,
    layout: tl.tensor,
    pool: tl.tensor,
    slot_floats: tl.tensor,
    sources: tl.tensor,
    keeps: tl.tensor,
    snapshots: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """The program of a sequence's first row takes all its rows, for one strip of one head."""
    first_row, head, strip = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if first_row >= tl.load(count):
        return
    if first_row_of(layout, first_row) != first_row:
        return
    lanes, within = tl.arange(0, LANES)[:, None], tl.arange(0, STRIP)[None, :]
    key_columns, held = (head + group_offset) // group * key_dim + lanes, lanes < key_dim
    columns, own = head * value_dim + strip * STRIP + within, strip * STRIP + within < value_dim
    states = pool + ((head * tl.num_programs(2) + strip) * key_dim + lanes) * STRIP + within
    source = tl.load(sources + first_row).to(tl.int64)
    state = tl.load(states + source * slot_floats, held & (source >= 0), other=0.0)
    kept, anchor = state, tl.full((), -1, tl.int32)
    speed, bias = tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head)
    for turn in range(rows_with(layout, field(layout, first_row, TABLE), tl.load(count))):
        row = first_row + turn
        # Another branch of the tree starts from the committed state, and replays its ancestors.
        again, above = tl.full((), 0, tl.int32), field(layout, row, PARENT)
        if (anchor >= 0) & (above != row - 1):
            state = kept
            while above > anchor:
                again, above = again + 1, field(layout, above, PARENT)
        for done in range(again + 1):
            at = _ancestor(layout, row, again - done).to(tl.int64)
            decay = tl.exp(-speed * softplus(tl.load(a + at * a_stride + head) + bias))
            key = tl.load(k + at * k_stride + key_columns, held, other=0.0)
            value = tl.load(v + at * v_stride + columns, own, other=0.0)
            change = value - tl.sum(key * state, 0, keep_dims=True) * decay
            state = state * decay + key * (change * sigmoid(tl.load(b + at * b_stride + head)))
        query = tl.load(q + row.to(tl.int64) * q_stride + key_columns, held, other=0.0)
        result = tl.sum(query * state, 0, keep_dims=True)
        tl.store(out + row.to(tl.int64) * out_stride + columns, result, own)
        snapshot, keep = tl.load(snapshots + row).to(tl.int64), tl.load(keeps + row).to(tl.int64)
        if snapshot >= 0:
            put(states + snapshot * slot_floats, state, held, False)
        if keep >= 0:
            put(states + keep * slot_floats, state, held, False)
            kept, anchor = state, row
