"""Drafts a whole block in one pass of a DFlash network.

Its cache holds only committed context. A block's keys and values land beyond the valid length,
where the next context overwrites them, so nothing is ever rolled back.
"""

from collections.abc import Sequence
from itertools import islice, takewhile

import torch

from truedraft_workers.batch import Batch, Feed
from truedraft_workers.drafters.base import Draft, Verdict, state_of
from truedraft_workers.kv_cache import KvCache
from truedraft_workers.models.dflash import DFlash
from truedraft_workers.ops.cpu import CpuOps
from truedraft_workers.ops.operands import Rows
from truedraft_workers.plan import NO_TOKEN, Step
from truedraft_workers.sampling import Picker
from truedraft_workers.spec import Limits


class DFlashDrafter:
    def __init__(self, ops: CpuOps, model: DFlash, tapped: Rows, limits: Limits) -> None:
        """`tapped` is where the target's pass leaves the states that the model asks for."""
        self.cache = KvCache(ops, model.config, limits.pages)
        self._mask_token = model.dflash.mask_token_id
        self._batch = batch = Batch(limits)
        self._kept_rows = torch.zeros(limits.rows, dtype=torch.int32)
        with ops.record() as self._add_context:
            kept = ops.scratch("kept", batch.rows, tapped.width)
            ops.select_rows(tapped, self._kept_rows, kept)
            model.add_context(ops, kept, batch, self.cache)
        with ops.record() as self._fill_blocks:
            self.logits = model.forward(ops, batch, self.cache)
            own = model.lm_head.own
            self._picker = Picker(ops, self.logits, own, batch.temperature, batch.noise_key)

    def propose(self, steps: Sequence[Step]) -> list[Draft]:
        feed = Feed()
        widths = [step.width if state_of(step).length == step.end - 1 else 0 for step in steps]
        for step, width in zip(steps, widths, strict=True):
            if width:
                block = [step.tokens[-1]] + [self._mask_token] * width
                rows = feed.add_sequence(state_of(step).pages, step.end - 1, block, causal=False)
                for row in rows[1:]:
                    feed.add_output(row, step.sampling, feed.position[row])
        self._batch.load(feed)
        if feed.tokens:
            self._fill_blocks.run()
        picks = iter(self._picker.picks())
        drafts = [Draft() for _ in steps]
        for draft, width in zip(drafts, widths, strict=True):
            block_picks = list(islice(picks, width))
            for pick in takewhile(lambda pick: pick.token != NO_TOKEN, block_picks):
                draft.extend(*pick)
        return drafts

    def absorb(self, steps: Sequence[Step], verdicts: Sequence[Verdict]) -> list[int]:
        feed, kept_rows, lengths = Feed(), [], []
        for step, verdict in zip(steps, verdicts, strict=True):
            state = state_of(step)
            if state.length != step.target.length:
                raise ValueError("a DFlash drafter's context must be as long as the target's")
            feed.add_sequence(state.pages, state.length, [NO_TOKEN] * len(verdict.kept_rows))
            kept_rows += verdict.kept_rows
            lengths.append(state.length + len(verdict.kept_rows))
        self._batch.load(feed)
        self._kept_rows.numpy()[: len(kept_rows)] = kept_rows
        self._add_context.run()
        return lengths
