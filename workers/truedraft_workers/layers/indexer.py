"""Chooses what a row attends to. Every rank makes the whole choice, and so the same one."""

import torch

from truedraft_workers._native import MAX_HEAD_DIM
from truedraft_workers.batch import Batch
from truedraft_workers.checkpoint.reader import ShardReader
from truedraft_workers.errors import SetupError
from truedraft_workers.layers.linear import Linear, LocalLinear
from truedraft_workers.ops.backends import Ops
from truedraft_workers.ops.latent import MAX_INDEXER_COLUMNS
from truedraft_workers.ops.operands import Entries, Rows
from truedraft_workers.parts.latent import IndexerPart


class Indexer:
    """Constant factors of the scores are left out, since they change no choice."""

    def __init__(
        self, reader: ShardReader, queries: str, weights: str, part: IndexerPart, rotated_from: int
    ) -> None:
        if (
            max(part.heads, part.head_dim) > MAX_HEAD_DIM
            or part.heads * part.head_dim > MAX_INDEXER_COLUMNS
        ):
            raise SetupError(f"an indexer with {part.heads} heads of {part.head_dim} is too large")
        self.part, self._rotated_from = part, rotated_from
        self.q_proj = Linear(reader, queries)
        self.weights_proj = LocalLinear(reader, weights, small=True)

    def select(
        self, ops: Ops, x: Rows, q_latent: Rows, angles: Rows, batch: Batch, keys: Entries
    ) -> torch.Tensor:
        q = self.q_proj.into(ops, q_latent, "index queries")
        ops.rotate_pairs(q, self.part.head_dim, self._rotated_from, angles)
        weights = self.weights_proj.into(ops, x, "index weights")
        longest = batch.limits.context_length
        return ops.select_entries(q, weights, batch.layout, keys, self.part.chosen, longest)
