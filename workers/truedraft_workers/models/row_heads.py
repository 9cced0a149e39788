"""The heads with which DSpark and DFlash2 finish a row of a block, given the token before it."""

import ctypes

import torch

from truedraft_workers.checkpoint.reader import ShardReader
from truedraft_workers.layers.linear import Linear, PreciseLinear, Vocabulary
from truedraft_workers.ops.backends import Ops
from truedraft_workers.ops.operands import Rows, Shaping


class MarkovHead:
    """A low-rank table of what follows what, split as the LM head's outputs are."""

    def __init__(self, reader: ShardReader) -> None:
        self.markov_w1 = Vocabulary(reader, "markov_head.markov_w1")
        self.markov_w2 = Vocabulary(reader, "markov_head.markov_w2")

    def add_bias(self, ops: Ops, previous: torch.Tensor, logits: Rows) -> Rows:
        """Returns its embeddings of the previous tokens."""
        embedded = self.markov_w1.embed(ops, previous, logits.count)
        ops.matmul(embedded, self.markov_w2.weight, logits.columns(self.markov_w2.own), "add")
        return embedded


class ConfidenceHead:
    def __init__(self, reader: ShardReader) -> None:
        self.proj = PreciseLinear(reader, "confidence_head.proj")

    def forward(self, ops: Ops, *features: Rows) -> Rows:
        """Each row's logit of being accepted."""
        count, start = features[0].count, 0
        joined = ops.allocate(count, self.proj.weight.depth)
        for part in features:
            ops.select_rows(part, None, joined.columns(range(start, start + part.width)))
            start += part.width
        logit = ops.allocate(count, 1)
        self.proj.forward(ops, joined, logit)
        return logit


class CandidateSelector:
    """Scores a row's best few tokens again, and rules out the rest."""

    def __init__(self, reader: ShardReader) -> None:
        self.hidden_projection = Linear(reader, "candidate_selector.hidden_projection")
        self.predecessor_codebook = Vocabulary(reader, "candidate_selector.predecessor_codebook")
        self.successor_codebook = Vocabulary(reader, "candidate_selector.successor_codebook")

    def rescore(
        self,
        ops: Ops,
        states: Rows,
        previous: torch.Tensor,
        candidates: ctypes.Array[Shaping],
        logits: Rows,
    ) -> None:
        """Takes whole rows, of which `candidates` keep a few. Finishes this rank's columns."""
        kept = ops.allocate(logits.count, logits.width)
        projected = ops.allocate(logits.count, self.hidden_projection.width)
        ops.shape(logits, candidates, kept)
        self.hidden_projection.forward(ops, states, projected)
        embedded = self.predecessor_codebook.embed(ops, previous, logits.count)
        table, own = self.successor_codebook.weight, self.successor_codebook.own
        ops.rescore(kept.columns(own), embedded, projected, table, logits.columns(own))
