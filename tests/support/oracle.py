"""Drafters that know plain decoding's output, which makes every acceptance pattern reachable."""

from truedraft_workers.drafters.base import ANCHOR, Draft


class OracleDrafter:
    """Replays `sequences[seed]`, a prompt with its output, and errs where `is_wrong(position)`.

    Requests are told apart by their seeds. The vocabulary must have ids 0 and 1.
    """

    def __init__(self, sequences, is_wrong=lambda position: False):
        self.sequences = sequences
        self.is_wrong = is_wrong

    def propose(self, steps):
        return [self.draft(step, self.sequences[step.sampling.seed][step.end :]) for step in steps]

    def draft(self, step, future):
        draft = Draft()
        for position, token in enumerate(future[: step.width], step.end):
            draft.extend(other_than(token) if self.is_wrong(position) else token, 1.0)
        return draft

    def absorb(self, steps, verdicts):
        return [step.end for step in steps]


class TreeOracleDrafter(OracleDrafter):
    """Where it errs, the right token follows as a sibling, and the tree goes on from there."""

    def draft(self, step, future):
        draft, parent = Draft(), ANCHOR
        for position, token in enumerate(future, step.end):
            for guess in [other_than(token), token] if self.is_wrong(position) else [token]:
                if len(draft.tokens) == step.width:
                    return draft
                draft.add(parent, guess, 1.0)
            parent = len(draft.tokens) - 1
        return draft


def other_than(token):
    return 0 if token else 1
