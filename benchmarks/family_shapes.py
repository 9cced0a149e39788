"""A few layers of each family at its real width, with weights that come from one random file."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

import torch
from safetensors.torch import save_file

from benchmarks.random_weights import Config
from truedraft_workers.config.checkpoint import Checkpoint, Scales, TensorInfo
from truedraft_workers.loader.checkpoint import parse_config
from truedraft_workers.loader.shapes import model_shapes
from truedraft_workers.loader.weight_files import total_bytes
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.quantization.formats import blocks_in

FP8, MXFP4 = "F8_E4M3", "MXFP4"
_VOCABULARY = 2048
"""With a few layers, the real LM head would be most of what is measured."""
_ELEMENTS = 160 << 20
_SCALES = 1 << 20
_UNCODED = ("embed_tokens", "lm_head", ".gate.", "_hc.", "hc_head", "weights_proj", "g_proj")


@dataclass(frozen=True)
class Shape:
    config: Config
    """Keys that it leaves out have the published model's values."""
    matrices: str = "BF16"
    experts: str = "BF16"


SHAPES = {
    "Qwen3-30B-A3B": Shape(
        {"model_type": "qwen3_moe", "head_dim": 128, "norm_topk_prob": True, "num_hidden_layers": 4}
    ),
    "Qwen3.5-9B": Shape({"model_type": "qwen3_5", "num_hidden_layers": 4}),
    "Qwen3.5-9B-FP8": Shape({"model_type": "qwen3_5", "num_hidden_layers": 4}, FP8),
    "Qwen3.5-35B-A3B": Shape({"model_type": "qwen3_5_moe", "num_hidden_layers": 4}),
    "Glimmer-30B": Shape({"model_type": "muse_glimmer", "num_hidden_layers": 4}),
    "dots3note-FP8": Shape(
        {
            "model_type": "dots3_note",
            "num_hidden_layers": 2,
            "first_k_dense_replace": 0,
            "layer_types": ["full_attention", "sliding_attention"],
            "sliding_window_size": 513,
        },
        FP8,
        FP8,
    ),
    "DeepSeek-V4-Flash": Shape(
        {
            "model_type": "deepseek_v4",
            "num_hidden_layers": 2,
            "compress_ratios": [4, 128],
            "num_hash_layers": 0,
        },
        FP8,
        MXFP4,
    ),
}


def save_source(file: Path) -> Path:
    """Enough values of each format for the largest matrix."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(_ELEMENTS // 64 + 1, generator=generator)
    pairs = torch.randint(256, noise.shape, generator=generator, dtype=torch.uint8)
    values = {"BF16": (noise / 64).bfloat16(), FP8: noise.to(torch.float8_e4m3fn), MXFP4: pairs}
    tensors = {name: each.repeat(64)[:_ELEMENTS] for name, each in values.items()}
    tensors["F32"] = torch.full((_SCALES,), 1 / 64)
    tensors["U8"] = torch.full((_SCALES,), 119, dtype=torch.uint8)
    # Large, so that rows stay different from each other, and choose their experts apart.
    tensors["embedding"] = (noise * 8).bfloat16().repeat(8)
    tensors["ones"] = torch.ones(_SCALES)
    save_file(tensors, file)
    return file


def random_checkpoint(name: str, shape: Shape, source: Path) -> Checkpoint:
    """Its tensors overlap in the file, and each has memory of its own once it is loaded."""
    config, _ = parse_config(Fields("config.json", {"vocab_size": _VOCABULARY, **shape.config}))
    generator, tensors = Random(0), {}
    for key, size in model_shapes(config).items():
        dtype = shape.experts if ".experts." in key else shape.matrices
        if len(size) != 2 or not key.endswith(".weight") or any(mark in key for mark in _UNCODED):
            dtype = "BF16"
        offset = 64 * generator.randrange((_ELEMENTS - math.prod(size)) // 64)
        tensor = TensorInfo(source, dtype, size, dtype, offset)
        if key.endswith("norm.weight") and not config.stack.norm_offset:
            tensor = TensorInfo(source, "F32", size, "ones")
        elif "embed_tokens" in key:
            tensor = TensorInfo(source, "BF16", size, "embedding")
        elif dtype != "BF16":
            tensor = _with_scales(tensor)
        tensors[key] = tensor
    return Checkpoint(name, source.parent, config, tensors, total_bytes(tensors))


def _with_scales(codes: TensorInfo) -> TensorInfo:
    dtype, block = ("F32", (128, 128)) if codes.dtype == FP8 else ("U8", (1, 32))
    shape = blocks_in(codes.shape, block)
    return replace(codes, scales=Scales(TensorInfo(codes.file, dtype, shape, dtype), block))
