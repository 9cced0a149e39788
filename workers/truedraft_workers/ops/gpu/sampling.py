"""The ops that turn logits into tokens, so that only a few ids and scores leave the GPU."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from truedraft_workers.ops.gpu.kernels import elementwise, sampling
from truedraft_workers.ops.gpu.kernels.common import COLUMNS, ROWS
from truedraft_workers.ops.gpu.program import GpuRecorder, ceil_div
from truedraft_workers.ops.operands import LogitsParams, LogitsTable, Rows
from truedraft_workers.protocol.sampling_params import SAMPLING_OPTIONS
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

    def top_logits(self, logits: Rows, out: Rows) -> None:
        self._rank(logits, 0, (None, None), out, logarithm=True)

    def process_logits(self, logits: Rows, params: LogitsTable, out: Rows) -> None:
        count, width = logits.count, logits.width
        # No token is listed twice, so each list of pairs has at most two words for each column.
        row_words = sampling.HEADER_WORDS.value + 4 * width + ceil_div(width, 32)
        words = self._program.input(
            params,
            lambda: _serialize(params.rows[: count.get()], width),
            (count.capacity * row_words,),
            torch.int32,
        )
        self._launch(sampling.process_logits, count, (1, 1, 1), logits, width, words, out)

    def _rank(
        self, logits: Rows, first_id: int, noise: tuple[object, object], out: Rows, logarithm: bool
    ) -> None:
        count, choices = logits.count, out.width // 2
        if first_id + logits.width > (most := sampling.MAX_CHUNKS.value * sampling.CHUNK.value):
            raise SetupError(f"--device cuda takes a vocabulary of at most {most} tokens")
        chunks = ceil_div(logits.width, sampling.CHUNK.value)
        rankings = self.scratch("rankings", count, chunks * out.width).tensor
        operands = logits, logits.width, first_id, *noise, choices, rankings
        self._launch(sampling.rank_chunks, count, (1, chunks, 1), *operands)
        merged = rankings, chunks, choices, out
        self._launch(sampling.merge_rankings, count, (1, 1, 1), *merged, LOGARITHM=logarithm)


def _serialize(rows: Sequence[LogitsParams], columns: int) -> NDArray[np.int32]:
    """Lays the rows' options out as `kernels/sampling.py` describes."""
    headers = np.empty((len(rows), sampling.HEADER_WORDS.value), np.int32)
    pieces, end = [headers.reshape(-1)], headers.size
    for header, params in zip(headers, rows, strict=True):
        pairs = np.frombuffer(params.biases, np.int32).reshape(-1, 2)
        biases = pairs[(pairs[:, 0] >= 0) & (pairs[:, 0] < columns)].reshape(-1)
        mask = np.frombuffer(params.allowed or b"", np.int32)[: ceil_div(columns, 32)]
        header[0] = end
        for index, words in enumerate((_token_counts(params, columns), biases, mask), 1):
            pieces.append(words)
            header[index] = end = end + len(words)
        for name, option in SAMPLING_OPTIONS.items():
            typed = header.view(np.int32 if option.kind is int else np.float32)
            typed[sampling.OPTION_WORDS[name].value] = getattr(params.sampling, name)
    return np.concatenate(pieces)


def _token_counts(params: LogitsParams, columns: int) -> NDArray[np.int32]:
    seen = np.frombuffer(params.seen, np.int32)
    known = (seen >= 0) & (seen < columns)
    ids, which = np.unique(seen[known], return_inverse=True)
    generated = np.flatnonzero(known) >= params.prompt_count
    counts = np.bincount(which[generated], minlength=len(ids))
    return np.column_stack([ids, counts]).astype(np.int32).reshape(-1)
