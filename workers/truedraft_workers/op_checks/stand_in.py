"""A few layers in the shapes of Llama-3.1-8B, with random weights that need no files."""

import math
import zlib
from pathlib import Path

import torch

from truedraft_workers.checkpoint.reader import ShardReader
from truedraft_workers.checkpoint.shapes import model_shapes
from truedraft_workers.checkpoint.tensors import total_bytes
from truedraft_workers.checkpoint.types import Checkpoint, DecoderConfig, TensorInfo

# A small vocabulary leaves nearly all the bytes to the layers.
_LLAMA = DecoderConfig("llama", 4096, 4096, 14336, 3, 32, 8, 128, 4096, 1e-5, 500000.0)
_TINY = DecoderConfig("llama", 64, 64, 64, 1, 2, 1, 32, 4096, 1e-5, 500000.0)

_NOISE_ELEMENTS = 1_000_003


def stand_in(tiny: bool) -> Checkpoint:
    config = _TINY if tiny else _LLAMA
    shapes = model_shapes(config)
    tensors = {name: TensorInfo(Path(), "BF16", shape) for name, shape in shapes.items()}
    return Checkpoint("a stand-in model", Path(), config, tensors, total_bytes(tensors))


class NoiseReader(ShardReader):
    """Every tensor goes round one run of noise, from a place of its own."""

    _noise = torch.randn(_NOISE_ELEMENTS, generator=torch.Generator().manual_seed(0))

    def _read(self, tensor: str, rows: range) -> torch.Tensor:
        _, *rest = self.checkpoint.tensors[tensor].shape
        depth, noise = math.prod(rest), self._noise
        start = (zlib.crc32(tensor.encode()) + rows.start * depth) % len(noise)
        values = (noise / math.sqrt(depth) if rest else 1 + noise / 10).bfloat16()
        stop = start + len(rows) * depth
        return values.repeat(-(-stop // len(noise)))[start:stop].clone().view(len(rows), *rest)
