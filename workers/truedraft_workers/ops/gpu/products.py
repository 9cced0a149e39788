"""The ops that read weights, and the routing that divides rows among experts."""

import math

import torch

from truedraft_workers.ops.gpu.kernels import matmul, routing, weights
from truedraft_workers.ops.gpu.kernels.tiles import ROWS
from truedraft_workers.ops.gpu.matrices import DeviceMatrix, to_device
from truedraft_workers.ops.gpu.program import Multiple
from truedraft_workers.ops.gpu.recorder import GpuRecorder, ceil_div, lanes_for
from truedraft_workers.ops.operands import Routes, Rows
from truedraft_workers.ops.packed import PackedMatrix
from truedraft_workers.ops.products import Epilogue, in_integers, panels_for
from truedraft_workers.ops.quantizer import BLOCK_DEPTH
from truedraft_workers.ops.recorder import Placement, require
from truedraft_workers.parts.mlp import Router
from truedraft_workers.sharding import PANEL_COLUMNS


class ProductOps(GpuRecorder):
    def matmul(
        self,
        x: Rows,
        weight: PackedMatrix,
        out: Rows,
        epilogue: Epilogue = "store",
        limit: float = math.inf,
    ) -> None:
        self._multiply(x, weight, out, epilogue, limit)

    def matmul_by_group(self, x: Rows, weight: PackedMatrix, groups: int, out: Rows) -> None:
        self._multiply(x, weight, out, "store", math.inf, shares=groups)

    def expert_matmul(
        self,
        x: Rows,
        weight: PackedMatrix,
        routes: Routes,
        out: Rows,
        epilogue: Epilogue = "store",
        limit: float = math.inf,
    ) -> None:
        self._multiply(x, weight, out, epilogue, limit, routes=routes)

    def route(
        self,
        logits: Rows,
        router: Router,
        bias: torch.Tensor | None = None,
        by_token: tuple[torch.Tensor, torch.Tensor] | None = None,
    ) -> Routes:
        require(router.chosen <= logits.width == router.experts, "route")
        gpu, chosen, (table, tokens) = self.memory, router.chosen, by_token or (None, None)
        # The mixtures of a pass share one count, which is then sent once.
        key = (logits.count, chosen)
        pairs = self._multiples.setdefault(key, Multiple(*key))
        experts, places, rows = gpu.empty((3, pairs.capacity), torch.int32)
        gains = gpu.empty((pairs.capacity,), torch.float32)
        starts = gpu.zeros((router.experts + 1,), torch.int32)
        groups = router.groups if router.groups > 1 else None
        by_score = self._constant(bias), groups, router.kept_groups
        listed = self._constant(table), 0 if table is None else len(table), self._mirror(tokens)
        self._launch(
            routing.route,
            logits.count,
            (1, 1, 1),
            *(logits, logits.width, *by_score, *listed),
            *(float(router.scale), chosen, experts, gains),
            SCORING=router.scoring,
            NORMALIZED=router.normalized,
            LANES=lanes_for(router.experts),
        )
        grid = pairs.capacity, router.experts, 1
        self._launch(routing.sort_by_expert, pairs, grid, chosen, experts, places, rows, starts)
        return Routes(chosen, experts, gains, places, rows, starts, pairs)

    def mix_experts(self, placed: Rows, routes: Routes, out: Rows, epilogue: Placement) -> None:
        operands = placed, routes.chosen, routes.places, routes.weights
        self._over_tiles(routing.mix_experts, out, *operands, ADD=epilogue == "add")

    def embed(
        self, tokens: torch.Tensor, table: PackedMatrix, ids: range, scale: float, out: Rows
    ) -> None:
        self._launch(
            weights.embed,
            out.count,
            (ROWS.value, ceil_div(table.blocks, weights.BLOCKS_AT_ONCE.value), 1),
            *(self._mirror(tokens), *_operands(to_device(self.memory, table))),
            *(ids.start, len(ids), float(scale), out, out.width),
            CODING=table.quantization or "float",
        )

    def rescore(self, kept: Rows, a: Rows, b: Rows, table: PackedMatrix, logits: Rows) -> None:
        self._launch(
            weights.rescore,
            logits.count,
            (1, ceil_div(logits.width, PANEL_COLUMNS), 1),
            *(kept, a, b, table.depth, *_operands(to_device(self.memory, table))),
            *(logits, logits.width),
            CODING=table.quantization or "float",
        )

    def _multiply(
        self,
        x: Rows,
        weight: PackedMatrix,
        out: Rows,
        epilogue: Epilogue,
        limit: float,
        shares: int = 1,
        routes: Routes | None = None,
    ) -> None:
        matrix, width = to_device(self.memory, weight), out.width // shares
        groups = len(routes.starts) - 1 if routes else shares
        require(x.width == shares * matrix.depth, "a product")
        require(groups * panels_for(width, epilogue) == len(matrix.panels), "a product")
        if not width:
            return
        picks = routes.rows if routes and x.count is not routes.pairs else None
        staged, staged_scales = self._stage(x, picks, matrix, shares, out)
        self._launch(
            matmul.matmul,
            out.count,
            (matmul.TILE_ROWS.value, ceil_div(width, PANEL_COLUMNS), groups),
            *(staged, staged_scales, *_operands(matrix), matrix.bias),
            *(routes and routes.starts, float(limit), out, width),
            most=1 if routes else None,
            CODING=matrix.quantization or "float",
            # Wider elements need more shared memory for each block.
            SPLITS=4 if staged.dtype == torch.float32 else 8,
            EPILOGUE=epilogue,
        )

    def _stage(
        self, x: Rows, picks: torch.Tensor | None, matrix: DeviceMatrix, shares: int, out: Rows
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Rounds the activations as the CPU does for this matrix."""
        shape, scales = (out.count.capacity, shares * matrix.blocks), None
        if in_integers(matrix, self.dtype):
            dtype, scales = torch.int8, self._shared("staged scales", shape, torch.float32)
        elif self.dtype == "auto" and matrix.panels.dtype == torch.bfloat16:
            dtype = torch.bfloat16
        else:
            dtype = torch.float32
        staged = self._shared("staged", (*shape, BLOCK_DEPTH), dtype)
        grid = ROWS.value, ceil_div(matrix.blocks, weights.BLOCKS_AT_ONCE.value), shares
        operands = x, picks, matrix.depth, matrix.blocks, staged, scales
        self._launch(matmul.stage, out.count, grid, *operands)
        return staged, scales


def _operands(matrix: DeviceMatrix) -> tuple[object, ...]:
    return matrix.panels, matrix.scales, matrix.blocks
