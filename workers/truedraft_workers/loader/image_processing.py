"""Reads how a model processes pictures, from its processor's files or from an mmproj's metadata.

The tower gives `token_pixels` and any fixed `side`, and the processor must agree with them.
"""

import math
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from truedraft_workers.config.images import Channels, ImageProcessing, Style
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.utils.startup import SetupError

PREPROCESSOR_FILE = "preprocessor_config.json"
PROCESSOR_FILE = "processor_config.json"
PROCESSOR_FILES = (PREPROCESSOR_FILE, PROCESSOR_FILE)

_LANCZOS, _BILINEAR, _BICUBIC, _LAST_FILTER = 1, 2, 3, 5
_LONGEST_EDGE = 4096
_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_QWEN = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
    "resample": _BICUBIC,
    "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280},
}
_DEFAULTS: dict[Style, Mapping[str, Any]] = {
    "smolvlm": _HALVES
    | {
        "resample": _LANCZOS,
        "size": {"longest_edge": 4 * 364},
        "max_image_size": {"longest_edge": 364},
    },
    "gemma3": _HALVES | {"resample": _BILINEAR, "size": {"height": 224, "width": 224}},
    "qwen": _QWEN,
    "glimmer": _HALVES | {"resample": _LANCZOS, "max_image_tokens": 4096},
    "dots": _QWEN,
}
"""Those of the classes in transformers."""
_CLASSES: dict[Style, tuple[str, ...]] = {
    "smolvlm": ("Idefics3", "SmolVLM"),
    "gemma3": ("Gemma3",),
    "qwen": ("Qwen2VL", "Qwen2_5_VL", "Qwen3VL"),
    "glimmer": ("MuseGlimmer",),
    "dots": ("Qwen2VL", "Dots3Note"),
}
_REQUIRED = {
    "do_resize": True,
    "do_rescale": True,
    "do_center_crop": False,
    "do_pan_and_scan": False,
}


def read_image_processing(
    folder: Path, style: Style, token_pixels: int, side: int = 0
) -> ImageProcessing:
    """Raises `SetupError` if neither file has the settings, or for one that we do not follow."""
    older, newer = (folder / name for name in PROCESSOR_FILES)
    processor = Fields.read(newer) if newer.is_file() else Fields(PROCESSOR_FILE, {})
    if "image_processor" in processor:
        settings = processor.section("image_processor")
    elif older.is_file():
        settings = Fields.read(older)
    else:
        raise SetupError(f"it has no {PREPROCESSOR_FILE}, which says how to resize pictures")
    # dots3note publishes its settings one level down.
    values = {**settings.values, **settings.section("vision_config").values}
    processing = _parse(Fields(settings.filename, values), style, token_pixels, side)
    if side:
        key, default = ("image_seq_len", 169) if style == "smolvlm" else ("image_seq_length", 256)
        written = processor if key in processor or key not in settings else settings
        _agree(written, key, written.integer(key, default), processing.most_tokens)
    return processing


def mmproj_image_processing(
    filename: str, metadata: Mapping[str, Any], style: Style, token_pixels: int, side: int = 0
) -> ImageProcessing:
    """What the file leaves out is as the family's models are published."""
    prefix = "clip.vision."
    own = {key.removeprefix(prefix): value for key, value in metadata.items()}
    values = {
        "image_mean": _listed(own.get("image_mean")),
        "image_std": _listed(own.get("image_std")),
        "min_pixels": own.get("image_min_pixels"),
        "max_pixels": own.get("image_max_pixels"),
        "patch_size": token_pixels,
        "merge_size": 1,
        "max_image_size": {"longest_edge": side},
        "size": {
            "smolvlm": {"longest_edge": own.get("preproc_image_size", side)},
            "gemma3": {"height": side, "width": side},
            "qwen": {"shortest_edge": 256**2, "longest_edge": 4096**2},
        }.get(style),
    }
    return _parse(Fields(filename, values), style, token_pixels, side)


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _parse(written: Fields, style: Style, token_pixels: int, side: int) -> ImageProcessing:
    given = {key: value for key, value in written.values.items() if key in written}
    settings = Fields(written.filename, given).over(_DEFAULTS[style])
    _refuse_unfollowed(settings, style)
    normalizes = settings.flag("do_normalize", True)
    return ImageProcessing(
        style,
        token_pixels,
        mean=_channels(settings, "image_mean") if normalizes else (0.0, 0.0, 0.0),
        std=_channels(settings, "image_std", above=0) if normalizes else (1.0, 1.0, 1.0),
        resample=settings.integer("resample", minimum=0, maximum=_LAST_FILTER),
        side=side,
        **_sizes(settings, style, token_pixels, side),
    )


def _sizes(settings: Fields, style: Style, token_pixels: int, side: int) -> dict[str, Any]:
    size = _section(settings, "size")
    if style == "gemma3":
        for key in ("height", "width"):
            _agree(size, key, size.integer(key), side)
        return {}
    if style == "smolvlm":
        tile = _section(settings, "max_image_size")
        _agree(tile, "longest_edge", tile.integer("longest_edge"), side)
        return {
            "longest_edge": size.integer("longest_edge", maximum=_LONGEST_EDGE),
            "splits": settings.flag("do_image_splitting", True),
        }
    merged = settings.integer("patch_size", 14) * settings.integer("merge_size", 2)
    _agree(settings, "patch_size times merge_size", merged, token_pixels)
    if style == "glimmer":
        return {"max_pixels": settings.integer("max_image_tokens") * token_pixels**2}
    return {
        key: settings.integer(key) if key in settings else size.integer(edge)
        for key, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge"))
    }


def _section(settings: Fields, key: str) -> Fields:
    return Fields(settings.filename, settings.section(key).values, f"{key}.")


def _agree(settings: Fields, key: str, found: int, wanted: int) -> None:
    if found != wanted:
        raise SetupError(
            f"{settings.prefix}{key} in {settings.filename} is {found}, "
            f"but the vision tower needs {wanted}"
        )


def _refuse_unfollowed(settings: Fields, style: Style) -> None:
    unfollowed = [key for key, value in _REQUIRED.items() if settings.flag(key, value) != value]
    if not math.isclose(settings.number("rescale_factor", 1 / 255), 1 / 255, rel_tol=1e-7):
        unfollowed.append("rescale_factor")
    classes = tuple(f"{name}ImageProcessor" for name in _CLASSES[style])
    if not settings.text("image_processor_type", classes[0]).startswith(classes):
        unfollowed.append("image_processor_type")
    if unfollowed:
        named = ", ".join(f"{key}={reprlib.repr(settings.values[key])}" for key in unfollowed)
        raise SetupError(f"{named} in {settings.filename} is not supported")


def _channels(settings: Fields, key: str, above: float = -math.inf) -> Channels:
    value = settings.values[key]
    values = (value,) * 3 if type(value) in (int, float) else settings.numbers(key)
    if len(values) != 3 or not all(above < each < math.inf for each in values):
        raise SetupError(
            f"{key} in {settings.filename} must be a usable number for each of three channels, "
            f"not {reprlib.repr(value)}"
        )
    red, green, blue = map(float, values)
    return red, green, blue
