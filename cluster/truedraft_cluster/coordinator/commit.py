"""Turns the tokens that the ranks chose into output. There is no other way for a token to go."""

from truedraft_cluster.coordinator.sequence import Sequence
from truedraft_cluster.messages import Finish, FinishReason, Update
from truedraft_cluster.metrics import Metrics
from truedraft_workers.plan import NO_TOKEN, StepResult


class Committer:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics

    def commit(self, sequence: Sequence, result: StepResult, now: float) -> Update:
        """Commits the tokens one at a time, and drops those after the one that ends the request."""
        texts: list[str] = []
        reason = error = None
        for index, token in enumerate(result.tokens):
            if token == NO_TOKEN:
                error = f"the model's logits for position {len(sequence.tokens)} are not finite"
                break
            if sequence.request.trace:
                sequence.logits_hash.update(result.trace[index].digest)
            text, reason = self._commit_token(sequence, token)
            texts.append(text)
            if reason:
                break

        committed = len(texts)
        accepted = min(committed, len(result.tokens) - 1)
        if sequence.prefilled:
            sequence.acceptance.add_pass(result.proposed, accepted)
            self._metrics.record_pass(result.proposed, accepted, result.branches)
        sequence.prefilled = True
        if committed:
            self._record_chunk(sequence, committed, now)
        if reason or error:
            texts.append(sequence.detokenizer.flush())
        return Update(
            request_id=sequence.request.id,
            token_ids=result.tokens[:committed],
            text="".join(texts),
            accepted_drafts=accepted,
            accepted_text_length=sum(map(len, texts[:accepted])),
            trace=result.trace[:committed],
            finish=self._finish(sequence, reason) if reason else None,
            error=error,
        )

    def _commit_token(self, sequence: Sequence, token: int) -> tuple[str, FinishReason | None]:
        sequence.tokens.append(token)
        if token in sequence.stop_ids:
            return "", "stop"
        return sequence.detokenizer.push(token), None if sequence.remaining_tokens else "length"

    def _record_chunk(self, sequence: Sequence, tokens: int, now: float) -> None:
        self._metrics.generation_tokens.inc(tokens)
        if sequence.completion_tokens == tokens:
            sequence.first_token_at = now
            self._metrics.prompt_tokens.inc(len(sequence.request.prompt_ids))
            self._metrics.time_to_first_token.observe(now - sequence.arrived_at)
        else:
            self._metrics.chunk_gap.observe(now - sequence.last_token_at)
        sequence.last_token_at = now

    def _finish(self, sequence: Sequence, reason: FinishReason) -> Finish:
        tokens = sequence.completion_tokens
        decode_seconds = sequence.last_token_at - sequence.first_token_at
        self._metrics.request_latency.observe(sequence.last_token_at - sequence.arrived_at)
        if tokens > 1:
            self._metrics.time_per_output_token.observe(decode_seconds / (tokens - 1))
        return Finish(
            reason=reason,
            completion_tokens=tokens,
            spec=sequence.acceptance.stats(tokens),
            ttft_seconds=sequence.first_token_at - sequence.arrived_at,
            decode_seconds=decode_seconds,
            logits_digest=sequence.logits_hash.hexdigest() if sequence.request.trace else None,
        )
