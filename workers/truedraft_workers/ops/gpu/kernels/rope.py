"""Rotary embeddings, and the way of new keys and values into the cache."""

import triton.language as tl

from truedraft_workers.ops.gpu.kernels.declare import helper, kernel
from truedraft_workers.ops.gpu.kernels.kv_pages import write_vectors
from truedraft_workers.ops.gpu.kernels.layout import SLOT, TABLE, fields, pages_at
from truedraft_workers.ops.gpu.kernels.tiles import ROWS, own_rows, own_tile, put

ANGLES_AT_ONCE = tl.constexpr(16)


@kernel()
def rope_angles(
    count: tl.tensor,
    positions: tl.tensor,
    back: tl.tensor,
    frequencies: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    half: tl.tensor,
) -> None:
    rows, used = own_rows(count, ROWS)
    columns = (tl.program_id(1) * ANGLES_AT_ONCE + tl.arange(0, ANGLES_AT_ONCE))[None, :]
    steps = tl.maximum(tl.load(positions + rows, used, other=0) - back, 0).to(tl.float32)
    angles = steps * tl.load(frequencies + columns, columns < half, other=0.0)
    places, mask = out + rows * out_stride + columns, used & (columns < half)
    tl.store(places, tl.cos(angles), mask)
    tl.store(places + half, tl.sin(angles), mask)


@kernel()
def rotate_pairs(
    count: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    heads: tl.tensor,
    head_dim: tl.tensor,
    offset: tl.tensor,
    angles: tl.tensor,
    angles_stride: tl.tensor,
    half: tl.tensor,
    direction: tl.tensor,
) -> None:
    rows, pairs, _, mask = own_tile(count, heads * half)
    own_angles = angles + rows * angles_stride + pairs % half
    cosine = tl.load(own_angles, mask, other=0.0)
    sine = tl.load(own_angles + half, mask, other=0.0) * direction
    places = x + rows * x_stride + pairs // half * head_dim + offset + pairs % half * 2
    low, high = tl.load(places, mask, other=0.0), tl.load(places + 1, mask, other=0.0)
    put(places, tl.fma(low, cosine, -(high * sine)), mask, False)
    tl.store(places + 1, tl.fma(high, cosine, low * sine), mask)


@helper
def _rotate(
    heads: tl.tensor,
    used: tl.tensor,
    head_dim: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    angles: tl.tensor,
    half: tl.tensor,
    LANES: tl.constexpr,
) -> tl.tensor:
    """One head of each row, in place. Gives the result too."""
    lanes = tl.arange(0, LANES)[None, :]
    is_low, turns, held = lanes < half, lanes < 2 * half, lanes < head_dim
    partners, pairs = lanes + tl.where(is_low, half, -half), tl.where(is_low, lanes, lanes - half)
    own = tl.load(heads + lanes, used & held, other=0.0)
    other = tl.load(heads + partners, used & turns, other=0.0)
    if norm is not None:
        scale = 1.0 / tl.sqrt_rn(tl.sum(own * own, 1, keep_dims=True) / head_dim + eps)
        own = own * scale * tl.load(norm + lanes, held, other=0.0)
        other = other * scale * tl.load(norm + partners, turns, other=0.0)
    straight = own * tl.load(angles + pairs, used & turns, other=1.0)
    across = other * tl.load(angles + half + pairs, used & turns, other=0.0)
    rotated = tl.where(is_low, straight - across, straight + across)
    put(heads + lanes, rotated, used & held, False)
    return rotated


@kernel("cache")
def rope_and_cache(
    count: tl.tensor,
    q: tl.tensor,
    q_stride: tl.tensor,
    k: tl.tensor,
    k_stride: tl.tensor,
    v: tl.tensor,
    v_stride: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    eps: tl.tensor,
    angles: tl.tensor,
    angles_stride: tl.tensor,
    half: tl.tensor,
    layout: tl.tensor,
    pages: tl.tensor,
    cache: tl.tensor,
    kv_heads: tl.tensor,
    head_dim: tl.tensor,
    PADDED: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """The grid's second axis has the KV heads, and then the query heads."""
    rows, used = own_rows(count, ROWS)
    head, own_angles = tl.program_id(1), angles + rows * angles_stride
    if head >= kv_heads:
        queries = q + rows * q_stride + (head - kv_heads) * head_dim
        _rotate(queries, used, head_dim, q_norm, eps, own_angles, half, LANES)
    else:
        raw_keys = k + rows * k_stride + head * head_dim
        keys = _rotate(raw_keys, used, head_dim, k_norm, eps, own_angles, half, LANES)
        lanes = tl.arange(0, LANES)[None, :]
        places = v + rows * v_stride + head * head_dim + lanes
        values = tl.load(places, used & (lanes < head_dim), other=0.0)
        slots = fields(layout, rows, used, SLOT)
        own_pages = pages_at(pages, fields(layout, rows, used, TABLE), slots, used)
        halves = (own_pages * kv_heads + head) * 2
        write_vectors(cache, halves, slots, used, keys, PADDED)
        write_vectors(cache, halves + 1, slots, used, values, PADDED)
