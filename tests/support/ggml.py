"""Random matrices in GGML's block types, with the `gguf` package as the oracle of their values."""

import gguf
import numpy as np
import torch

from truedraft_workers.quantization.codecs import QuantizedRows
from truedraft_workers.quantization.formats import FORMATS
from truedraft_workers.quantization.packed import MatrixShard

GGML_FORMATS = [name for name, each in FORMATS.items() if each.codec_path == "ggml:Ggml"]


def ggml_type(name):
    return gguf.GGMLQuantizationType[name.upper().removeprefix("GGML_")]


def random_blocks(name, outputs, depth, seed=0, peak=None):
    """Returns bytes [outputs, bytes of a row] and their weights.

    Every bit is random, but a block is drawn again until its weights are finite and of a size that
    matters in a sum: at most `peak`, and not far below it.
    """
    kind, random = ggml_type(name), np.random.default_rng(seed)
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    peak = peak or (6000.0 if name == "ggml_nvfp4" else 4.0)
    blocks = np.empty((0, block_bytes), np.uint8)
    while len(blocks) < (wanted := outputs * depth // size):
        drawn = random.integers(0, 256, (4 * wanted, block_bytes), np.uint8)
        with np.errstate(all="ignore"):
            largest = np.abs(gguf.dequantize(drawn, kind)).max(axis=1)
        blocks = np.concatenate([blocks, drawn[(largest <= peak) & (largest > peak / 300)]])
    rows = blocks[:wanted].reshape(outputs, -1)
    return torch.from_numpy(rows), torch.from_numpy(gguf.dequantize(rows, kind))


def ggml_shard(name, rows, depth, bias=None, input_order=None):
    def read_codes(span):
        return QuantizedRows(rows[span.start : span.stop])

    def read(span):
        return FORMATS[name].codec.dequantize(read_codes(span))

    quantized = FORMATS[name], read_codes
    return MatrixShard(range(len(rows)), depth, torch.float32, read, bias, quantized, input_order)
