"""The buffers that only the GPU back end has, for those who plan its memory."""

from truedraft_workers.parts.attention import AttentionPart
from truedraft_workers.parts.stack import Stack

ATTENTION_SPLITS = 8
SCORED_ROWS = 32
"""The rows for which an indexer holds scores at once."""


def split_floats(heads: int, head_dim: int) -> int:
    """One row's attention, before its splits are merged."""
    return heads * ATTENTION_SPLITS * (head_dim + 2)


def extra_row_floats(stack: Stack, hidden: int, ranks: int) -> int:
    """For one row of a model's pass, beyond what a CPU needs."""
    mixers = {layer.mixer for layer in stack.layers}
    splits = sum(
        split_floats(-(-mixer.heads // ranks), mixer.head_dim)
        for mixer in mixers
        if isinstance(mixer, AttentionPart)
    )
    # A gather's buffers grow by doubling, and earlier graphs keep the smaller ones.
    return splits + (3 * stack.row_floats(hidden) if ranks > 1 else 0)
