"""Times a pass of each family against the memory bandwidth, on a few random layers at real width.

All weights come from one file of random values. The largest model needs 14 GB of memory.
"""

import argparse
import math
import statistics
import tempfile
import timeit
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from random import Random

import torch
from safetensors.torch import save_file

from benchmarks.local import run_pass
from benchmarks.random_weights import Config
from truedraft_cluster.placement.machine import inspect_machine
from truedraft_workers.config.checkpoint import Checkpoint, Scales, TensorInfo
from truedraft_workers.config.kv_cache import PAGE_TOKENS
from truedraft_workers.config.model import MoeConfig
from truedraft_workers.loader.checkpoint import parse_config
from truedraft_workers.loader.shapes import EMBEDDING, model_shapes
from truedraft_workers.loader.weight_files import total_bytes
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.ops.cpu.probes import bandwidth_meter
from truedraft_workers.protocol.plan import CacheState, Recurrence, pages_for
from truedraft_workers.protocol.rank_config import Cores, Limits, RankSpec
from truedraft_workers.quantization.formats import blocks_in
from truedraft_workers.worker.rank import Rank

FP8, MXFP4 = "F8_E4M3", "MXFP4"
_CHUNK = 128
_VOCABULARY = 2048
"""With a few layers, the real LM head would be most of what is measured."""
_ELEMENTS = 160 << 20
_SCALES = 1 << 20
_KEPT_BF16 = ("embed_tokens", "lm_head", ".gate.", "_hc.", "hc_head", "weights_proj", "g_proj")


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
    "SmolLM3-3B": Shape({"model_type": "smollm3", "num_hidden_layers": 4}),
    "Granite-1B-A400M": Shape(
        {
            "model_type": "granitemoe",
            "hidden_size": 1024,
            "intermediate_size": 512,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
            "num_local_experts": 32,
            "num_experts_per_tok": 8,
            "residual_multiplier": 0.22,
        }
    ),
    "Mistral-7B": Shape({"model_type": "mistral", "num_hidden_layers": 4}),
    "Phi-3-mini": Shape({"model_type": "phi3", "num_hidden_layers": 4}),
    "GLM-4-9B": Shape({"model_type": "glm4", "num_hidden_layers": 4}),
    "GLM-4.5-Air": Shape(
        {
            "model_type": "glm4_moe",
            "head_dim": 128,
            "num_hidden_layers": 2,
            "first_k_dense_replace": 0,
        }
    ),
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
        if len(size) != 2 or not key.endswith(".weight") or any(mark in key for mark in _KEPT_BF16):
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


def bytes_to_read(model: Checkpoint, context: int) -> float:
    """A decode step reads its state, and all weights but the embedding and the idle experts."""
    mixtures = [each.mlp for each in model.stack.layers if isinstance(each.mlp, MoeConfig)]
    share = mixtures[0].router.chosen / mixtures[0].router.experts if mixtures else 0
    weights = sum(
        total_bytes({name: tensor}) * (share if ".experts." in name else 1)
        for name, tensor in model.tensors.items()
        if name != EMBEDDING
    )
    footprint = model.stack.footprint("bf16")
    return weights + footprint.state + footprint.page * context / PAGE_TOKENS


def measure(model: Checkpoint, cores: Cores, rows: list[int], context: int, repeats: int) -> str:
    pages = pages_for(context + max(rows))
    limits = Limits(pages * PAGE_TOKENS, 1, 0, max(_CHUNK, *rows), pages)
    rank = Rank(RankSpec(model, None, limits, cores))
    state, generator = CacheState(tuple(range(pages)), 0, recurrence=Recurrence(0, 0)), Random(0)

    def run(start: int, count: int) -> None:
        run_pass(rank, state, start, generator.choices(range(model.config.vocab_size), k=count))

    for start in range(0, context, _CHUNK):
        run(start, min(_CHUNK, context - start))
    seconds: dict[int, list[float]] = {count: [] for count in rows}
    active: dict[int, list[int]] = {count: [] for count in rows}
    probe, bandwidths = bandwidth_meter(cores.ids), []
    for _ in range(repeats):
        bandwidths.append(probe())
        for count in rows:
            seconds[count].append(timeit.timeit(partial(run, context, count), number=1))
            active[count] += rank.target.model.count_active_experts()
    size, step = bytes_to_read(model, context), statistics.median(seconds[rows[0]])
    shares = [size / each / limit for each, limit in zip(seconds[rows[0]], bandwidths, strict=True)]
    low, share, high = statistics.quantiles(shares)
    cells = [
        f"{size / 1e9:.2f} GB",
        f"{step * 1e3:.1f} ms",
        f"{share:.0%} ({low:.0%} to {high:.0%}) of {statistics.median(bandwidths) / 1e9:.1f} GB/s",
        f"{size / step / max(bandwidths):.0%} of the best probe",
    ]
    for count in rows[1:]:
        experts = f" ({statistics.fmean(active[count]):.0f} experts)" if active[count] else ""
        cells.append(f"{count} rows {statistics.median(seconds[count]) / step:.2f}x{experts}")
    return ", ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    parser.add_argument("--rows", type=int, nargs="+", default=[4, 9], help="beside one row")
    parser.add_argument("--context", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    machine = inspect_machine()
    cores = Cores(machine.physical_cores)
    with tempfile.TemporaryDirectory() as folder:
        source = save_source(Path(folder) / "source.safetensors")
        for name in options.shapes:
            model = random_checkpoint(name, SHAPES[name], source)
            result = measure(model, cores, [1, *options.rows], options.context, options.repeats)
            print(f"{name}: {result}", flush=True)


if __name__ == "__main__":
    main()
