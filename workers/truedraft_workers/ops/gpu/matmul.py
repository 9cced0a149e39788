"""Records the GPU ops that read weights, and moves packed weights into the layout they need."""

import math
from dataclasses import dataclass, replace

import torch

from truedraft_workers.config.model import Router
from truedraft_workers.config.sharding import BLOCK_DEPTH, PANEL_COLUMNS
from truedraft_workers.ops.cpu.matmul import panels_for
from truedraft_workers.ops.gpu.device import Gpu
from truedraft_workers.ops.gpu.kernels import matmul, moe
from truedraft_workers.ops.gpu.kernels.common import ROWS
from truedraft_workers.ops.gpu.program import GpuRecorder, Multiple, ceil_div, lanes_for
from truedraft_workers.ops.operands import Epilogue, Placement, Routes, Rows, require
from truedraft_workers.quantization.packed import PackedMatrix

_BYTES_AT_ONCE = 16 << 20


@dataclass(frozen=True, kw_only=True)
class DeviceMatrix(PackedMatrix):
    """`panels` is [panels, blocks, 32 outputs, 32 inputs]. Two 4-bit codes share a byte."""

    scales: torch.Tensor | None
    """[panels, blocks, the scales with which a block starts on the CPU]."""
    sample: PackedMatrix
    """The first panel as the CPU reads it, for the start-up check."""

    def outputs(self, span: range) -> "DeviceMatrix":
        panels = slice(span.start // PANEL_COLUMNS, -(-span.stop // PANEL_COLUMNS))
        bias, scales = (None if x is None else x[panels] for x in (self.bias, self.scales))
        return replace(self, panels=self.panels[panels], bias=bias, scales=scales)

    def unpack(self) -> torch.Tensor:
        raise ValueError("a matrix on a GPU cannot be unpacked")


def to_device(gpu: Gpu, matrix: PackedMatrix) -> DeviceMatrix:
    if isinstance(matrix, DeviceMatrix):
        return matrix
    source, format, codec = matrix.panels, matrix.format, matrix.format.codec
    dtype, scale_bytes = codec.gpu_code_dtype, format.scale_bytes
    elements = BLOCK_DEPTH * format.code_bits // (8 * dtype.itemsize)
    panels = gpu.empty((len(source), matrix.blocks, PANEL_COLUMNS, elements), dtype)
    scales = gpu.empty((len(source), matrix.blocks, scale_bytes), torch.uint8)
    at_once = max(1, _BYTES_AT_ONCE // max(1, source[:1].nbytes))
    for first in range(0, len(source), at_once):
        some = slice(first, first + at_once)
        blocks = gpu.place(source[some])
        blocks = blocks.view(len(blocks), matrix.blocks, -1)
        if format.is_quantized:
            scales[some] = blocks[..., :scale_bytes]
        panels[some] = codec.for_gpu(blocks[..., scale_bytes:]).view(dtype)
    sample = matrix.outputs(range(PANEL_COLUMNS))
    return DeviceMatrix(
        panels,
        None if matrix.bias is None else gpu.place(matrix.bias),
        matrix.depth,
        format,
        scales=scales.view(codec.gpu_scale_dtype) if format.is_quantized else None,
        sample=replace(sample, panels=sample.panels.clone()),
    )


class MatmulOps(GpuRecorder):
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
            *(float(router.scale), chosen, experts, weights),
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
        self._launch(
            matmul.embed,
            out.count,
            (ROWS.value, ceil_div(table.blocks, matmul.BLOCKS_AT_ONCE.value), 1),
            *(self._mirror(tokens), *_operands(to_device(self.memory, table))),
            *(ids.start, len(ids), float(scale), out, out.width),
            FORMAT=table.format.gpu_kernel,
        )

    def rescore(self, kept: Rows, a: Rows, b: Rows, table: PackedMatrix, logits: Rows) -> None:
        self._launch(
            matmul.rescore,
            logits.count,
            (1, ceil_div(logits.width, PANEL_COLUMNS), 1),
            *(kept, a, b, table.depth, *_operands(to_device(self.memory, table))),
            *(logits, logits.width),
            FORMAT=table.format.gpu_kernel,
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
            FORMAT=matrix.format.gpu_kernel,
            # Wider elements need more shared memory for each block.
            SPLITS=4 if staged.dtype == torch.float32 else 8,
            EPILOGUE=epilogue,
        )

    def _stage(
        self, x: Rows, picks: torch.Tensor | None, matrix: DeviceMatrix, shares: int, out: Rows
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Rounds the activations as the CPU does for this matrix."""
        shape, scales = (out.count.capacity, shares * matrix.blocks), None
        if self.dtype in matrix.format.int8_activations:
            dtype, scales = torch.int8, self._shared("staged scales", shape, torch.float32)
        elif self.dtype == "auto" and matrix.panels.dtype == torch.bfloat16:
            dtype = torch.bfloat16
        else:
            dtype = torch.float32
        staged = self._shared("staged", (*shape, BLOCK_DEPTH), dtype)
        grid = ROWS.value, ceil_div(matrix.blocks, matmul.BLOCKS_AT_ONCE.value), shares
        operands = x, picks, matrix.depth, matrix.blocks, staged, scales
        self._launch(matmul.stage, out.count, grid, *operands)
        return staged, scales


def _operands(matrix: DeviceMatrix) -> tuple[object, ...]:
    return matrix.panels, matrix.scales, matrix.blocks
