"""Chooses the entries that a row attends to. A few programs take the rows in turn, since each
needs room for a score for every entry."""

import triton.language as tl

from truedraft_workers.ops.gpu.kernels.attention import TILE_HEADS
from truedraft_workers.ops.gpu.kernels.cutoff import SCORES_AT_ONCE, find_cutoff, survivors
from truedraft_workers.ops.gpu.kernels.declare import helper, kernel
from truedraft_workers.ops.gpu.kernels.latent_attention import KEYS, score
from truedraft_workers.ops.gpu.kernels.row_pages import count_entries, entries_at


@helper
def _keep_highest(scores: tl.tensor, count: tl.tensor, wanted: tl.tensor, kept: tl.tensor) -> None:
    lowest, left = find_cutoff(scores, count, wanted.to(tl.int64), None, None)
    written = 0
    for first in range(0, count, SCORES_AT_ONCE):
        indices = first + tl.arange(0, SCORES_AT_ONCE)
        values = tl.load(scores + indices, indices < count, other=0.0)
        stays, left = survivors(values, indices < count, lowest, left, None, None)
        tl.store(kept + written + tl.cumsum(stays.to(tl.int32), 0) - 1, indices, stays)
        written += tl.sum(stays.to(tl.int32))


@kernel()
def select_entries(
    count: tl.tensor,
    q: tl.tensor,
    q_stride: tl.tensor,
    weights: tl.tensor,
    weights_stride: tl.tensor,
    q_heads: tl.tensor,
    key_dim: tl.tensor,
    layout: tl.tensor,
    in_place: tl.tensor,
    in_place_pages: tl.tensor,
    displaced: tl.tensor,
    displaced_pages: tl.tensor,
    stride: tl.tensor,
    every: tl.tensor,
    scores: tl.tensor,
    scores_stride: tl.tensor,
    selection: tl.tensor,
    selected: tl.tensor,
) -> None:
    own_scores = scores + tl.program_id(0).to(tl.int64) * scores_stride
    for turn in range(tl.program_id(0), tl.load(count), tl.num_programs(0)):
        row, wide_row = tl.cast(turn, tl.int32), tl.cast(turn, tl.int64)
        entries = count_entries(layout, row, every)
        if entries > selected:
            for first in range(0, entries, KEYS):
                indices = first + tl.arange(0, KEYS)
                seen = indices < entries
                keys = entries_at(
                    in_place, in_place_pages, displaced, displaced_pages, stride, every,
                    layout, row, indices, seen,
                )  # fmt: skip
                sums = tl.zeros((TILE_HEADS, KEYS), tl.float32)
                for first_head in range(0, q_heads, TILE_HEADS):
                    heads = (first_head + tl.arange(0, TILE_HEADS))[:, None]
                    own, queries = heads < q_heads, q + wide_row * q_stride + heads * key_dim
                    gains = tl.load(weights + wide_row * weights_stride + heads, own, other=0.0)
                    sums += tl.maximum(score(queries, own, keys, seen, key_dim), 0.0) * gains
                tl.store(own_scores + indices, tl.sum(sums, 0), seen)
            tl.debug_barrier()
            _keep_highest(own_scores, entries, selected, selection + wide_row * selected)
            tl.debug_barrier()
