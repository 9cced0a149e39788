"""A smaller model with the target's tokenizer, run one token at a time."""

from collections.abc import Sequence

from truedraft_workers.batch import Feed
from truedraft_workers.drafters.base import Draft, Verdict, state_of
from truedraft_workers.plan import NO_TOKEN, Step
from truedraft_workers.runner import Runner


class ModelDrafter:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner

    def propose(self, steps: Sequence[Step]) -> list[Draft]:
        drafts = [Draft() for _ in steps]
        # The first pass catches up with the committed tokens, in steps that draft nothing too.
        feed = Feed()
        for step in steps:
            state = state_of(step)
            rows = feed.add_sequence(state.pages, state.length, step.tokens_from(state.length))
            if step.width:
                feed.add_output(rows[-1], step.sampling, step.end)
        drafting = [(step, draft) for step, draft in zip(steps, drafts, strict=True) if step.width]
        while feed.tokens:
            picks = self.runner.run(feed)
            feed, going_on = Feed(), []
            for (step, draft), pick in zip(drafting, picks, strict=True):
                if pick.token == NO_TOKEN:
                    continue
                position = step.end + len(draft.tokens)
                draft.extend(*pick)
                if len(draft.tokens) < step.width:
                    rows = feed.add_sequence(state_of(step).pages, position, [pick.token])
                    feed.add_output(rows[0], step.sampling, position + 1)
                    going_on.append((step, draft))
            drafting = going_on
        return drafts

    def absorb(self, steps: Sequence[Step], verdicts: Sequence[Verdict]) -> list[int]:
        # Accepted guesses are already in the cache, except a last one, which was never fed back.
        return [
            step.end + min(len(verdict.path), max(len(verdict.draft.tokens) - 1, 0))
            for step, verdict in zip(steps, verdicts, strict=True)
        ]
