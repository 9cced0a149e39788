import math
from dataclasses import dataclass
from typing import Literal

from truedraft_workers.parts.shapes import Shapes, linear, under

Scoring = Literal["softmax", "sigmoid", "sqrt_softplus"]

BY_TOKEN = "gate.tid2eid"


@dataclass(frozen=True)
class MlpPart:
    """SwiGLU."""

    size: int
    bias: bool = False
    limit: float = math.inf
    """The gate is kept below it, and the other factor within it."""

    @property
    def row_floats(self) -> int:
        return 2 * self.size

    def shapes(self, hidden: int, vocab_size: int = 0) -> Shapes:
        return {
            **linear("gate_proj", self.size, hidden, self.bias),
            **linear("up_proj", self.size, hidden, self.bias),
            **linear("down_proj", hidden, self.size, self.bias),
        }


@dataclass(frozen=True)
class Router:
    experts: int
    chosen: int
    scoring: Scoring = "softmax"
    normalized: bool = True
    """The chosen experts' weights sum to `scale`. Otherwise they are just multiplied by it."""
    scale: float = 1.0
    choice: Literal["by_score", "with_bias", "by_token"] = "by_score"
    groups: int = 1
    kept_groups: int = 1


@dataclass(frozen=True)
class ExpertsPart:
    """A mixture of experts, perhaps beside one that every row goes through."""

    router: Router
    expert: MlpPart
    shared: MlpPart | None = None
    shared_name: str = "shared_experts"
    gated_shared: bool = False
    """The shared expert's output is scaled by a sigmoid."""

    def shapes(self, hidden: int, vocab_size: int) -> Shapes:
        router, expert = self.router, self.expert.shapes(hidden)
        shapes = linear("gate", router.experts, hidden)
        if router.choice == "with_bias":
            shapes["gate.e_score_correction_bias"] = (router.experts,)
        if router.choice == "by_token":
            shapes[BY_TOKEN] = (vocab_size, router.chosen)
        for index in range(router.experts):
            shapes |= under(f"experts.{index}", expert)
        if self.shared:
            shapes |= under(self.shared_name, self.shared.shapes(hidden))
        if self.gated_shared:
            shapes |= linear(f"{self.shared_name}_gate", 1, hidden)
        return shapes

    def row_floats_at(self, hidden: int) -> int:
        pair = self.expert.row_floats + 2 * hidden + 4
        shared = self.shared.row_floats + hidden if self.shared else 0
        return self.router.chosen * pair + self.router.experts + shared
