"""One layer's keys and values: [page][head][keys, values][16 tokens][padded head size].

In int8 each 16 vectors are followed by their scales, in fp32.
"""

import triton.language as tl

from truedraft_workers.ops.gpu.kernels.arithmetic import to_bf16, to_int8
from truedraft_workers.ops.gpu.kernels.declare import helper
from truedraft_workers.ops.gpu.kernels.layout import PAGE_TOKENS


@helper
def vectors_at(
    cache: tl.tensor, halves: tl.tensor, slots: tl.tensor, PADDED: tl.constexpr
) -> tl.tensor:
    """A half is one head's keys, or its values, in one page."""
    HALF: tl.constexpr = PAGE_TOKENS * (PADDED + 4 * (cache.dtype.element_ty == tl.int8))
    return cache + halves * HALF + slots % PAGE_TOKENS * PADDED


@helper
def scales_of(
    cache: tl.tensor, halves: tl.tensor, slots: tl.tensor, PADDED: tl.constexpr
) -> tl.tensor:
    floats = cache.to(tl.pointer_type(tl.float32))
    return floats + (halves * (PADDED + 4) + PADDED) * (PAGE_TOKENS // 4) + slots % PAGE_TOKENS


@helper
def write_vectors(
    cache: tl.tensor,
    halves: tl.tensor,
    slots: tl.tensor,
    used: tl.tensor,
    vectors: tl.tensor,
    PADDED: tl.constexpr,
) -> None:
    """`vectors` has one in each row, padded with zeros."""
    if cache.dtype.element_ty == tl.int8:
        vectors, scales = to_int8(vectors, 1)
        tl.store(scales_of(cache, halves, slots, PADDED), scales, used)
    elif cache.dtype.element_ty == tl.bfloat16:
        vectors = to_bf16(vectors)
    lanes = tl.arange(0, vectors.shape[1])[None, :]
    tl.store(vectors_at(cache, halves, slots, PADDED) + lanes, vectors, used & (lanes < PADDED))
