"""Pictures for tests, and a processor of transformers for each family that takes them."""

import ast
import base64
import io
import itertools
import json
import math
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import PIL.Image
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.image_processing_backends import PilBackend
from transformers.image_utils import SizeDict

from truedraft_workers.config.images import MARKUP
from truedraft_workers.loader.image_processing import read_image_processing

TOKEN_PIXELS, SIDE = 8, 16
_MOST_TOKENS = 400
_TILE_TOKENS = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
_OTHER_TOKENS = {
    "smolvlm": ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_TILE_TOKENS],
    "gemma3": ["<end_of_image>"],
    "glimmer": ["<|image_start|>", "<|image_end|>"],
}
# As SmolVLM's first template does, it reads only lists of parts. It trims each, as Gemma's does.
TEMPLATE = (
    "{% for message in messages %}[{{ message.role }}]\n\n{% for part in message.content %}"
    "{% if part.type == 'image' %}PLACEHOLDER{% elif part.type == 'text' %}{{ part.text | trim }}"
    "{% endif %}{% endfor %}{{ '\\n' }}{% endfor %}[assistant]"
)


def noise(width, height, mode="RGB", seed=0):
    levels = np.random.default_rng(seed).integers(0, 256, (height, width, 4), np.uint8)
    return PIL.Image.fromarray(levels).convert(mode)


def file_of(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def image_part(url, **fields):
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def _tokenizer(style):
    """Bytes, with tokens for runs of line breaks, which join a picture's to its neighbours'."""
    vocabulary = {character: byte for byte, character in bytes_to_unicode().items()}
    line = bytes_to_unicode()[10]
    vocabulary |= {"<eos>": 256, line * 2: 257, line * 3: 258}
    backend = Tokenizer(models.BPE(vocabulary, merges=[(line, line), (line * 2, line)]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    placeholder, token, *_ = MARKUP[style]
    backend.add_special_tokens([placeholder, token, *_OTHER_TOKENS.get(style, ())])
    names = {"boi_token": placeholder, "image_token": token, "eoi_token": "<end_of_image>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<eos>",
        chat_template=TEMPLATE.replace("PLACEHOLDER", placeholder),
        **({"extra_special_tokens": names} if style == "gemma3" else {}),
    )


def glimmer_resize():
    """Glimmer's processor needs torchvision, so the function that picks a size is run alone."""
    folder = Path(transformers.__file__).parent / "models" / "muse_glimmer"
    module = ast.parse((folder / "image_processing_muse_glimmer.py").read_text())
    module.body = [node for node in module.body if getattr(node, "name", "") == "smart_resize"]
    names = {"math": math, "itertools": itertools}
    exec(compile(module, "transformers", "exec"), names)
    return names["smart_resize"]


def _glimmer_images():
    """Qwen's processor, with Glimmer's sizes and filter."""
    pick_size = glimmer_resize()

    class Images(transformers.Qwen2VLImageProcessorPil):
        def resize(self, image, size, resample, factor):
            height, width = pick_size(*image.shape[-2:], factor, _MOST_TOKENS)
            return PilBackend.resize(self, image, SizeDict(height=height, width=width), resample)

    return Images(patch_size=4, resample=1, image_mean=[0.5] * 3, image_std=[0.5] * 3)


# The video processors, which some classes insist on, need torchvision too.
@mock.patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class", mock.Mock())
def save_processor(folder, style):
    """Returns attributes for a scripted target, and transformers' processor."""
    tokenizer, side = _tokenizer(style), SIDE
    if style == "smolvlm":
        sizes = {"size": {"longest_edge": 3 * SIDE}, "max_image_size": {"longest_edge": SIDE}}
        images = transformers.Idefics3ImageProcessorPil(**sizes)
        processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4)
        processor.save_pretrained(folder)
    elif style == "gemma3":
        images = transformers.Gemma3ImageProcessorPil(size={"height": SIDE, "width": SIDE})
        processor = transformers.Gemma3Processor(images, tokenizer, image_seq_length=4)
        processor.save_pretrained(folder)
    elif style == "glimmer":
        processor, side = transformers.MuseGlimmerProcessor(_glimmer_images(), None, tokenizer), 0
        settings = {"image_processor": {"patch_size": 4, "max_image_tokens": _MOST_TOKENS}}
        (folder / "processor_config.json").write_text(json.dumps(settings))
    else:
        pixels = {"min_pixels": 4 * TOKEN_PIXELS**2, "max_pixels": _MOST_TOKENS * TOKEN_PIXELS**2}
        images = transformers.Qwen2VLImageProcessorPil(**pixels, patch_size=4)
        kind = transformers.Qwen3VLProcessor if style == "qwen" else transformers.Dots3NoteProcessor
        processor, side = kind(images, tokenizer), 0
        images.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    vision = SimpleNamespace(
        processing=read_image_processing(folder, style, TOKEN_PIXELS, side),
        token_id=tokenizer.convert_tokens_to_ids(MARKUP[style].token),
    )
    config = SimpleNamespace(vocab_size=len(tokenizer), model_type="llama")
    return {"folder": folder, "config": config, "vision": vision}, processor
