"""Gives a model its vision tower. If that cannot be served, the model keeps the reason instead."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from truedraft_workers.config.checkpoint import (
    Checkpoint,
    Conversion,
    TensorInfo,
    Tensors,
    Vision,
)
from truedraft_workers.config.images import ImageProcessing
from truedraft_workers.config.vision import TowerConfig
from truedraft_workers.loader.hub import Source
from truedraft_workers.loader.image_processing import PROCESSOR_FILES, read_image_processing
from truedraft_workers.loader.quantized_tensors import join_scales, without_zero_biases
from truedraft_workers.loader.shapes import add_tensors, check_tensors, split_experts
from truedraft_workers.loader.weight_files import total_bytes
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.models.towers import TOWERS, Tower, mrope_axes
from truedraft_workers.quantization.formats import FLOAT_DTYPES
from truedraft_workers.utils.startup import SetupError

TEXT_ONLY = "none"
"""The `--mmproj` that leaves out any tower."""


def text_only(model: Checkpoint, why: str = f"--mmproj {TEXT_ONLY} was given") -> Checkpoint:
    return replace(model, vision=None, why_no_vision=why)


def fetch_processor_files(source: Source, config: Fields) -> None:
    for filename in PROCESSOR_FILES if "vision_config" in config else ():
        source.fetch(filename)


def with_tower(model: Checkpoint, config: Fields, stored: Tensors) -> Checkpoint:
    """`stored` has all the tensors of the model's files, under their published names."""

    def take(tower: Tower, vit: TowerConfig) -> Tensors:
        tensors: Tensors = {}
        for name, tensor in stored.items():
            if own := tower.own_name(name):
                add_tensors(tensors, split_experts(own, tensor))
        if not tensors:
            raise SetupError("the weights hold none of its tensors")
        tensors = without_zero_biases(join_scales(tensors, config), vit.shapes())
        return checked_tensors(tower, vit, tensors)

    return _with_vision(model, config, take)


def with_outlined_tower(model: Checkpoint, config: Fields, like: TensorInfo) -> Checkpoint:
    """Goes by the config alone. Quantized checkpoints mostly leave the tower in floats."""

    def guess(_: Tower, vit: TowerConfig) -> Tensors:
        return {name: replace(like, shape=shape) for name, shape in vit.shapes().items()}

    return _with_vision(model, config, guess)


def _with_vision(
    model: Checkpoint, config: Fields, find: Callable[[Tower, TowerConfig], Tensors]
) -> Checkpoint:
    if "vision_config" not in config:
        return model
    if (tower := TOWERS.get(model.config.model_type)) is None:
        return text_only(model, f"the vision tower of {model.config.model_type} is not supported")
    try:
        vit = tower.parse(config, model.config)
        tensors = find(tower, vit)
        processing = read_image_processing(
            model.folder, tower.style, vit.token_pixels, vit.image_size
        )
        token_id = config.integer("image_token_index", tower.token_id, minimum=0)
        token_id = config.integer("image_token_id", token_id, minimum=0)
        # As in transformers, padding stands in for a token that has no embedding.
        token_id = token_id if token_id < model.config.vocab_size else 0
        vision = vision_of(tower, vit, processing, token_id, tensors, config, model)
    except SetupError as error:
        return text_only(model, f"its vision tower cannot be used: {error}")
    return replace(model, vision=vision)


def vision_of(
    tower: Tower,
    vit: TowerConfig,
    processing: ImageProcessing,
    token_id: int,
    tensors: Tensors,
    config: Fields,
    model: Checkpoint,
) -> Vision:
    axes = mrope_axes(config, model.config) if tower.has_mrope else ()
    size = total_bytes(tensors)
    return Vision(vit, processing, token_id, tensors, size, tower.bidirectional, axes)


def checked_tensors(tower: Tower, vit: TowerConfig, tensors: Tensors) -> Tensors:
    tensors = with_transposed(tower, tensors)
    check_tensors(tensors, vit.shapes())
    return tensors


def with_transposed(tower: Tower, tensors: Tensors) -> Tensors:
    """Gives those that are stored as [inputs, outputs] the shape of a linear layer."""
    tensors = dict(tensors)
    for name in tensors.keys() & tower.transposed:
        if (each := tensors[name]).dtype not in FLOAT_DTYPES:
            raise SetupError(f"{each.stored_as} has dtype {each.dtype}, and must not be quantized")
        tensors[name] = replace(
            each, shape=each.shape[::-1], conversion=Conversion(transposed=True)
        )
    return tensors


def with_processor_in(vision: Vision, folder: Path) -> Vision:
    """Prefers the settings that the folder has, if any."""
    if not any((folder / name).is_file() for name in PROCESSOR_FILES):
        return vision
    style, vit = vision.processing.style, vision.tower
    processing = read_image_processing(folder, style, vit.token_pixels, vit.image_size)
    return replace(vision, processing=processing)
