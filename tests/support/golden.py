"""Models and prompts made from a hash, so that every machine builds the same bytes.

`python -m tests.support.golden` records the digests of new cases, or of all of them after
NUMERICS_VERSION has been raised.
"""

import hashlib
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support.decoding import LIMITS, Job, decode
from tests.support.ranks import LocalRanks
from tests.support.tiny import save_byte_tokenizer
from tests.support.tiny_families import STACKED_FAMILIES, settings_of
from tests.support.tiny_vision import encode, random_image, save_tiny_vision, vision_model
from truedraft_workers.config.ngrams import HASH_CONSTANTS
from truedraft_workers.loader.checkpoint import open_checkpoint, parse_config
from truedraft_workers.loader.shapes import model_shapes
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.ops.kernel_sets import NUMERICS_VERSION, PORTABLE
from truedraft_workers.protocol.sampling_params import SamplingParams

GOLDEN_FILE = Path(__file__).parents[1] / "workers" / "golden.json"

# No size is a multiple of a panel or of a vector, so the kernels' tails count too.
_GEOMETRY = {
    "vocab_size": 257,
    "hidden_size": 108,
    "intermediate_size": 170,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
}
_LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "mlp_bias": True,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 128,
    },
}
_QWEN2 = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
_QWEN3 = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "tie_word_embeddings": True}

_CODED = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}}


def _stacked(family):
    return {"model_type": family, **settings_of(family)}


# Each case is a config, the format of its weights, and fields of `RankSpec`.
CASES = {
    "llama-bf16": (_LLAMA, torch.bfloat16, {}),
    "llama-bf16-float32": (_LLAMA, torch.bfloat16, {"dtype": "float32"}),
    "qwen2-fp16": (_QWEN2, torch.float16, {}),
    "qwen3-bf16": (_QWEN3, torch.bfloat16, {}),
    "qwen3-fp32": (_QWEN3, torch.float32, {}),
    "llama-bf16-int8": (_LLAMA, torch.bfloat16, {"quantize": "int8"}),
    "llama-bf16-int4": (_LLAMA, torch.bfloat16, {"quantize": "int4"}),
    "qwen2-fp16-int8-float32": (_QWEN2, torch.float16, {"quantize": "int8", "dtype": "float32"}),
    "qwen3-fp32-int4": (_QWEN3, torch.float32, {"quantize": "int4"}),
    "llama-bf16-kv-int8": (_LLAMA, torch.bfloat16, {"kv_dtype": "int8"}),
    **{f"{family}-bf16": (_stacked(family), torch.bfloat16, {}) for family in STACKED_FAMILIES},
    "qwen3_moe-fp8": (_stacked("qwen3_moe") | _CODED, "fp8", {}),
    "deepseek_v4-mxfp4-kv-int8": (_stacked("deepseek_v4") | _CODED, "mxfp4", {"kv_dtype": "int8"}),
}
TOWERS = ("smolvlm", "gemma3", "qwen3_5", "muse_glimmer", "dots3_note")


def _hashed_bytes(name, count):
    return hashlib.shake_256(name.encode()).digest(count)


# The outputs run across the end of the first attention segment, and of the second.
JOBS = {
    "greedy": Job(tuple(_hashed_bytes("greedy", 244)), 24),
    "sampled": Job(
        tuple(_hashed_bytes("sampled", 500)), 24, SamplingParams(1.25, 2**63 + 12345, 1)
    ),
}


def save_golden(folder, case):
    settings, dtype, _ = CASES[case]
    config_file = save_byte_tokenizer(folder) / "config.json"
    config_file.write_text(
        json.dumps(settings if "vocab_size" in settings else _GEOMETRY | settings)
    )
    shapes = model_shapes(parse_config(Fields.read(config_file))[0])
    tensors = {}
    for name, shape in shapes.items():
        if name.endswith("tid2eid"):
            tensors[name] = _numbers(name, shape) % 8
        elif name.endswith(HASH_CONSTANTS):
            tensors[name] = _numbers(name, shape) % 16 + 1
        elif isinstance(dtype, str):
            coded = _coded(name, shape, dtype) if ".experts." in name else None
            tensors |= coded or {name: _weights(name, shape).bfloat16()}
        else:
            tensors[name] = _weights(name, shape).to(dtype)
    if settings["model_type"] == "glm4":
        tensors = {_glm4_name(name): each for name, each in tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return open_checkpoint(str(folder))


def _glm4_name(name):
    name = name.replace("post_attention", "post_self_attn").replace("post_feedforward", "post_mlp")
    return name.replace("pre_feedforward", "post_attention")


def _numbers(name, shape):
    return torch.tensor(list(_hashed_bytes(name, torch.Size(shape).numel()))).view(shape)


def _coded(name, shape, form):
    (outputs, inputs), scale_name = shape, name.replace(".weight", ".scale")
    if form == "fp8":
        codes = (_numbers(name, shape) & 0xFE).to(torch.uint8).view(torch.float8_e4m3fn)
        return {
            name: codes,
            scale_name: (_numbers(scale_name, (outputs // 32, inputs // 32)) + 1) / 2**17,
        }
    powers = _numbers(scale_name, (outputs, inputs // 32)) % 4 + 120
    return {
        name: _numbers(name, (outputs, inputs // 2)).to(torch.uint8),
        scale_name: powers.to(torch.uint8),
    }


def _weights(name, shape):
    """Whole numbers over powers of two, which every weight format holds exactly."""
    numbers = _numbers(name, shape)
    if name.endswith("norm.weight") and name != "model.norm.weight":
        return (numbers // 2 + 64) / 128
    return (numbers - 128) / (256 if name == "model.norm.weight" or "embed" in name else 512)


def digests(checkpoint, case, kernel_set):
    with LocalRanks(checkpoint, None, LIMITS, isa=kernel_set, **CASES[case][2]) as ranks:
        assert ranks.info.kernel_set == kernel_set
        outputs = decode(ranks, list(JOBS.values()))
    return {
        name: {
            "tokens": " ".join(map(str, output.tokens)),
            "logits": hashlib.sha256(b"".join(row.digest for row in output.trace)).hexdigest(),
        }
        for name, output in zip(JOBS, outputs, strict=True)
    }


def tower_digest(folder, family, kernel_set):
    model = vision_model(family)
    for name, tensor in model.state_dict().items():
        tensor.copy_(_weights(name, tensor.shape))
    checkpoint = open_checkpoint(str(save_tiny_vision(folder, family, model=model)))
    image = random_image(family)
    image = replace(image, pixels=_hashed_bytes("pixels", len(image.pixels)))
    (embeddings,) = encode(checkpoint, [image], isa=kernel_set)
    assert embeddings.std(0).min() > 0
    return hashlib.sha256(embeddings.tobytes()).hexdigest()


def _record():
    old = json.loads(GOLDEN_FILE.read_text())
    is_current = old["numerics_version"] >= NUMERICS_VERSION
    kept, towers = (old["cases"], old["towers"]) if is_current else ({}, {})
    for family in (family for family in TOWERS if family not in towers):
        with tempfile.TemporaryDirectory() as folder:
            towers[family] = tower_digest(Path(folder), family, PORTABLE)
    cases = {case: kept.get(case) for case in CASES}
    for case in (case for case in CASES if case not in kept):
        print(f"recording {case}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder:
            cases[case] = digests(save_golden(Path(folder), case), case, PORTABLE)
    golden = {"numerics_version": NUMERICS_VERSION, "cases": cases, "towers": towers}
    GOLDEN_FILE.write_text(json.dumps(golden, indent=2) + "\n")


if __name__ == "__main__":
    _record()
