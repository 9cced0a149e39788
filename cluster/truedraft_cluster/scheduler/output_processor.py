"""Turns tokens into updates for the front door, whether the ranks chose them or they are replayed.

Accepted drafts go one at a time through the same code as plain decoding's tokens, so stops, limits
and text do not depend on how tokens fell into rounds.
"""

from dataclasses import dataclass, field

from truedraft_cluster.protocol.engine import Finish, FinishReason, PrefillProgress, Update
from truedraft_cluster.scheduler.metrics import Metrics
from truedraft_cluster.scheduler.sequence import Output, Sequence
from truedraft_workers.protocol.plan import NO_TOKEN, StepResult

REPLAY_TOKENS = 1024
"""The tokens that all replays share in a round. Each costs about one call of the tokenizer."""


class OutputProcessor:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics

    def commit(self, sequence: Sequence, result: StepResult, now: float) -> Update | None:
        """Commits the tokens one at a time, and drops those after the one that ends the request."""
        output = sequence.output
        output.prompt_logprobs += result.prompt_logprobs
        if not result.tokens:
            if result.error:
                return self.end(sequence, error=result.error)
            return _progress(sequence, result.target_length)

        pieces = []
        for index, token in enumerate(result.tokens):
            if token == NO_TOKEN or output.reason:
                break
            digest = result.trace[index].digest if sequence.request.trace else b""
            pieces.append(sequence.append(token, digest))
        committed = len(pieces)
        accepted = min(committed, len(result.tokens) - 1)
        if sequence.prefilled:
            output.count_pass(result.proposed, accepted)
            self._metrics.record_pass(result.proposed, accepted, result.branches)
            self._metrics.record_draft_counts(result.draft_counts, committed)
        sequence.prefilled = True
        if committed:
            self._record_chunk(sequence, committed, now)
        error = None
        if not output.reason and committed < len(result.tokens):
            position = len(sequence.tokens)
            error = result.error or f"the model's logits for position {position} are not finite"
        first_choices = result.draft_counts.first_choices[:committed]
        is_first = 0 < committed == output.tokens
        return Update(
            request_id=sequence.request.id,
            token_ids=result.tokens[:committed],
            text="".join(pieces) + (output.flush() if error else ""),
            accepted_drafts=accepted,
            accepted_text_length=sum(map(len, pieces[:accepted])),
            trace=result.trace[:committed],
            pieces=tuple(pieces),
            logprobs=result.logprobs[:committed],
            prompt_logprobs=tuple(output.prompt_logprobs) if is_first else (),
            cached_tokens=output.cached_tokens,
            finish=self._finish(output, output.reason) if output.reason else None,
            error=error,
            first_choice_right=first_choices[0] if first_choices else None,
        )

    def end(
        self, sequence: Sequence, reason: FinishReason | None = None, error: str | None = None
    ) -> Update:
        """The last update of a request that ends without a further token."""
        output = sequence.output
        return Update(
            sequence.request.id,
            text=output.flush(),
            cached_tokens=output.cached_tokens,
            finish=output.finish(reason) if reason else None,
            error=error,
        )

    def _record_chunk(self, sequence: Sequence, tokens: int, now: float) -> None:
        output = sequence.output
        self._metrics.generation_tokens.inc(tokens)
        if output.new_tokens == tokens:
            output.first_token_at = now
        else:
            self._metrics.chunk_gap.observe(now - output.last_token_at)
        # A resumed request was counted where it began.
        if output.tokens == tokens:
            self._metrics.prompt_tokens.inc(len(sequence.request.prompt_ids))
            self._metrics.cached_prompt_tokens.inc(output.cached_tokens)
            self._metrics.time_to_first_token.observe(now - output.arrived_at)
        output.last_token_at = now

    def _finish(self, output: Output, reason: FinishReason) -> Finish:
        finish = output.finish(reason)
        self._metrics.request_latency.observe(output.last_token_at - output.arrived_at)
        if gaps := output.new_tokens - 1:
            self._metrics.time_per_output_token.observe(finish.decode_seconds / gaps)
        return finish


def _progress(sequence: Sequence, done: int) -> Update | None:
    request, output = sequence.request, sequence.output
    if not request.progress or output.new_tokens:
        return None
    # A preemption can lose pages that were cached.
    progress = PrefillProgress(done, min(output.cached_tokens, done), len(sequence.tokens))
    return Update(request.id, prefill=progress)


@dataclass(eq=False)
class Replay:
    """Takes a resumed request through the tokens that it had emitted, a few in each round."""

    sequence: Sequence
    cancelled: bool = False
    """A cancelled replay runs to its end, so that the abort has the right count and text."""
    _pieces: list[str] = field(default_factory=list)

    @property
    def done(self) -> bool:
        sequence = self.sequence
        return bool(sequence.output.reason) or len(self._pieces) == len(sequence.request.emitted)

    @property
    def error(self) -> str | None:
        request = self.sequence.request
        ids, digests = len(request.emitted), len(request.emitted_digests)
        if len(self._pieces) < ids:
            return f"the output ends after {len(self._pieces)} of the {ids} ids to resume from"
        if request.trace and digests != ids:
            return f"a traced request has {digests} digests for the {ids} ids to resume from"
        return None

    def advance(self, tokens: int) -> None:
        request, start = self.sequence.request, len(self._pieces)
        for index, token in enumerate(request.emitted[start : start + tokens], start):
            if self.done:
                break
            digest = b"".join(request.emitted_digests[index : index + 1])
            self._pieces.append(self.sequence.append(token, digest))

    def update(self) -> Update:
        request, pieces = self.sequence.request, tuple(self._pieces)
        ids = request.emitted[: len(pieces)]
        return Update(request.id, ids, "".join(pieces), pieces=pieces, replayed=True)


def advance_replays(replays: dict[Sequence, Replay]) -> list[Replay]:
    """Gives each replay an equal share of a round, and removes and returns those that are done."""
    for replay in replays.values():
        replay.advance(max(1, REPLAY_TOKENS // len(replays)))
    return [replays.pop(sequence) for sequence, replay in list(replays.items()) if replay.done]
