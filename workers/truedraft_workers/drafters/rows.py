"""Finishes rows of the last block for DSpark and DFlash2, each given the token before it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from truedraft_workers.models.dflash import DFlash
from truedraft_workers.ops.backends import Ops
from truedraft_workers.ops.operands import Count, Rows, Shaping
from truedraft_workers.sampling import Pick, Picker
from truedraft_workers.whole_rows import ShapedRow, WholeRows

_ROWS_AT_ONCE = 32


class Question(NamedTuple):
    output: int
    """Of the block's pass."""
    previous: int
    temperature: float = 0.0
    noise_key: int = 0
    shaped: ShapedRow | None = None
    """The request's options at this place, if it has any."""


class RowFinisher:
    """All ranks must ask the same questions."""

    def __init__(self, ops: Ops, model: DFlash, logits: Rows, states: Rows) -> None:
        """`logits` and `states` are where the block's pass leaves its outputs."""
        self._count = count = Count(_ROWS_AT_ONCE)
        self._memory = ops.memory
        outputs, previous = torch.zeros(2, _ROWS_AT_ONCE, dtype=torch.int32)
        temperature = torch.zeros(_ROWS_AT_ONCE, dtype=torch.float32)
        noise_key = torch.zeros(_ROWS_AT_ONCE, dtype=torch.uint64)
        self._top_k = model.dflash.selector.top_k if model.dflash.selector else 0
        self._candidates = (Shaping * _ROWS_AT_ONCE)()
        with ops.record() as self._finish:
            own = model.stored_head.own
            row, state = ops.allocate(count, logits.width), ops.allocate(count, states.width)
            ops.select_rows(logits.columns(own), outputs, row.columns(own))
            ops.select_rows(states, outputs, state)
            self.logits, self.shards, self._acceptance = model.finish_rows(
                ops, row, state, previous, self._candidates
            )
            own = self.shards[ops.comm.index]
            self._picker = Picker(ops, self.logits, own, temperature, noise_key)
        self._whole = WholeRows(ops, self.logits, self.shards)
        self._outputs, self._previous = outputs.numpy(), previous.numpy()
        self._temperature, self._noise_key = temperature.numpy(), noise_key.numpy()

    def choices(self, questions: Sequence[Question]) -> list[list[Pick]]:
        choices = []
        for first in range(0, len(questions), _ROWS_AT_ONCE):
            choices += self._answer(questions[first : first + _ROWS_AT_ONCE])
        return choices

    def _answer(self, questions: Sequence[Question]) -> list[list[Pick]]:
        for index, question in enumerate(questions):
            self._outputs[index], self._previous[index] = question.output, question.previous
            self._temperature[index] = question.temperature
            self._noise_key[index] = question.noise_key
            if self._top_k:
                self._limit_candidates(index, question.shaped)
        self._count.set(len(questions))
        self._finish.run()
        choices = self._picker.choices()
        shaped = [
            question.shaped._replace(output=index)
            for index, question in enumerate(questions)
            if question.shaped and choices[index]
        ]
        for row, best in zip(shaped, self._whole.choices(shaped), strict=True):
            choices[row.output] = best
        if self._acceptance is None:
            return choices
        logits = self._memory.fetch(self._memory.array(self._acceptance.used())).flatten().tolist()
        return [_with_odds(*pair) for pair in zip(choices, logits, strict=True)]

    def _limit_candidates(self, index: int, shaped: ShapedRow | None) -> None:
        """They are the best under the request's options, or a grammar might forbid them all."""
        self._candidates[index] = shaped.shaping if shaped else Shaping()
        shaping = self._candidates[index]
        shaping.temperature, shaping.top_k, shaping.top_p, shaping.min_p = 1, self._top_k, 1, 0


def _with_odds(choices: list[Pick], logit: float) -> list[Pick]:
    """The first choice gets the head's confidence, and all other tokens share what is left."""
    if not choices or math.isnan(logit):
        return choices
    first, *others = choices
    accepted = (1 + math.tanh(logit / 2)) / 2
    rest = max(1 - first.confidence, sum(other.confidence for other in others)) or 1
    shares = [Pick(token, (1 - accepted) * confidence / rest) for token, confidence in others]
    return [Pick(first.token, accepted), *shares]
