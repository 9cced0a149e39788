"""What surrounds the choices in an OpenAI response or chunk."""

import time
from collections.abc import Sequence

from truedraft_cluster.frontdoor.door import Generation
from truedraft_cluster.frontdoor.http.openai_options import Presentation
from truedraft_cluster.frontdoor.http.parts import Part
from truedraft_cluster.frontdoor.http.wire import Json


class Envelope:
    def __init__(
        self,
        call_id: str | None,
        model_name: str,
        generations: Sequence[Generation],
        presentation: Presentation,
    ) -> None:
        seeds = {generation.seed for generation in generations}
        self._header: Json = {
            "id": call_id,
            "created": int(time.time()),
            "model": model_name,
            "system_fingerprint": generations[0].rank.system_fingerprint,
            "exact": generations[0].rank.exact,
            "seed": seeds.pop() if len(seeds) == 1 else None,
        }
        # All the prompts of a call have the same schema.
        self._warnings = generations[0].warnings
        self._presentation = presentation
        self._prompt_tokens = sum(len(generation.prompt_ids) for generation in generations)
        self._completion_tokens = self._reasoning_tokens = self._accepted = self._rejected = 0
        self._cached_tokens: dict[int, int] = {}

    def count(self, part: Part) -> None:
        """Adds a part to the usage."""
        update, finish = part.delta.update, part.delta.update.finish
        self._completion_tokens += len(update.token_ids)
        self._reasoning_tokens += part.delta.reasoning_tokens
        # A prompt counts once, and its later choices may find what the first has just cached.
        if part.delta.choice == 0:
            self._cached_tokens[part.prompt] = (finish or update).cached_tokens
        if finish is not None:
            self._accepted += finish.spec.num_correct_drafts
            self._rejected += finish.spec.num_proposed_drafts - finish.spec.num_correct_drafts

    def response(self, kind: str, choices: Sequence[Json]) -> Json:
        return self._opening(kind) | {"choices": choices, "usage": self._usage()}

    def chunk(self, kind: str, choice: Json) -> Json:
        if self._presentation.continuous_usage:
            return self.response(kind, [choice])
        chunk = self._opening(kind) | {"choices": [choice]}
        return chunk | {"usage": None} if self._presentation.final_usage else chunk

    def last_chunks(self, kind: str) -> list[Json]:
        return [self.response(kind, [])] if self._presentation.final_usage else []

    def _opening(self, kind: str) -> Json:
        """In a stream, only the first chunk has the warnings."""
        warnings, self._warnings = self._warnings, ()
        return self._header | {"object": kind} | ({"warnings": warnings} if warnings else {})

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens.values())},
            "completion_tokens_details": {
                "reasoning_tokens": self._reasoning_tokens,
                "accepted_prediction_tokens": self._accepted,
                "rejected_prediction_tokens": self._rejected,
            },
        }
