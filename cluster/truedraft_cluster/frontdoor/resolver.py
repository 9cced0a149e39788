"""Validates a request and fills in its defaults."""

import secrets
from dataclasses import dataclass

from truedraft_cluster.frontdoor.errors import InvalidRequestError
from truedraft_cluster.frontdoor.prompts import PromptEncoder
from truedraft_cluster.frontdoor.request import GenerationRequest
from truedraft_cluster.messages import Request
from truedraft_workers.checkpoint.types import GenerationConfig
from truedraft_workers.plan import Sampling

_MAX_TEMPERATURE = 100
# Anything lower means greedy, and dividing fp32 logits by it could overflow.
_MIN_TEMPERATURE = 1e-6
# JSON readers hold numbers as doubles, which would round a wider seed.
_DRAWN_SEED_BITS = 53


@dataclass(frozen=True)
class Resolver:
    prompts: PromptEncoder
    defaults: GenerationConfig
    context_length: int

    def resolve(self, request_id: str, request: GenerationRequest) -> Request:
        """Blocks while it tokenizes. Raises `InvalidRequestError`."""
        sampling = Sampling(
            temperature=self._temperature(request.temperature),
            seed=secrets.randbits(_DRAWN_SEED_BITS) if request.seed is None else request.seed,
        )
        prompt_ids = self.prompts.encode(request.prompt)
        return Request(
            id=request_id,
            prompt_ids=prompt_ids,
            max_tokens=self._max_tokens(request.max_tokens, len(prompt_ids)),
            sampling=sampling,
            ignore_eos=request.ignore_eos,
            trace=request.trace,
        )

    def _temperature(self, asked: float | None) -> float:
        temperature = self.defaults.temperature if asked is None else asked
        if not 0 <= temperature <= _MAX_TEMPERATURE:
            raise InvalidRequestError(
                f"temperature must be from 0 to {_MAX_TEMPERATURE}, not {temperature}"
            )
        return temperature if temperature >= _MIN_TEMPERATURE else 0.0

    def _max_tokens(self, asked: int | None, prompt_tokens: int) -> int:
        room = self.context_length - prompt_tokens
        if asked is None:
            return min(self.defaults.max_new_tokens or room, room)
        if asked < 1:
            raise InvalidRequestError(f"max_tokens must be at least 1, not {asked}")
        if asked > room:
            raise InvalidRequestError(
                f"the prompt's {prompt_tokens} tokens plus max_tokens {asked} exceed the context "
                f"length of {self.context_length}; there is room for {room}"
            )
        return asked
