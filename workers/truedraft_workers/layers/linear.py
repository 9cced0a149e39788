"""Linear layers, embedding tables and LM heads under tensor parallelism.

Every layer is split by output column and followed by an all-gather. No sum is ever split between
ranks, so the result is the same for any number of them.
"""

import math
from collections.abc import Iterable
from itertools import pairwise

import torch

from truedraft_workers.config.drafter import OwnVocabulary
from truedraft_workers.config.sharding import shifted, split, split_columns
from truedraft_workers.loader.reader import ShardReader
from truedraft_workers.ops.interface import Ops
from truedraft_workers.ops.operands import Count, Epilogue, Rows


class Linear:
    _precise = False
    _share = 1.0
    """How much of it one token goes through."""

    def __init__(self, reader: ShardReader, *names: str, fused: bool = False) -> None:
        """Two names, or a `fused` one's halves, are the gate and up projection of `swiglu`."""
        self.width = reader.outputs_of(names[0]) // (1 + fused)
        self.shards = split_columns(self.width, reader.ranks)
        self.own = self.shards[reader.index]
        parts = [(name, self.own) for name in names]
        if fused:
            parts.append((names[0], shifted(self.own, self.width)))
        self.weight = reader.matrix(parts, alternate=True, precise=self._precise, share=self._share)

    def forward(
        self, ops: Ops, x: Rows, out: Rows, epilogue: Epilogue = "store", limit: float = math.inf
    ) -> None:
        ops.matmul(x, self.weight, out.columns(self.own), epilogue, limit)
        ops.all_gather(out, self.shards)

    def into(self, ops: Ops, x: Rows, scratch: str) -> Rows:
        out = ops.scratch(scratch, x.count, self.width)
        self.forward(ops, x, out)
        return out


class PreciseLinear(Linear):
    """A layer that is never quantized below int8."""

    _precise = True


class LocalLinear:
    """Outputs that stay on this rank, without a gather. A `small` layer is never quantized."""

    def __init__(
        self, reader: ShardReader, name: str, own: range | None = None, *, small: bool = False
    ) -> None:
        own = range(reader.outputs_of(name)) if own is None else own
        self.width = len(own)
        self.weight = reader.matrix([(name, own)], unquantized=small)

    def into(self, ops: Ops, x: Rows, scratch: str) -> Rows:
        out = ops.scratch(scratch, x.count, self.width)
        ops.matmul(x, self.weight, out)
        return out


class Vocabulary(PreciseLinear):
    """An embedding table or an LM head. Tied ones are one object."""

    def embed(
        self,
        ops: Ops,
        tokens: torch.Tensor,
        count: Count,
        scale: float = 1.0,
        scratch: str = "residual",
    ) -> Rows:
        """An id outside the table, which a drafter can be given, embeds as zeros."""
        hidden, ranks = self.weight.depth, ops.comm.size
        copies = ops.scratch("embedded", count, ranks * hidden)
        places = split(copies.width, ranks)
        ops.embed(tokens, self.weight, self.own, scale, copies.columns(places[ops.comm.index]))
        ops.all_gather(copies, places)
        x = ops.scratch(scratch, count, hidden)
        ops.merge_owned(copies, x)
        return x

    def logits(self, ops: Ops, x: Rows) -> Rows:
        """Fills only this rank's columns."""
        logits = ops.allocate(x.count, self.width)
        ops.matmul(x, self.weight, logits.columns(self.own))
        return logits


class LookupTable(Vocabulary):
    """A table that is never an LM head, so that a token reads only its own row."""

    _share = 0.0


class ReducedHead:
    """A drafter's LM head for a subset of the vocabulary, with logits under the target's ids.

    Tokens that it lacks get -infinity, so sampling and grammars need to know nothing of it.
    """

    def __init__(self, reader: ShardReader, target_vocab_size: int) -> None:
        self.stored = Vocabulary(reader, "lm_head")
        self.width = target_vocab_size
        # The ids rise, so a rank's outputs land in a range of its own and need no gather.
        ids = reader.draft_ids()
        bounds = [*ids.tolist(), self.width]
        edges = [0, *(bounds[shard.stop] for shard in self.stored.shards)]
        self.shards = [range(*pair) for pair in pairwise(edges)]
        self.own = self.shards[reader.index]
        outputs = torch.full((self.width,), -1, dtype=torch.int32)
        outputs[ids] = torch.arange(len(ids), dtype=torch.int32)
        self._outputs = outputs[self.own.start : self.own.stop]

    def logits(self, ops: Ops, x: Rows) -> Rows:
        """Fills only this rank's columns."""
        return self.scatter(ops, self.stored.logits(ops, x))

    def scatter(self, ops: Ops, stored_logits: Rows) -> Rows:
        logits = ops.allocate(stored_logits.count, self.width)
        ops.select_columns(stored_logits, self._outputs, logits.columns(self.own))
        return logits


def load_embedding(reader: ShardReader, own: OwnVocabulary, targets: Vocabulary) -> Vocabulary:
    """A drafter's embedding table, which is the target's unless it brings one."""
    return Vocabulary(reader, "embed_tokens") if own.embedding else targets


def load_head(
    reader: ShardReader, own: OwnVocabulary, targets: Vocabulary
) -> Vocabulary | ReducedHead:
    """A drafter's head, which is the target's unless it brings one."""
    if own.reduced_size:
        return ReducedHead(reader, targets.width)
    return Vocabulary(reader, "lm_head") if own.head else targets


def take_columns(ops: Ops, x: Rows, spans: Iterable[range], scratch: str) -> Rows:
    """Copies some ranges of columns, side by side, into a scratch buffer."""
    indices = torch.cat([torch.arange(span.start, span.stop) for span in (range(0), *spans)])
    out = ops.scratch(scratch, x.count, len(indices))
    ops.select_columns(x, indices.to(torch.int32), out)
    return out
