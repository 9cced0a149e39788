"""The ops that turn logits into tokens, so that only a few ids and scores leave the GPU."""

import ctypes

import torch

from truedraft_workers.ops.gpu import logits_params as wire
from truedraft_workers.ops.gpu.kernels import elementwise, sampling
from truedraft_workers.ops.gpu.kernels.common import COLUMNS, ROWS
from truedraft_workers.ops.gpu.program import GpuRecorder, ceil_div
from truedraft_workers.ops.operands import LogitsParams, Rows
from truedraft_workers.utils.startup import SetupError


class SamplingOps(GpuRecorder):
    def soft_cap(self, x: Rows, multiplier: float, cap: float | None) -> None:
        grid = ROWS.value, ceil_div(x.width, COLUMNS.value), 1
        operands = x, x.width, float(multiplier), float(cap) if cap else None
        self._launch(elementwise.soft_cap, x.count, grid, *operands)

    def pick(
        self,
        logits: Rows,
        first_id: int,
        temperature: torch.Tensor,
        noise_key: torch.Tensor,
        out: Rows,
    ) -> None:
        noise = self._mirror(temperature), self._mirror(noise_key.view(torch.int32))
        self._rank(logits, first_id, noise, out, logarithm=False)

    def likeliest(self, logits: Rows, out: Rows) -> None:
        self._rank(logits, 0, (None, None), out, logarithm=True)

    def shape(self, logits: Rows, shapings: ctypes.Array[LogitsParams], out: Rows) -> None:
        count, width = logits.count, logits.width
        words = self._program.input(
            ctypes.addressof(shapings),
            lambda: wire.as_words(shapings[: count.get()], width),
            (wire.most_words(count.capacity, width),),
            torch.int32,
        )
        self._launch(sampling.shape, count, (1, 1, 1), logits, width, words, out)

    def _rank(
        self, logits: Rows, first_id: int, noise: tuple[object, object], out: Rows, logarithm: bool
    ) -> None:
        count, choices = logits.count, out.width // 2
        if first_id + logits.width > (most := sampling.MOST_CHUNKS.value * sampling.CHUNK.value):
            raise SetupError(f"--device cuda takes a vocabulary of at most {most} tokens")
        chunks = ceil_div(logits.width, sampling.CHUNK.value)
        rankings = self.scratch("rankings", count, chunks * out.width).tensor
        operands = logits, logits.width, first_id, *noise, choices, rankings
        self._launch(sampling.rank_chunks, count, (1, chunks, 1), *operands)
        merged = rankings, chunks, choices, out
        self._launch(sampling.merge_rankings, count, (1, 1, 1), *merged, LOGARITHM=logarithm)
