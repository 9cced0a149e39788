"""How a request's tokens are chosen. Each numeric option is declared here and nowhere else.

The HTTP bodies, the gRPC service, the command line, prompt files, a checkpoint's defaults and the
range checks all read `SAMPLING_OPTIONS`. An option has the same name in `GenerationOptions` in the
proto and in the SDK's `Options`. Its arithmetic is in `csrc/kernels/logits_processor.h` and
`ops/gpu/kernels/sampling.py`.
"""

import math
from dataclasses import dataclass, fields, replace
from operator import attrgetter
from typing import Annotated, Literal, get_args


@dataclass(frozen=True, slots=True)
class SamplingOption:
    role: Literal["penalty", "filter", "noise", "other"]
    """A penalty reads the tokens so far. A filter only removes tokens, and never the best one, so
    greedy decoding skips it. The sampler applies noise itself, without the logits processor."""
    low: float
    high: float
    example: float
    """A value that changes the logits. The self-test runs every back end with it."""
    help: str
    aliases: tuple[str, ...] = ()
    """Other engines' names for it, which HTTP bodies may use."""
    kind: type[int] | type[float] = float


@dataclass(frozen=True)
class SamplingParams:
    """At its default, an option does nothing."""

    temperature: Annotated[float, SamplingOption("noise", 0, 100, 0.8, "0 is greedy.")] = 0.0
    seed: int = 0
    """Unsigned, 64 bits. The noise at a position depends on it, `choice` and that position."""
    choice: int = 0
    top_k: Annotated[
        int,
        SamplingOption(
            "filter", -1, math.inf, 5, "Keep this many of the likeliest tokens; 0 is all.", kind=int
        ),
    ] = 0
    top_p: Annotated[
        float,
        SamplingOption(
            "filter", 0, 1, 0.9, "Keep the likeliest tokens that hold this much probability."
        ),
    ] = 1.0
    min_p: Annotated[
        float,
        SamplingOption("filter", 0, 1, 0.05, "Drop tokens below this fraction of the likeliest."),
    ] = 0.0
    presence_penalty: Annotated[
        float,
        SamplingOption("penalty", -2, 2, 0.5, "Subtracted from a token that has been generated."),
    ] = 0.0
    frequency_penalty: Annotated[
        float,
        SamplingOption(
            "penalty", -2, 2, 0.25, "Subtracted for each time that a token has been generated."
        ),
    ] = 0.0
    # Logits are divided by it and then by the temperature, so a lower value could overflow.
    repetition_penalty: Annotated[
        float,
        SamplingOption(
            "penalty",
            0.01,
            10,
            1.5,
            "Scales tokens of the prompt or answer; 1 is off.",
            aliases=("repeat_penalty",),
        ),
    ] = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    """Each token at most once."""

    @property
    def penalizes(self) -> bool:
        return bool(_penalties(self) != _NO_PENALTIES)

    @property
    def changes_logits(self) -> bool:
        """Whether the logits processor has anything to do."""
        if self.logit_bias or _non_filters(self) != _NO_NON_FILTERS:
            return True
        return bool(self.temperature and _filters(self) != _NO_FILTERS)

    def without_filters(self) -> "SamplingParams":
        return replace(self, **{name: getattr(_DEFAULTS, name) for name in _FILTER_NAMES})


SAMPLING_OPTIONS: dict[str, SamplingOption] = {
    field.name: option
    for field in fields(SamplingParams)
    for option in get_args(field.type)
    if isinstance(option, SamplingOption)
}


def _names(*roles: str) -> list[str]:
    return [name for name, option in SAMPLING_OPTIONS.items() if option.role in roles]


# Every step of every round asks these questions, so each is one comparison of tuples.
_DEFAULTS, _FILTER_NAMES = SamplingParams(), _names("filter")
_penalties = attrgetter(*_names("penalty"))
_filters = attrgetter(*_FILTER_NAMES)
_non_filters = attrgetter(*_names("penalty", "other"))
_NO_PENALTIES = _penalties(_DEFAULTS)
_NO_FILTERS = _filters(_DEFAULTS)
_NO_NON_FILTERS = _non_filters(_DEFAULTS)
