"""Records matrix products for the CPU, and the routing of tokens to experts."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeVar

import torch

from truedraft_workers import _native
from truedraft_workers.config.model import Dtype, Router
from truedraft_workers.config.sharding import BLOCK_DEPTH, PANEL_COLUMNS
from truedraft_workers.ops.cpu.recorder import Recorder
from truedraft_workers.ops.kernel_sets import AMX
from truedraft_workers.ops.operands import (
    GLUS,
    Count,
    Epilogue,
    Glu,
    Placement,
    Routes,
    Rows,
    require,
)
from truedraft_workers.quantization.packed import PackedMatrix

_Matrix = TypeVar("_Matrix", bound=PackedMatrix)


class Ending(NamedTuple):
    """An epilogue as the kernels take it. `csrc/ops/operands.h` describes the kinds."""

    kind: Literal["store", "add", "swiglu", "up"] = "store"
    glu: Glu = "swiglu"
    limit: float = math.inf


class MatmulOps(Recorder):
    def matmul(
        self,
        x: Rows,
        weight: PackedMatrix,
        out: Rows,
        epilogue: Epilogue = "store",
        limit: float = math.inf,
    ) -> None:
        require(x.count.capacity == out.count.capacity and x is not out, "matmul")
        for part, own, ending in products(weight, out, epilogue, limit):
            require(
                x.width == part.depth and panels_for(own.width, ending) == len(part.panels),
                "matmul",
            )
            self._product(x, part, own, ending)

    def matmul_by_group(self, x: Rows, weight: PackedMatrix, groups: int, out: Rows) -> None:
        require(x.width == groups * weight.depth and out.width % groups == 0, "matmul_by_group")
        require(
            groups * panels_for(out.width // groups, Ending()) == len(weight.panels),
            "matmul_by_group",
        )
        require(x.count.capacity == out.count.capacity, "matmul_by_group")
        self._product(x, weight, out, Ending(), groups)

    def route(
        self,
        logits: Rows,
        router: Router,
        bias: torch.Tensor | None = None,
        by_token: tuple[torch.Tensor, torch.Tensor] | None = None,
        gains: torch.Tensor | None = None,
    ) -> Routes:
        require(router.chosen <= logits.width == router.experts <= _native.MAX_EXPERTS, "route")
        require(gains is None or len(gains) == router.experts, "route")
        pairs = Count(logits.count.capacity * router.chosen)
        experts, places, rows = torch.empty(3, pairs.capacity, dtype=torch.int32)
        weights = torch.empty(pairs.capacity, dtype=torch.float32)
        starts = torch.zeros(router.experts + 1, dtype=torch.int32)
        routes = Routes(router.chosen, experts, weights, places, rows, starts, pairs)
        p, (table, tokens) = self._program, by_token or (None, None)
        p.native.route(
            p.rows(logits),
            _native.Scoring[router.scoring],
            p.address(bias),
            router.groups,
            router.kept_groups,
            p.address(table),
            0 if table is None else len(table),
            p.address(tokens),
            router.normalized,
            router.scale,
            self._routes(routes),
            p.address(gains),
        )
        return routes

    def expert_matmul(
        self,
        x: Rows,
        weight: PackedMatrix,
        routes: Routes,
        out: Rows,
        epilogue: Epilogue = "store",
        limit: float = math.inf,
    ) -> None:
        experts = len(routes.starts) - 1
        require(x.width == weight.depth and out.count is routes.pairs, "expert_matmul")
        picks = None if x.count is routes.pairs else routes.rows
        for part, own, ending in products(weight, out, epilogue, limit):
            require(experts * panels_for(own.width, ending) == len(part.panels), "expert_matmul")
            self._product(x, part, own, ending, experts, routes.starts, picks)

    def mix_experts(self, placed: Rows, routes: Routes, out: Rows, epilogue: Placement) -> None:
        require(placed.width == out.width and placed.count is routes.pairs, "mix_experts")
        p = self._program
        p.native.mix_experts(
            p.rows(placed), self._routes(routes), _native.Epilogue[epilogue], p.rows(out)
        )

    def _product(
        self,
        x: Rows,
        weight: PackedMatrix,
        out: Rows,
        ending: Ending,
        groups: int = 1,
        starts: torch.Tensor | None = None,
        picks: torch.Tensor | None = None,
    ) -> None:
        order = weight.input_order
        require(order is None or groups in (1, len(order)), "a grouped product")
        p = self._program
        copies = groups if starts is None else 1
        staging = self.scratch("staging", out.count, copies * weight.blocks * BLOCK_DEPTH)
        product = _native.Matmul(
            p.rows(x),
            self._packed(weight),
            p.address(weight.bias),
            _native.Epilogue[ending.kind],
            takes_bf16_inputs(weight, self.dtype, self.kernel_set),
            p.address(staging.tensor),
            p.rows(out),
            ending.limit,
            _native.Glu[ending.glu],
            groups,
            p.address(starts),
            p.address(picks),
        )
        in_integers = self.dtype in weight.format.int8_activations
        p.native.matmul(product, in_integers, weight.panels.nbytes)

    def _packed(self, weight: PackedMatrix) -> _native.Packed:
        data, grid, order = map(
            self._program.address, (weight.panels, weight.format.codec.grid, weight.input_order)
        )
        shape = len(weight.panels), weight.blocks
        return _native.Packed(data, weight.format.native, *shape, grid, order)

    def _routes(self, routes: Routes) -> _native.Routes:
        by_pair = routes.experts, routes.weights, routes.places
        tensors = *by_pair, routes.rows, routes.starts, routes.pairs.tensor
        return _native.Routes(routes.chosen, *map(self._program.address, tensors))


def takes_bf16_inputs(weight: PackedMatrix, dtype: Dtype, kernel_set: str) -> bool:
    """Whether a product rounds its activations to bf16, as AMX's tiles also need for FP8."""
    is_fp8 = weight.format.is_quantized and not weight.format.int8_activations
    is_bf16 = weight.panels.dtype == torch.bfloat16
    return dtype == "auto" and (is_bf16 or (is_fp8 and kernel_set == AMX))


def products(
    weight: _Matrix, out: Rows, epilogue: Epilogue, limit: float
) -> Iterator[tuple[_Matrix, Rows, Ending]]:
    """A product for each part of a matrix, with the columns that it fills."""
    if epilogue == "store" or epilogue == "add":
        ending = Ending(epilogue)
    else:
        ending = Ending("swiglu", epilogue, limit)
    if not weight.rest:
        yield weight, out, ending
    elif epilogue in GLUS:
        gate, up = weight.parts
        yield from ((gate, out, Ending()), (up, out, ending._replace(kind="up")))
    else:
        start = 0
        for part in weight.parts:
            stop = min(start + part.padded_outputs, out.width)
            yield part, out.columns(range(start, stop)), ending
            start = stop


def panels_for(outputs: int, ending: Ending) -> int:
    return -(-outputs // PANEL_COLUMNS) * (2 if ending.kind == "swiglu" else 1)
