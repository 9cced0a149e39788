"""Processors' settings as they are published, and the sizes that follow from them."""

import json
import math
import random

import pytest
from transformers.models.idefics3 import image_processing_pil_idefics3 as idefics3
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from tests.support.pictures import glimmer_resize
from truedraft_workers.loader.image_processing import (
    mmproj_image_processing,
    read_image_processing,
)
from truedraft_workers.utils.startup import SetupError

HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
PUBLISHED = {
    "smolvlm": (
        {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}, "resample": 1},
        (64, 512),
    ),
    "gemma3": (
        {"size": {"height": 896, "width": 896}, "do_convert_rgb": None, "do_pan_and_scan": None},
        (56, 896),
    ),
    "qwen": ({"size": {"longest_edge": 2**24, "shortest_edge": 2**16}, "patch_size": 16}, (32, 0)),
    "glimmer": ({"max_image_tokens": 4096, "image_processor_type": None}, (28, 0)),
}


def read(folder, style, **changes):
    settings, tower = PUBLISHED[style]
    (folder / "preprocessor_config.json").write_text(json.dumps(HALVES | settings | changes))
    (folder / "processor_config.json").write_text('{"image_seq_len": 64}')
    return read_image_processing(folder, style, *tower)


def sizes():
    draw = random.Random(0)
    for _ in range(3000):
        height, width = (int(2 ** draw.uniform(0, 13)) for _ in range(2))
        if max(height, width) <= 200 * min(height, width):
            yield from [(height, width), (height, height)]


def test_sizes_are_those_of_transformers(tmp_path):
    qwen, glimmer, smol = (read(tmp_path, style) for style in ("qwen", "glimmer", "smolvlm"))
    pick_size, tiler = glimmer_resize(), idefics3.Idefics3ImageProcessorPil()
    tiler.resize = lambda image, size, resample: (size.height, size.width)
    for size in sizes():
        assert qwen.limited(2**14).layout(*size).size == smart_resize(*size, 32, 2**16, 2**24)
        assert qwen.layout(*size).size == smart_resize(*size, 32, 2**16, 2048 * 32**2)
        assert glimmer.limited(4096).layout(*size).size == pick_size(*size, 28, 4096)
        scaled = idefics3.get_resize_output_image_size(Shaped(size), 2048)
        whole = tiler.resize_for_vision_encoder(Shaped(scaled), 512)
        assert smol.layout(*size).resizes == (scaled, whole)


class Shaped:
    def __init__(self, shape):
        self.shape = shape


@pytest.mark.parametrize("style", ["smolvlm", "qwen", "glimmer"])
@pytest.mark.parametrize("limit", [64, 65, 300])
def test_no_picture_is_over_the_limit(tmp_path, style, limit):
    processing = read(tmp_path, style).limited(limit)
    for size in sizes():
        layout = processing.layout(*size)
        assert 0 < layout.tokens <= limit and math.prod(layout.grid) <= processing.most_tokens


def test_a_limit_below_a_fixed_size_is_refused(tmp_path):
    with pytest.raises(SetupError, match=r"--max-image-tokens 255 .* needs 256"):
        read(tmp_path, "gemma3").limited(255)


@pytest.mark.parametrize(
    ("style", "changes", "named"),
    [
        ("gemma3", {"do_pan_and_scan": True}, "do_pan_and_scan=True"),
        ("gemma3", {"size": {"height": 896, "width": 448}}, "size.width"),
        ("gemma3", {"image_seq_length": 64}, "image_seq_length"),
        ("qwen", {"do_resize": False}, "do_resize=False"),
        ("qwen", {"rescale_factor": 1.0}, "rescale_factor=1.0"),
        ("qwen", {"merge_size": 1}, "merge_size"),
        ("qwen", {"image_std": [0.5, 0, 0.5]}, "image_std"),
        ("glimmer", {"image_processor_type": "CLIPImageProcessor"}, "CLIPImageProcessor"),
        ("smolvlm", {"max_image_size": {"longest_edge": 384}}, "max_image_size.longest_edge"),
    ],
)
def test_a_setting_that_is_not_followed_is_refused_by_name(tmp_path, style, changes, named):
    with pytest.raises(SetupError, match=named):
        read(tmp_path, style, **changes)


def test_other_ways_to_write_the_settings(tmp_path):
    with pytest.raises(SetupError, match=r"no preprocessor_config\.json"):
        read_image_processing(tmp_path, "qwen", 32)
    older = read(tmp_path, "qwen", min_pixels=1024, max_pixels=4096, do_normalize=False)
    assert (older.min_pixels, older.max_pixels, older.std) == (1024, 4096, (1, 1, 1))
    nested = read(tmp_path, "qwen", vision_config={"max_pixels": 2**20, "image_mean": 0.25})
    assert (nested.max_pixels, nested.mean) == (2**20, (0.25,) * 3)
    assert read(tmp_path, "smolvlm", do_image_splitting=False).layout(900, 900).tokens == 64


@pytest.mark.parametrize("style", PUBLISHED)
def test_an_mmproj_gets_the_published_settings(tmp_path, style):
    written = HALVES | ({"preproc_image_size": 2048} if style == "smolvlm" else {})
    metadata = {f"clip.vision.{key}": value for key, value in written.items()}
    converted = mmproj_image_processing("a.gguf", metadata, style, *PUBLISHED[style][1])
    assert converted == read(tmp_path, style)
