"""How a request's tokens are chosen. Each numeric option is declared here and nowhere else.

The HTTP bodies, the gRPC service, the command line, prompt files, a checkpoint's defaults and the
range checks all read `SAMPLING_OPTIONS`. An option has the same name in `GenerationOptions` in the
proto and in the SDK's `Options`.
"""

import math
from dataclasses import dataclass, fields
from typing import Annotated, get_args


@dataclass(frozen=True, slots=True)
class SamplingOption:
    low: float
    high: float
    help: str
    aliases: tuple[str, ...] = ()
    """Other engines' names for it, which HTTP bodies may use."""
    kind: type[int] | type[float] = float


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """At its default, an option does nothing."""

    temperature: Annotated[float, SamplingOption(0, 100, "0 is greedy.")] = 0.0
    seed: int = 0
    """Unsigned, 64 bits. The noise at a position depends on it, `choice` and that position."""
    choice: int = 0
    top_k: Annotated[
        int,
        SamplingOption(-1, math.inf, "Keep this many of the likeliest tokens; 0 is all.", kind=int),
    ] = 0
    top_p: Annotated[
        float, SamplingOption(0, 1, "Keep the likeliest tokens that hold this much probability.")
    ] = 1.0
    min_p: Annotated[
        float, SamplingOption(0, 1, "Drop tokens below this fraction of the likeliest.")
    ] = 0.0
    presence_penalty: Annotated[
        float, SamplingOption(-2, 2, "Subtracted from a token that has been generated.")
    ] = 0.0
    frequency_penalty: Annotated[
        float, SamplingOption(-2, 2, "Subtracted for each time that a token has been generated.")
    ] = 0.0
    # Logits are divided by it and then by the temperature, so a lower value could overflow.
    repetition_penalty: Annotated[
        float,
        SamplingOption(
            0.01, 10, "Scales tokens of the prompt or answer; 1 is off.", ("repeat_penalty",)
        ),
    ] = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    """Each token at most once."""

    @property
    def penalizes(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def filters(self) -> bool:
        """No filter removes the best token, so greedy decoding has none."""
        return bool(self.temperature and (self.top_k or self.top_p < 1 or self.min_p))


SAMPLING_OPTIONS: dict[str, SamplingOption] = {
    field.name: option
    for field in fields(SamplingParams)
    for option in get_args(field.type)
    if isinstance(option, SamplingOption)
}
