"""Tiny random models that take images, with their processors' settings and their image tokens."""

import functools
import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from tests.support import tiny_families
from tests.support.ranks import some_cores
from tests.support.tiny import EOS_ID, save_byte_tokenizer
from truedraft_workers.config.vision import CHUNK_PATCHES
from truedraft_workers.executor.backend import open_backend
from truedraft_workers.executor.vision_runner import VisionRunner
from truedraft_workers.layers.vision import VisionTower
from truedraft_workers.loader.reader import ShardReader
from truedraft_workers.protocol.image import Image
from truedraft_workers.protocol.rank_config import Group, Limits, RankSpec

VOCAB_SIZE = 320
IMAGE_ID = EOS_ID + 1
MEAN, STD = [0.48, 0.45, 0.41], [0.27, 0.26, 0.28]
PATCH = 4

_ROWS_AND_COLUMNS = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
# The image token, what else the prompt has around it, and what the template writes.
_TOKENS = {
    "smolvlm": (
        ["<image>", "<fake_token_around_image>", "<global-img>", *_ROWS_AND_COLUMNS],
        "<image>",
    ),
    "gemma3": (["<image_soft_token>", "<start_of_image>", "<end_of_image>"], "<start_of_image>"),
    "qwen": (
        ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
        "<|vision_start|><|image_pad|><|vision_end|>",
    ),
    "glimmer": (["<|patch|>", "<|image_start|>", "<|image_end|>", "<|video|>"], "<|patch|>"),
    "dots": (["<|imgpad|>", "<|img|>", "<|endofimg|>"], "<|img|><|imgpad|><|endofimg|>"),
}
STYLES = {
    "idefics3": "smolvlm",
    "smolvlm": "smolvlm",
    "gemma3": "gemma3",
    "qwen3_5": "qwen",
    "qwen3_5_moe": "qwen",
    "muse_glimmer": "glimmer",
    "dots3_note": "dots",
}
VISION_FAMILIES = tuple(STYLES)

# Three heads in three panels of columns, so that two ranks get uneven shards and four an empty one.
_VIT = {"hidden_size": 72, "intermediate_size": 100, "patch_size": PATCH}
_SIGLIP = _VIT | {"num_hidden_layers": 2, "num_attention_heads": 3}
_DYNAMIC = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "patch_size": PATCH,
    "merge_size": 2,
    "size": {"shortest_edge": 16 * 16, "longest_edge": 64 * 64},
}
_PROCESSORS = {
    "smolvlm": {
        "image_processor_type": "Idefics3ImageProcessor",
        "size": {"longest_edge": 64},
        "max_image_size": {"longest_edge": 32},
        "image_seq_len": 16,
    },
    "gemma3": {
        "image_processor_type": "Gemma3ImageProcessor",
        "size": {"height": 48, "width": 48},
        "image_seq_length": 16,
    },
    "qwen": _DYNAMIC | {"temporal_patch_size": 2},
    "glimmer": {
        "image_processor_type": "MuseGlimmerImageProcessor",
        "patch_size": PATCH,
        "merge_size": 2,
        "max_image_tokens": 64,
    },
    "dots": _DYNAMIC | {"temporal_patch_size": 1},
}
_AUDIO = {
    "whisper_config": {
        "d_model": 32,
        "encoder_attention_heads": 2,
        "encoder_ffn_dim": 32,
        "encoder_layers": 1,
        "num_mel_bins": 8,
    },
    "downsample_hidden_size": 4,
    "whisper_adapter_in_dim": 32,
    "whisper_adapter_out_dim": 96,
}


def vision_model(family, *, seed=0, vision=None, **text_overrides):
    """In fp32, with weights that bf16 holds exactly. `vision` overrides keys of its config."""
    style, text_overrides = STYLES[family], {"vocab_size": VOCAB_SIZE} | text_overrides
    if style == "smolvlm":
        text = tiny_families.BASE | {"model_type": "llama"} | text_overrides
    else:
        text = tiny_families.settings_of(family, **text_overrides)
    hidden, outer = text["hidden_size"], {"image_token_id": IMAGE_ID}
    if style == "smolvlm":
        tower, outer = _SIGLIP | {"image_size": 32}, outer | {"scale_factor": 2}
    elif style == "gemma3":
        tower = _SIGLIP | {"image_size": 48, "vision_use_head": False}
        outer = {"image_token_index": IMAGE_ID, "mm_tokens_per_image": 16}
        outer |= {"boi_token_index": IMAGE_ID + 1, "eoi_token_index": IMAGE_ID + 2}
    elif style == "qwen":
        tower = _VIT | {"depth": 2, "num_heads": 3, "num_position_embeddings": 25}
        tower["out_hidden_size"] = hidden
        keys = "vision_start_token_id", "vision_end_token_id", "video_token_id"
        outer |= {key: id_ for id_, key in enumerate(keys, IMAGE_ID + 1)}
    elif style == "glimmer":
        tower = _SIGLIP | {"num_hidden_layers": 3, "pos_emb_height": 4, "pos_emb_width": 4}
        outer |= {"out_hidden_size": 288, "projector_hidden_size": 40}
        outer["video_token_id"] = IMAGE_ID + 3
    else:
        tower = _SIGLIP | {"num_hidden_layers": 3, "pyramid_num_routed": [-1, 3, 5]}
        tower |= {"moe_intermediate_size": 40, "adapter_in_dim": 72, "adapter_out_dim": hidden}
        outer["audio_config"] = _AUDIO | {"adapter_out_dim": hidden}
    tower = tower | (vision or {})
    config = AutoConfig.for_model(family, text_config=text, vision_config=tower, **outer)
    if style == "dots":
        model = transformers.Dots3NoteForConditionalGeneration(config)
    else:
        model = AutoModelForImageTextToText.from_config(config)
    return _with_gains(tiny_families.randomised(model.float(), seed), seed)


shared_vision_model = functools.cache(vision_model)


@torch.no_grad()
def _with_gains(model, seed):
    """`randomised` knows neither the names of the towers' norms nor their convolutions."""
    generator = torch.Generator().manual_seed(seed)
    for module in model.modules():
        if isinstance(module, torch.nn.LayerNorm) or "NoteRMSNorm" in type(module).__name__:
            values = 1 + 0.25 * torch.randn(module.weight.shape, generator=generator)
        elif isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d):
            noise = torch.randn(module.weight.shape, generator=generator)
            values = noise / noise[0].numel() ** 0.5
        else:
            continue
        module.weight.copy_(values.bfloat16())
    return model


def save_tiny_vision(folder, family, *, dtype="bfloat16", model=None, **saving) -> Path:
    """Saves `model`, by default `shared_vision_model(family)`, with all that serving it needs."""
    model, style = model or shared_vision_model(family), STYLES[family]
    rounded = {name: each.to(getattr(torch, dtype)) for name, each in model.state_dict().items()}
    model.save_pretrained(folder, state_dict=rounded, **saving)
    tokens, placeholder = _TOKENS[style]
    tokenizer = PreTrainedTokenizerFast.from_pretrained(save_byte_tokenizer(folder))
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.chat_template = (
        "{% for message in messages %}[{{ message.role }}] "
        "{% if message.content is string %}{{ message.content }}{% else %}"
        "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}"
        "{% else %}" + placeholder + "{% endif %}{% endfor %}{% endif %}{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}[assistant] {% endif %}"
    )
    tokenizer.save_pretrained(folder)
    settings = _PROCESSORS[style] | {"image_mean": MEAN, "image_std": STD}
    (Path(folder) / "preprocessor_config.json").write_text(json.dumps(settings))
    return Path(folder)


def random_image(family, rows=3, columns=5, *, start=0, seed=0) -> Image:
    """Of so many tokens, unless the tower takes one size, which has 4 by 4."""
    unit = 3 * PATCH if family == "gemma3" else 2 * PATCH
    if STYLES[family] in ("smolvlm", "gemma3"):
        rows = columns = 4
    pixels = np.random.default_rng(seed).bytes(rows * columns * unit**2 * 3)
    return Image(start, rows, columns, rows * unit, columns * unit, pixels)


def drawn_tile() -> Image:
    """For the real SmolVLM: two gradients and a chequer."""
    y, x = np.mgrid[:512, :512]
    pixels = np.stack([x // 2, y // 2, (x // 40 + y // 64) % 2 * 255], -1).astype(np.uint8)
    return Image(0, 8, 8, 512, 512, pixels.tobytes())


def oracle_inputs(family, images, mean=MEAN, std=STD):
    """The keywords that give these images to the transformers model."""
    style = STYLES[family]
    pictures = [np.frombuffer(i.pixels, np.uint8).reshape(i.height, i.width, 3) for i in images]
    if style in ("qwen", "dots"):
        keys = "patch_size", "merge_size", "temporal_patch_size"
        processor = transformers.Qwen2VLImageProcessorPil(
            image_mean=mean, image_std=std, **{key: _PROCESSORS[style][key] for key in keys}
        )
        return dict(processor(pictures, do_resize=False, return_tensors="pt"))
    planes = [torch.tensor((each / 255 - mean) / std).float().permute(2, 0, 1) for each in pictures]
    if style != "glimmer":
        return {
            "pixel_values": torch.stack(planes)[None] if style == "smolvlm" else torch.stack(planes)
        }
    # Its processor needs torchvision.
    patches = [torch.nn.functional.unfold(each, PATCH, stride=PATCH).T for each in planes]
    grids = [[1, each.height // PATCH, each.width // PATCH] for each in images]
    return {"pixel_values": torch.cat(patches).repeat(1, 2), "image_grid_thw": torch.tensor(grids)}


@torch.no_grad()
def oracle_embeddings(model, image, **normalization):
    inputs = oracle_inputs(model.config.model_type, [image], **normalization)
    return model.model.get_image_features(**inputs, return_dict=True).pooler_output[0]


@torch.no_grad()
def oracle_image_logits(model, tokens, images):
    """`tokens` has `IMAGE_ID` at every position of the images."""
    family, ids = model.config.model_type, torch.tensor([tokens])
    inputs = oracle_inputs(family, images)
    if key := {"qwen": "mm_token_type_ids", "gemma3": "token_type_ids"}.get(STYLES[family]):
        inputs[key] = (ids == IMAGE_ID).long()
    return model(input_ids=ids, use_cache=False, **inputs).logits[0]


def encode(checkpoint, images, tp=1, *, threads=1, chunk=CHUNK_PATCHES, **spec):
    """Each image's embeddings, from the tower alone. Further keywords are fields of `RankSpec`."""
    group = Group(tp, "shm", f"/dev/shm/truedraft-test-{uuid.uuid4().hex}")

    def on_rank(index):
        cores, limits = some_cores(threads, index * threads), Limits(16, 1, 0, 1, 1)
        backend = open_backend(RankSpec(checkpoint, None, limits, cores, index, group, **spec))
        try:
            _, ops = next(backend.candidates())
            reader = ShardReader(checkpoint.tower, index, tp, move=backend.move)
            runner = VisionRunner(ops, VisionTower(reader), chunk)
            return [
                ops.memory.fetch(each) for each in [_result(runner.encoding(i)) for i in images]
            ]
        finally:
            backend.comm.close()

    with ThreadPoolExecutor(tp) as pool:
        first, *others = pool.map(on_rank, range(tp))
    assert all(as_bytes(each) == as_bytes(first) for each in others), "the ranks disagree"
    return first


def _result(steps):
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


def as_bytes(arrays):
    return [each.tobytes() for each in arrays]
