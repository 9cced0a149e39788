"""Checks how a request wants its tokens chosen, and fills in the checkpoint's defaults."""

import secrets
from collections.abc import Mapping

from truedraft_cluster.frontdoor.checks import check_at_least, check_range, check_size, check_token
from truedraft_cluster.frontdoor.limits import MAX_LOGIT_BIASES
from truedraft_cluster.frontdoor.request import GenerationRequest
from truedraft_workers.checkpoint.generation import SAMPLING_RANGES
from truedraft_workers.checkpoint.types import GenerationConfig
from truedraft_workers.plan import Sampling

# Anything lower means greedy, and dividing fp32 logits by it could overflow.
_MIN_TEMPERATURE = 1e-6
_MAX_BIAS = 100
# JSON readers hold numbers as doubles, which would round a wider seed.
_DRAWN_SEED_BITS = 53


def choose_seed(asked: int | None) -> int:
    if asked is None:
        return secrets.randbits(_DRAWN_SEED_BITS)
    check_range("seed", asked, 0, 2**64 - 1)
    return asked


def resolve_sampling(
    request: GenerationRequest, seed: int, defaults: GenerationConfig, vocab_size: int
) -> Sampling:
    """For choice 0."""

    def number(name: str) -> float:
        asked = getattr(request, name)
        value = getattr(defaults, name) if asked is None else asked
        check_range(name, value, *SAMPLING_RANGES[name])
        return float(value)

    temperature, top_p = number("temperature"), number("top_p")
    top_k = defaults.top_k if request.top_k is None else request.top_k
    check_at_least("top_k", top_k, -1)
    if top_p == 0:
        top_k, top_p = 1, 1.0
    return Sampling(
        temperature=temperature if temperature >= _MIN_TEMPERATURE else 0.0,
        seed=seed,
        top_k=top_k if 0 < top_k < vocab_size else 0,
        top_p=top_p,
        min_p=number("min_p"),
        presence_penalty=number("presence_penalty"),
        frequency_penalty=number("frequency_penalty"),
        repetition_penalty=number("repetition_penalty"),
        logit_bias=_logit_bias(request.logit_bias, defaults, vocab_size),
    )


def _logit_bias(
    asked: Mapping[int, float], defaults: GenerationConfig, vocab_size: int
) -> tuple[tuple[int, float], ...]:
    check_size("logit_bias", asked, MAX_LOGIT_BIASES)
    for token, bias in asked.items():
        check_token(token, "in logit_bias", vocab_size)
        check_range(f"logit_bias for token {token}", bias, -_MAX_BIAS, _MAX_BIAS)
    biases = {**dict(defaults.logit_bias), **asked}
    return tuple(sorted((token, float(bias)) for token, bias in biases.items() if bias))
