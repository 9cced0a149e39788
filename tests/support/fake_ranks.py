"""Ranks made of integers, which check every plan and compute from what their pages hold."""

import hashlib

from truedraft_workers.plan import (
    NO_TOKEN,
    PAGE_TOKENS,
    PositionTrace,
    RoundResult,
    StepResult,
    pages_for,
)


def digest_of(context, sampling):
    return hashlib.sha256(repr((tuple(context), sampling.seed)).encode()).digest()


def hashed_model(context, sampling):
    """Any wrong token in the context changes what follows."""
    return digest_of(context, sampling)[0]


def scripted_model(prompt_length, tokens):
    return lambda context, sampling: tokens[len(context) - prompt_length]


def plain_tokens(request, eos=(), model=hashed_model):
    """What a request must yield, worked out with no pages, rounds or drafts."""
    tokens = []
    while len(tokens) < request.max_tokens:
        tokens.append(model([*request.prompt_ids, *tokens], request.sampling))
        if tokens[-1] in eos and not request.ignore_eos:
            break
    return tuple(tokens)


class FakePool:
    """Slots keep their last contents, those of rejected drafts and past owners included."""

    def __init__(self):
        self._slots = {}

    def write(self, state, start, tokens):
        for position, token in enumerate(tokens, start):
            self._slots[self._slot(state, position)] = token

    def read(self, state, length):
        return [self._slots[self._slot(state, position)] for position in range(length)]

    @staticmethod
    def _slot(state, position):
        return state.pages[position // PAGE_TOKENS], position % PAGE_TOKENS


class FakeRanks:
    """`right_drafts(step)` says how many of a step's drafts are right. The rest are wrong.

    The drafter lags at width zero, and `during_round` runs while a plan is in flight.
    """

    def __init__(self, limits, model=hashed_model, right_drafts=lambda step: step.width):
        self.limits = limits
        self.model = model
        self.right_drafts = right_drafts
        self.during_round = lambda: None
        self.plans = []
        self._target, self._draft = FakePool(), FakePool()

    def run(self, plan):
        self._check(plan)
        self.plans.append(plan)
        self.during_round()
        return RoundResult(tuple(map(self._run_step, plan.steps)), 0.01, 0.02)

    def _check(self, plan):
        limits = self.limits
        assert 0 < len(plan.steps) <= limits.sequences
        # A step of one row may be a pass, which the budget does not cover.
        rows = [step.end - step.target.length for step in plan.steps]
        assert sum(count for count in rows if count > 1) <= limits.prefill_tokens
        for step, count in zip(plan.steps, rows, strict=True):
            states = [step.target, step.draft] if step.draft else [step.target]
            assert count >= 1
            assert 0 <= step.width <= (limits.width if step.samples and count == 1 else 0)
            assert step.end + step.width <= limits.context_length
            assert len(step.tokens) == step.end - min(state.length for state in states)
            assert all(len(state.pages) >= pages_for(step.end + step.width) for state in states)
        for kind in ("target", "draft"):
            states = [state for step in plan.steps if (state := getattr(step, kind))]
            pages = [page for state in states for page in state.pages]
            assert len(pages) == len(set(pages))
            assert all(0 <= page < limits.pages for page in pages)

    def _run_step(self, step):
        self._target.write(step.target, step.target.length, step.tokens_from(step.target.length))
        drafts = self._propose(step) if step.width else []
        self._target.write(step.target, step.end, drafts)
        tokens, trace = [], []
        for row in range(len(drafts) + 1 if step.samples else 0):
            context = self._target.read(step.target, step.end + row)
            tokens.append(self.model(context, step.sampling))
            trace.append(PositionTrace(digest_of(context, step.sampling), (0, 1), (1.0, 0.0)))
            if drafts[row : row + 1] != tokens[-1:]:
                break
        length = step.end + max(0, len(tokens) - 1)
        draft_length = length if step.width else step.draft.length if step.draft else 0
        return StepResult(
            tuple(tokens), len(drafts), length, draft_length, tuple(trace) if step.trace else ()
        )

    def _propose(self, step):
        self._draft.write(step.draft, step.draft.length, step.tokens_from(step.draft.length))
        context = self._draft.read(step.draft, step.end)
        assert context == self._target.read(step.target, step.end)
        right = self.right_drafts(step)
        drafts = []
        for index in range(step.width):
            token = self.model(context + drafts, step.sampling)
            drafts.append(token if index < right and token != NO_TOKEN else (token + 1) % 256)
        self._draft.write(step.draft, step.end, drafts)
        return drafts
