"""Ranks made of integers, which check every plan and compute from what their pages hold."""

import hashlib
from array import array
from collections import Counter
from concurrent.futures import Future

from truedraft_workers.config.kv_cache import PAGE_TOKENS
from truedraft_workers.protocol.plan import (
    NO_TOKEN,
    Logprob,
    PositionTrace,
    RoundResult,
    StepResult,
    pages_for,
)

TOWER_LAYERS = 4


def digest_of(context, sampling):
    return hashlib.sha256(repr((tuple(context), sampling.seed)).encode()).digest()


def hashed_model(context, sampling):
    """Any wrong token in the context changes what follows."""
    return digest_of(context, sampling)[0]


def scripted_model(prompt_length, tokens):
    return lambda context, sampling: tokens[len(context) - prompt_length]


def logprob_of(context, token, top):
    """Any wrong token in the context changes it."""
    value = -float(sum(position * each for position, each in enumerate(context, 1)))
    return Logprob(token, value, tuple((rank, value - rank) for rank in range(top)))


def plain_tokens(request, eos=(), model=hashed_model):
    """What a request must yield, worked out with no pages, rounds or drafts."""
    tokens = []
    while len(tokens) < request.max_tokens:
        tokens.append(model([*request.prompt_ids, *tokens], request.sampling))
        if tokens[-1] in request.stop_token_ids or (tokens[-1] in eos and not request.ignore_eos):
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

    The drafter lags at width zero, unless it is in `lockstep`. `during_round` runs while a plan is
    in flight. A grammar constrains nothing, and compiles at once unless `holds_grammars` is set.
    """

    def __init__(self, limits, model=hashed_model, right_drafts=lambda step: step.width):
        self.limits = limits
        self.model = model
        self.right_drafts = right_drafts
        self.during_round = lambda: None
        self.plans = []
        self.lockstep = False
        self.holds_grammars = False
        self.grammars = {}
        """The future of each key that has not been released."""
        self.mask_seconds = lambda step: 0.0
        self.images = {}
        """The images whose embeddings a real rank would have, by key."""
        self._target, self._draft = FakePool(), FakePool()

    def prepare_grammar(self, key, grammar, emitted=()):
        assert key not in self.grammars
        self.grammars[key] = Future()
        if not self.holds_grammars:
            self.grammars[key].set_result(None)
        return self.grammars[key]

    def run(self, plan):
        for key in plan.released_grammars:
            assert self.grammars.pop(key).done()
        self._check(plan)
        self.plans.append(plan)
        self.during_round()
        results = tuple(map(self._run_step, plan.steps))
        return RoundResult(
            results, 0.01, 0.02, encoded=bool(plan.tower and self._tower(plan.tower))
        )

    def _tower(self, step):
        for key in step.evicted:
            del self.images[key]
        if step.image:
            self._encoding, self._layers_left = step, TOWER_LAYERS
        self._layers_left -= 1
        assert self._layers_left >= 0
        if not self._layers_left:
            self.images[self._encoding.key] = self._encoding.image
        return not self._layers_left

    def _check(self, plan):
        limits = self.limits
        assert plan.steps or plan.released_grammars or plan.tower
        assert len(plan.steps) <= limits.sequences
        # A step of one row may be a pass, which the budget does not cover.
        rows = [step.end - step.target.length for step in plan.steps]
        assert sum(count for count in rows if count > 1) <= limits.prefill_rows
        for step, count in zip(plan.steps, rows, strict=True):
            states = [step.target, step.draft] if step.draft else [step.target]
            assert count >= 1
            assert not step.image or self.images[step.image_key].tokens == step.image.tokens
            assert 0 <= step.width <= (limits.widest if step.samples and count == 1 else 0)
            assert step.end + step.width <= limits.context_length
            assert len(step.tokens) == step.end - min(state.length for state in states)
            assert all(len(state.pages) >= pages_for(step.end + step.width) for state in states)
            assert step.grammar is None or self.grammars[step.grammar].result(0) is None
        for kind in ("target", "draft"):
            states = [state for step in plan.steps if (state := getattr(step, kind))]
            holders = Counter(page for state in states for page in state.pages)
            written = [page for s in states for page in s.pages[s.length // PAGE_TOKENS :]]
            assert all(holders[page] == 1 for page in written)
            assert all(0 <= page < limits.pages for page in holders)

    def _run_step(self, step):
        self._target.write(step.target, step.target.length, step.tokens_from(step.target.length))
        drafts = self._propose(step) if step.width else []
        self._target.write(step.target, step.end, drafts)
        if step.samples and step.sampling.penalizes:
            assert array("i", step.seen).tolist() == self._target.read(step.target, step.end)
        tokens, trace, logprobs = [], [], []
        for row in range(len(drafts) + 1 if step.samples else 0):
            context = self._target.read(step.target, step.end + row)
            tokens.append(self.model(context, step.sampling))
            trace.append(PositionTrace(digest_of(context, step.sampling), (0, 1), (1.0, 0.0)))
            if step.logprobs is not None and tokens[-1] != NO_TOKEN:
                logprobs.append(logprob_of(context, tokens[-1], step.logprobs))
            if drafts[row : row + 1] != tokens[-1:]:
                break
        length = step.end + max(0, len(tokens) - 1)
        return StepResult(
            tuple(tokens),
            len(drafts),
            length,
            self._absorb(step, drafts, length) if step.draft else 0,
            tuple(trace) if step.trace else (),
            logprobs=tuple(logprobs),
            prompt_logprobs=self._score(step) if step.scoring else (),
            grammar_seconds=self.mask_seconds(step) * (len(drafts) + 1) if step.grammar else 0.0,
        )

    def _score(self, step):
        scoring = step.scoring
        assert step.target.length < scoring.start <= step.end + 1 - len(scoring.tokens)
        return tuple(
            logprob_of(self._target.read(step.target, position), token, scoring.top)
            for position, token in enumerate(scoring.tokens, scoring.start)
        )

    def _absorb(self, step, drafts, length):
        start = step.draft.length
        assert start == step.target.length or not self.lockstep
        if not (step.width or self.lockstep):
            return start
        self._draft.write(step.draft, start, [*step.tokens_from(start), *drafts])
        assert self._draft.read(step.draft, length) == self._target.read(step.target, length)
        return length

    def _propose(self, step):
        context = self._target.read(step.target, step.end)
        right = self.right_drafts(step)
        drafts = []
        for index in range(step.width):
            token = self.model(context + drafts, step.sampling)
            drafts.append(token if index < right and token != NO_TOKEN else (token + 1) % 256)
        return drafts
