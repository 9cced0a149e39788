"""The target's pass over committed tokens and drafts, and the one acceptance rule.

A draft is accepted if it is the token that the target samples there. Logits processors apply only
along the accepted path, a token at a time, as they do in plain decoding. A rejected draft therefore
costs no sampling, and leaves no trace in penalties or grammars.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from truedraft_workers.executor.model_runner import Accepted, ModelRunner
from truedraft_workers.layers.batch import Feed
from truedraft_workers.protocol.plan import NO_TOKEN, Logprob, PositionTrace, Step
from truedraft_workers.protocol.sampling_params import SamplingParams
from truedraft_workers.sampling.grammar import Grammar, GrammarError
from truedraft_workers.sampling.logits_processor import LogitsProcessor, ProcessedRow, RawRow
from truedraft_workers.spec_decode.tree import ANCHOR, Draft


@dataclass
class Verification:
    """What the target made of one step."""

    kept_rows: list[int]
    """The rows of the target's pass that are now committed, in position order."""
    tokens: tuple[int, ...] = ()
    """The accepted drafts and the target's own next token, if the step samples."""
    trace: list[PositionTrace] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    error: str | None = None


def verify(
    target: ModelRunner,
    steps: Sequence[Step],
    drafts: Sequence[Draft],
    grammars: Sequence[Grammar | None],
    images: Mapping[bytes, Any],
) -> list[Verification]:
    """`images` has the embeddings for each `Step.image_key`."""
    feed = Feed()
    walks = [_TreeWalk(feed, *each) for each in zip(steps, drafts, grammars, strict=True)]
    for step, walk in zip(steps, walks, strict=True):
        if step.image:
            embeddings, both_ways = images[step.image_key], bool(target.limits.whole_image)
            feed.add_image(walk.committed_rows, step.image, embeddings, bidirectional=both_ways)
    picked = [pick.token for pick in target.run(feed)]
    whole = target.whole_rows
    # The walks advance together, so that threads can share the rows that need processing.
    while waiting := {walk: row for walk in walks if (row := walk.advance(picked, whole.columns))}:
        for walk, choices in zip(waiting, whole.choices([*waiting.values()]), strict=True):
            walk.take(choices[0].token if choices else NO_TOKEN)

    reports = [(walk, output) for walk in walks for output in walk.outputs_to_report()]
    rows = whole.raw([output for _, output in reports])
    for (walk, output), raw_row in zip(reports, rows, strict=True):
        walk.report(output, raw_row)
    target.keep([walk.accepted() for walk in walks if walk.path])
    return [walk.result for walk in walks]


class _TreeWalk:
    """One step's rows, and the path down its draft tree that the target's tokens take."""

    def __init__(self, feed: Feed, step: Step, draft: Draft, grammar: Grammar | None) -> None:
        self._step = step
        self._grammar = grammar
        self._processor = LogitsProcessor(step)
        edges = zip(draft.parents, draft.tokens, strict=True)
        self._children = {edge: index for index, edge in enumerate(edges)}
        self._place(feed, draft)
        self._done = not step.samples
        self._failed_at: int | None = None
        self._chosen: dict[int, int] = {}
        """The token taken from each output on the way."""
        self.path: list[int] = []
        self.result = Verification(list(self.committed_rows))

    def advance(self, picked: Sequence[int], columns: int) -> ProcessedRow | None:
        """Follows the pass's own tokens, until the end or a row that needs logits processors."""
        while not self._done:
            token = picked[self._output]
            if token != NO_TOKEN and self._processor.applies(len(self.path)):
                try:
                    allowed = self._grammar.mask() if self._grammar else None
                except GrammarError as error:
                    self._fail_at(self._step.end + len(self.path), str(error))
                    token = NO_TOKEN
                else:
                    return self._processor.row(self._output, self.result.tokens, allowed, columns)
            self.take(token)
        return None

    def take(self, token: int) -> None:
        self._chosen[self._output] = token
        self.result.tokens += (token,)
        if token == NO_TOKEN:
            self._fail_at(self._step.end + len(self.path))
        elif self._grammar:
            self._grammar.commit(token)
        index = self._children.get((self._node, token))
        if index is None or token in self._step.pause_ids:
            self._done = True
        else:
            self.path.append(index)
            self.result.kept_rows.append(self.committed_rows.stop + index)

    def accepted(self) -> Accepted:
        return Accepted(self._step.target, self._step.end, self.committed_rows.stop, self.path)

    def outputs_to_report(self) -> list[int]:
        asked = self._step.trace or self._step.logprobs is not None
        return [*self._scored_outputs, *(self._chosen if asked else ())]

    def report(self, output: int, row: RawRow) -> None:
        step, result = self._step, self.result
        if step.scoring and output in self._scored_outputs:
            index = output - self._scored_outputs.start
            if row.is_finite:
                token = step.scoring.tokens[index]
                result.prompt_logprobs.append(row.logprob(token, step.scoring.top))
            else:
                self._fail_at(step.scoring.start + index)
                result.tokens = (NO_TOKEN,) if step.samples else ()
            return
        if step.trace:
            result.trace.append(row.trace())
        if step.logprobs is not None and self._chosen[output] != NO_TOKEN:
            result.logprobs.append(row.logprob(self._chosen[output], step.logprobs))

    @property
    def _node(self) -> int:
        return self.path[-1] if self.path else ANCHOR

    @property
    def _output(self) -> int:
        return self._anchor_output + 1 + self._node

    def _fail_at(self, position: int, cause: str | None = None) -> None:
        """Keeps the lowest position, which smaller chunks of prefill would have met first."""
        if self._failed_at is None or position < self._failed_at:
            self._failed_at = position
            cause = cause or f"the model's logits for position {position} are not finite"
            self.result.error = cause

    def _place(self, feed: Feed, draft: Draft) -> None:
        """Adds the step's rows to the pass: the committed tokens, and then the drafts."""
        step, start = self._step, self._step.target.length
        rows = feed.resume(step.target, start, step.tokens_from(start))
        self.committed_rows = rows
        first_output = len(feed.output_rows)
        if step.scoring:
            for row in rows[step.scoring.start - 1 - start :][: len(step.scoring.tokens)]:
                feed.add_output(row, SamplingParams(), 0)
        self._anchor_output = len(feed.output_rows)
        self._scored_outputs = range(first_output, self._anchor_output)
        if step.samples:
            feed.add_output(rows[-1], self._processor.first_sampling(0), step.end)
        for token, parent in zip(draft.tokens, draft.parents, strict=True):
            row = feed.add_child(rows.stop + parent, token)
            position = feed.position[row] + 1
            feed.add_output(row, self._processor.first_sampling(position - step.end), position)
