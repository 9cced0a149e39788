"""What a request has produced so far, apart from its ids."""

import hashlib

from tokenizers import Tokenizer

from truedraft_cluster.coordinator.acceptance import Acceptance
from truedraft_cluster.coordinator.detokenizer import Detokenizer
from truedraft_cluster.coordinator.stops import AnswerStops, StopStrings
from truedraft_cluster.messages import Finish, FinishReason, Request
from truedraft_workers.plan import Logprob


class Output:
    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer,
        eos_token_ids: frozenset[int],
        arrived_at: float,
    ) -> None:
        self._request = request
        self.stop_ids = request.stop_token_ids | (
            frozenset() if request.ignore_eos else eos_token_ids
        )
        prompt_ids = request.prompt_ids if request.continues_prompt else ()
        self._detokenizer = Detokenizer(tokenizer, request.shown_special_ids, prompt_ids)
        self._stops = (
            AnswerStops(request.stop, request.reasoning)
            if request.stop and request.reasoning
            else StopStrings(request.stop)
        )
        self._matched_stop: str | int | None = None
        self.tokens = 0
        self.reason: FinishReason | None = None

        self.acceptance = Acceptance()
        self.logits_hash = hashlib.sha256()
        self.prompt_logprobs: list[Logprob] = []
        self.cached_tokens = 0
        self.arrived_at = self.first_token_at = self.last_token_at = arrived_at

    @property
    def new_tokens(self) -> int:
        """Those that were not replayed. Timings and speculation figures are about these."""
        return max(0, self.tokens - len(self._request.emitted))

    def push(self, token: int) -> str:
        """The text that a token releases. If it ends the output, that is all the rest."""
        self.tokens += 1
        is_stop = token in self.stop_ids
        text = ""
        if not is_stop:
            text = self._stops.push(self._detokenizer.push(token), self._armed, token)
        is_last = is_stop or self.tokens == self._request.max_tokens
        if is_last and self._stops.matched is None:
            text += self.flush()
        if is_stop or self._stops.matched is not None:
            self.reason, self._matched_stop = "stop", self._stops.matched or token
        elif is_last:
            self.reason = "length"
        return text

    def flush(self) -> str:
        """All text not yet released, up to any stop string in it."""
        return self._stops.push(self._detokenizer.flush(), self._armed) + self._stops.flush()

    def finish(self, reason: FinishReason) -> Finish:
        return Finish(
            reason=reason,
            completion_tokens=self.tokens,
            spec=self.acceptance.stats(self.new_tokens),
            ttft_seconds=self.first_token_at - self.arrived_at,
            decode_seconds=self.last_token_at - self.first_token_at,
            logits_digest=self.logits_hash.hexdigest() if self._request.trace else None,
            cached_tokens=self.cached_tokens,
            matched_stop=self._matched_stop,
        )

    @property
    def _armed(self) -> bool:
        return self.tokens > self._request.min_tokens
