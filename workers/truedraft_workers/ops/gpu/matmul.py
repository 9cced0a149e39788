"""Records the GPU ops that read weights, and the routing of tokens to experts."""

import math
from typing import Any

import torch

from truedraft_workers.config.model import Router
from truedraft_workers.config.sharding import BLOCK_DEPTH, PANEL_COLUMNS
from truedraft_workers.ops.cpu.matmul import Ending, panels_for, products
from truedraft_workers.ops.gpu.device import Grid
from truedraft_workers.ops.gpu.kernels import dense, matmul, moe
from truedraft_workers.ops.gpu.kernels.common import ROWS
from truedraft_workers.ops.gpu.program import GpuRecorder, Multiple, ceil_div, lanes_for
from truedraft_workers.ops.gpu.tiles import tile_for
from truedraft_workers.ops.gpu.weights import DeviceMatrix, coding_of, to_device
from truedraft_workers.ops.operands import Epilogue, Placement, Routes, Rows, require
from truedraft_workers.quantization.packed import PackedMatrix


class MatmulOps(GpuRecorder):
    def matmul(
        self,
        x: Rows,
        weight: PackedMatrix,
        out: Rows,
        epilogue: Epilogue = "store",
        limit: float = math.inf,
    ) -> None:
        for part, own, ending in products(to_device(self.memory, weight), out, epilogue, limit):
            self._multiply(x, part, own, ending)

    def matmul_by_group(self, x: Rows, weight: PackedMatrix, groups: int, out: Rows) -> None:
        self._multiply(x, to_device(self.memory, weight), out, Ending(), shares=groups)

    def expert_matmul(
        self,
        x: Rows,
        weight: PackedMatrix,
        routes: Routes,
        out: Rows,
        epilogue: Epilogue = "store",
        limit: float = math.inf,
    ) -> None:
        for part, own, ending in products(to_device(self.memory, weight), out, epilogue, limit):
            self._multiply(x, part, own, ending, routes=routes)

    def route(
        self,
        logits: Rows,
        router: Router,
        bias: torch.Tensor | None = None,
        by_token: tuple[torch.Tensor, torch.Tensor] | None = None,
        gains: torch.Tensor | None = None,
    ) -> Routes:
        require(router.chosen <= logits.width == router.experts, "route")
        gpu, chosen, (table, tokens) = self.memory, router.chosen, by_token or (None, None)
        # All MoE layers of a pass share one count of pairs, so that it is sent only once.
        key = (logits.count, chosen)
        pairs = self._multiples.setdefault(key, Multiple(*key))
        experts, places, rows = gpu.empty((3, pairs.capacity), torch.int32)
        weights = gpu.empty((pairs.capacity,), torch.float32)
        starts = gpu.zeros((router.experts + 1,), torch.int32)
        groups = router.groups if router.groups > 1 else None
        by_score = self._constant(bias), groups, router.kept_groups
        listed = self._constant(table), 0 if table is None else len(table), self._mirror(tokens)
        self._launch(
            moe.route,
            logits.count,
            (1, 1, 1),
            *(logits, logits.width, *by_score, *listed),
            *(float(router.scale), self._constant(gains), chosen, experts, weights),
            SCORING=router.scoring,
            NORMALIZED=router.normalized,
            LANES=lanes_for(router.experts),
        )
        grid = pairs.capacity, router.experts, 1
        self._launch(moe.sort_by_expert, pairs, grid, chosen, experts, places, rows, starts)
        return Routes(chosen, experts, weights, places, rows, starts, pairs)

    def mix_experts(self, placed: Rows, routes: Routes, out: Rows, epilogue: Placement) -> None:
        operands = placed, routes.chosen, routes.places, routes.weights
        self._over_tiles(moe.mix_experts, out, *operands, ADD=epilogue == "add")

    def embed(
        self, tokens: torch.Tensor, table: PackedMatrix, ids: range, scale: float, out: Rows
    ) -> None:
        ids_on_gpu = tokens if self.memory.holds(tokens) else self._mirror(tokens)
        self._launch(
            matmul.embed,
            out.count,
            (ROWS.value, ceil_div(table.blocks, matmul.BLOCKS_AT_ONCE.value), 1),
            *(ids_on_gpu, *_operands(to_device(self.memory, table))),
            *(ids.start, len(ids), float(scale), out, out.width),
            C=coding_of(table.format),
        )

    def rescore(self, kept: Rows, a: Rows, b: Rows, table: PackedMatrix, logits: Rows) -> None:
        self._launch(
            matmul.rescore,
            logits.count,
            (1, ceil_div(logits.width, PANEL_COLUMNS), 1),
            *(kept, a, b, table.depth, *_operands(to_device(self.memory, table))),
            *(logits, logits.width),
            C=coding_of(table.format),
        )

    def _multiply(
        self,
        x: Rows,
        matrix: DeviceMatrix,
        out: Rows,
        ending: Ending,
        shares: int = 1,
        routes: Routes | None = None,
    ) -> None:
        width, orders = out.width // shares, matrix.input_order
        groups = len(routes.starts) - 1 if routes else shares
        require(x.width == shares * matrix.depth, "a product")
        require(groups * panels_for(width, ending) == len(matrix.panels), "a product")
        require(orders is None or groups in (1, len(orders)), "a product")
        if not width:
            return
        staged, staged_scales, staged_totals = self._stage(x, routes, matrix, shares, out)
        if staged.dtype == torch.bfloat16:
            self._multiply_dense(staged, matrix, out, ending, groups, routes)
            return
        self._launch(
            matmul.matmul,
            out.count,
            (matmul.TILE_ROWS.value, ceil_div(width, PANEL_COLUMNS), groups),
            *(staged, staged_scales, staged_totals, *_operands(matrix), matrix.bias),
            *(routes and routes.starts, float(ending.limit), out, width),
            most=1 if routes else None,
            C=coding_of(matrix.format),
            # Wider elements need more shared memory for each block.
            SPLITS=4 if staged.dtype == torch.float32 else 8,
            EPILOGUE=ending.kind,
            GLU=ending.glu,
        )

    def _multiply_dense(
        self,
        staged: torch.Tensor,
        matrix: DeviceMatrix,
        out: Rows,
        ending: Ending,
        groups: int,
        routes: Routes | None,
    ) -> None:
        outputs, gated = matrix.padded_outputs // groups, ending.kind == "swiglu"

        def sizing(rows: int) -> tuple[Grid, dict[str, Any]]:
            tile = tile_for(self.memory.capability, rows // groups if routes else rows, gated)
            first = min(rows, 1) if routes else ceil_div(rows, tile.rows)
            return (first, ceil_div(outputs, tile.outputs), groups), {
                "HEIGHT": tile.rows,
                "WIDTH": tile.outputs,
                "STEP": tile.inputs,
                "EPILOGUE": ending.kind,
                "GLU": ending.glu,
                "num_stages": tile.stages,
                "num_warps": tile.warps,
            }

        self._launch_sized(
            dense.dense_matmul,
            out.count,
            sizing,
            *(staged, matrix.panels, matrix.blocks, matrix.bias, routes and routes.starts),
            *(float(ending.limit), out, out.width // (1 if routes else groups)),
            result=out if gated else None,
        )

    def _stage(
        self, x: Rows, routes: Routes | None, matrix: DeviceMatrix, shares: int, out: Rows
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        """Orders and rounds the activations as the CPU does for this matrix."""
        shape, scales = (out.count.capacity, shares * matrix.blocks), None
        if self.dtype in matrix.format.int8_activations:
            dtype, scales = torch.int8, self._shared("staged scales", shape, torch.float32)
        elif self.dtype == "auto" and matrix.panels.dtype == torch.bfloat16:
            dtype = torch.bfloat16
        else:
            dtype = torch.float32
        picks = routes.rows if routes and x.count is not routes.pairs else None
        in_order = picks is None and matrix.input_order is None and not matrix.depth % BLOCK_DEPTH
        if dtype == torch.bfloat16 and in_order and (rounded := self._rounded(x)) is not None:
            return rounded, None, None
        staged = self._shared("staged", (*shape, BLOCK_DEPTH), dtype)
        coding, parts, totals = matrix.format.coding, 1, None
        if coding and coding.offset != "symmetric":
            parts = coding.parts
            totals = self._shared("staged totals", (*shape, parts), torch.float32)
        starts = routes.starts if routes and matrix.input_order is not None else None
        self._launch(
            matmul.stage,
            out.count,
            (ROWS.value, ceil_div(matrix.blocks, matmul.BLOCKS_AT_ONCE.value), shares),
            *(x, picks, matrix.input_order, starts, 0 if starts is None else len(starts) - 1),
            *(matrix.depth, matrix.blocks, staged, scales, totals),
            PARTS=parts,
            BY_GROUP=bool(coding and coding.sums_by_group),
        )
        return staged, scales, totals


def _operands(matrix: DeviceMatrix) -> tuple[object, ...]:
    return matrix.panels, matrix.scales, matrix.grid, matrix.blocks
