"""Linear layers, split by output column and then gathered."""

import math
from collections.abc import Iterable

import torch

from truedraft_workers.checkpoint.reader import ShardReader
from truedraft_workers.ops.backends import Ops
from truedraft_workers.ops.operands import Count, Rows
from truedraft_workers.ops.products import Epilogue
from truedraft_workers.sharding import split, split_columns


class Linear:
    _precise = False

    def __init__(self, reader: ShardReader, *names: str) -> None:
        """Two names are a gate and an up projection, for the `swiglu` epilogue."""
        self.width = reader.outputs_of(names[0])
        self.shards = split_columns(self.width, reader.ranks)
        self.own = self.shards[reader.index]
        parts = [(name, self.own) for name in names]
        self.weight = reader.matrix(parts, alternate=True, precise=self._precise)

    def forward(
        self, ops: Ops, x: Rows, out: Rows, epilogue: Epilogue = "store", limit: float = math.inf
    ) -> None:
        ops.matmul(x, self.weight, out.columns(self.own), epilogue, limit)
        ops.all_gather(out, self.shards)

    def into(self, ops: Ops, x: Rows, scratch: str) -> Rows:
        out = ops.scratch(scratch, x.count, self.width)
        self.forward(ops, x, out)
        return out


class LocalLinear:
    """Some outputs, or all, that stay on this rank. With `small` they are never quantized."""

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


def picked(ops: Ops, x: Rows, spans: Iterable[range], scratch: str) -> Rows:
    """Some runs of columns, side by side."""
    indices = torch.cat([torch.arange(span.start, span.stop) for span in (range(0), *spans)])
    out = ops.scratch(scratch, x.count, len(indices))
    ops.select_columns(x, indices.to(torch.int32), out)
    return out


class PreciseLinear(Linear):
    """Never quantized below int8."""

    _precise = True


class Vocabulary(PreciseLinear):
    """An embedding table or an LM head. Tied ones are one object."""

    def embed(self, ops: Ops, tokens: torch.Tensor, count: Count, scale: float = 1.0) -> Rows:
        """An id outside the table, which a drafter can be given, embeds as zeros."""
        hidden, ranks = self.weight.depth, ops.comm.size
        copies = ops.scratch("embedded", count, ranks * hidden)
        places = split(copies.width, ranks)
        ops.embed(tokens, self.weight, self.own, scale, copies.columns(places[ops.comm.index]))
        ops.all_gather(copies, places)
        x = ops.scratch("residual", count, hidden)
        ops.merge_owned(copies, x)
        return x

    def logits(self, ops: Ops, x: Rows) -> Rows:
        """Fills only this rank's columns."""
        logits = ops.allocate(x.count, self.width)
        ops.matmul(x, self.weight, logits.columns(self.own))
        return logits
