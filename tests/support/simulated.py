"""A replica on a fake clock: the real coordinator, search and drafter loop, on scripted models."""

import random
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import count
from types import SimpleNamespace

from tests.support.coordinator import make_coordinator, make_request
from truedraft_cluster.placement.planner import AUTO_WIDTH
from truedraft_workers.protocol.cost_model import Curve, PassCosts
from truedraft_workers.protocol.plan import RoundResult, StepResult
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.sampling.sampler import Pick
from truedraft_workers.spec_decode.adaptive_search import AdaptiveSearch
from truedraft_workers.spec_decode.draft_model import ModelDrafter
from truedraft_workers.spec_decode.drafter import NoNetwork
from truedraft_workers.spec_decode.search import FixedSearch
from truedraft_workers.spec_decode.tree import ANCHOR
from truedraft_workers.spec_decode.verify import Verification
from truedraft_workers.worker.warmup import ROWS

CONTROL_SECONDS = 0.001
VOCABULARY = 128


def verify_seconds(rows):
    return 0.125 + 0.014 * max(0, rows - 6)


def draft_seconds(rows):
    return 0.007 + 0.0005 * rows


def costs_of(verify=verify_seconds, draft=draft_seconds, key_seconds=0.0, row_key_seconds=0.0):
    """What a start-up would report that saw these times."""
    curves = (Curve(ROWS, tuple(map(seconds, ROWS))) for seconds in (verify, draft))
    return PassCosts(*curves, key_seconds, row_key_seconds)


@cache
def _script():
    generator = random.Random(0)
    return [(int(generator.random() * VOCABULARY), generator.random()) for _ in range(2**16)]


def _scripted(step, depth):
    """The target's token, and a draw that decides whether the drafter knows it."""
    return _script()[(1009 * step.sampling.seed + step.end + depth) % 2**16]


class _NoRunner:
    cache = SimpleNamespace(keep=lambda *_: None)
    whole_rows = None
    model = SimpleNamespace(stack=SimpleNamespace(is_recurrent=False))

    def choices(self, feed):
        return [()] * len(feed.output_rows)


@dataclass
class Stretch:
    """What some rounds did."""

    seconds: float = 0.0
    tokens: int = 0
    steps: int = 0

    @property
    def speed(self):
        return self.tokens / self.seconds

    @property
    def tokens_per_step(self):
        return self.tokens / self.steps


class SimulatedReplica:
    """The drafter is right with the chance `acceptance`, and its confidence does not say when.

    `width` is "auto", a number, or None for no drafter. The tuner starts from `measured`, and
    passes take what the attributes `verify_seconds` and `draft_seconds` say. The target's also
    takes `expert_seconds` for each of its `active_experts`.
    """

    def __init__(self, acceptance, width="auto", measured=None):
        self.acceptance = acceptance
        self.verify_seconds, self.draft_seconds = verify_seconds, draft_seconds
        self.active_experts, self.expert_seconds = lambda rows: 0.0, 0.0
        self.now = 0.0
        self.cost_model = None
        self._drafter = NoNetwork() if width is None else ModelDrafter(_NoRunner())
        self._seeds = count()
        self._running = []
        adapts = width == "auto"
        limits = Limits(4096, 64, AUTO_WIDTH if adapts else width or 0, 128, 4096)
        self._coordinator = make_coordinator(
            self, limits, has_drafter=width is not None, clock=lambda: self.now, looks_up=adapts
        )
        if adapts:
            self._coordinator.adapt(measured or costs_of())
        self.metrics = self._coordinator.metrics
        if width is not None:
            self.metrics.estimate_from(measured or costs_of())

    def serve(self, rounds, concurrency=1, prompt_tokens=40, max_tokens=100, width=None):
        """Keeps `concurrency` requests in flight. Any beyond that are cancelled."""
        self._coordinator.send(cancelled=self._running[concurrency:])
        del self._running[concurrency:]
        stretch, started_at = Stretch(), self.now
        for _ in range(rounds):
            while len(self._running) < concurrency:
                self._submit(prompt_tokens, max_tokens, width)
            for update in self._coordinator.run_round():
                assert not update.error
                if update.request_id not in self._running:
                    continue
                stretch.tokens += len(update.token_ids)
                stretch.steps += 1
                if update.finish:
                    self._running.remove(update.request_id)
        stretch.seconds = self.now - started_at
        return stretch

    def _submit(self, prompt_tokens, max_tokens, width):
        seed = next(self._seeds)
        fields = {"seed": seed, "trace": False, "cache_salt": str(seed), "width": width}
        request = make_request(seed, [0] * prompt_tokens, max_tokens, **fields)
        self._running.append(request.id)
        self._coordinator.send([request])

    def run(self, plan):
        self.cost_model = plan.cost_model
        search = self._search(plan)
        self._drafter.propose(search)
        drafts = search.drafts()
        verifications = [Verification([], tokens) for tokens in map(_verified, plan.steps, drafts)]
        lengths = self._drafter.absorb(search.trees, verifications)
        results = tuple(
            StepResult(
                verification.tokens,
                len(draft.tokens),
                tree.step.end + len(verification.tokens[1:]),
                length,
                branches=len(draft.tokens) - draft.depth,
                observations=search.observations(tree, verification.tokens),
                draft_counts=tree.count_drafts(draft, verification.tokens),
            )
            for tree, draft, verification, length in zip(
                search.trees, drafts, verifications, lengths, strict=True
            )
        )
        rows = sum(step.end - step.target.length for step in plan.steps)
        rows += sum(result.proposed for result in results)
        experts = self.active_experts(rows)
        verifying = self.verify_seconds(rows) + self.expert_seconds * experts
        drafting = sum(seconds for _, seconds in search.passes)
        self.now += drafting + verifying + CONTROL_SECONDS
        passes = tuple(search.passes)
        return RoundResult(
            results, drafting, verifying, passes, search.explored, active_experts=experts
        )

    def _search(self, plan):
        search = (
            AdaptiveSearch(plan.steps, plan.cost_model)
            if plan.cost_model
            else FixedSearch(plan.steps)
        )
        offer = search.offer

        @contextmanager
        def timed_pass(rows):
            yield
            search.passes.append((rows, self.draft_seconds(rows)))

        def offer_scripted(tree, node, _):
            token, draw = _scripted(tree.step, node.depth)
            first = token if draw < self.acceptance else (token + 1) % VOCABULARY
            offer(tree, node, [Pick(first, 0.6), Pick((token + 2) % VOCABULARY, 0.1)])

        search.timed_pass, search.offer = timed_pass, offer_scripted
        return search


def _verified(step, draft):
    places = {edge: i for i, edge in enumerate(zip(draft.parents, draft.tokens, strict=True))}
    tokens, node = [], ANCHOR if step.samples else None
    while node is not None:
        tokens.append(_scripted(step, len(tokens))[0])
        node = places.get((node, tokens[-1]))
    return tuple(tokens)
