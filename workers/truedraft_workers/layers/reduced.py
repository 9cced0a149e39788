"""An LM head for only some of the target's tokens, whose logits come out under the target's ids."""

from itertools import pairwise

import torch

from truedraft_workers.checkpoint.drafter_types import OwnVocabulary
from truedraft_workers.checkpoint.reader import ShardReader
from truedraft_workers.layers.linear import Vocabulary
from truedraft_workers.ops.backends import Ops
from truedraft_workers.ops.operands import Rows


class ReducedHead:
    """Stands in for a `Vocabulary` as a head. Tokens that it lacks get -infinity, so noise,
    penalties, biases and grammars need know nothing of it."""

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
        return self.spread(ops, self.stored.logits(ops, x))

    def spread(self, ops: Ops, stored_logits: Rows) -> Rows:
        logits = ops.allocate(stored_logits.count, self.width)
        ops.select_columns(stored_logits, self._outputs, logits.columns(self.own))
        return logits


def load_head(
    reader: ShardReader, own: OwnVocabulary, targets: Vocabulary
) -> Vocabulary | ReducedHead:
    """A drafter's head, which is the target's unless it brings one."""
    if own.reduced_size:
        return ReducedHead(reader, targets.width)
    return Vocabulary(reader, "lm_head") if own.head else targets
