"""Finds the mmproj file that holds a GGUF model's vision tower."""

import json
import logging
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from truedraft_workers.config.checkpoint import Checkpoint, Vision
from truedraft_workers.loader.gguf.names import is_gguf, parts_of
from truedraft_workers.loader.gguf_parts import GgufFiles
from truedraft_workers.loader.mmproj import read_mmproj, tower_for
from truedraft_workers.loader.outline import NO_FILE
from truedraft_workers.loader.vision import TEXT_ONLY, text_only
from truedraft_workers.utils.startup import Progress, SetupError, no_progress

logger = logging.getLogger(__name__)

_TAG = re.compile(
    r"(?<![a-z\d])(?:ud-)?(?:[it]?q|b?fp?|mxfp|nvfp)(\d+)(?:_[a-z\d]{1,3})*(?![a-z\d])"
)
_FILLER = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$|mmproj|model|[^a-z\d]")
_OLLAMA_TOWER = "application/vnd.ollama.image.projector"


def with_mmproj(
    model: Checkpoint,
    files: GgufFiles,
    metadata: Mapping[str, Any],
    selector: str | None,
    progress: Progress | None,
) -> Checkpoint:
    """Takes the first file that fits. Without `progress`, one on the hub stays there."""
    if selector == TEXT_ONLY:
        return text_only(model)
    if selector is None and not tower_for(model):
        return text_only(model, f"no vision tower is supported for {model.config.model_type}")

    def read(tower: GgufFiles) -> Vision:
        header = tower.preview() if tower.needs_download else tower.open(no_progress)
        vision = read_mmproj(tower.filename, header, model, metadata)
        if selector is None and _is_stray(tower, header.metadata, files, metadata):
            raise SetupError("it may be another model's; if it is not, give it as --mmproj")
        if not tower.needs_download:
            return vision
        if progress:
            return read_mmproj(tower.filename, tower.open(progress), model, metadata)
        unread = {k: replace(t, file=NO_FILE, stored_as="") for k, t in vision.tensors.items()}
        return replace(vision, tensors=unread)

    reasons = []
    for tower in _candidates(files, selector):
        try:
            return replace(model, vision=read(tower))
        except (SetupError, OSError) as error:
            reasons.append(f"{tower.filename} cannot be its vision tower: {error}")
    if not reasons:
        why = "it has no mmproj file beside it"
        if f"{metadata['general.architecture']}.vision.block_count" in metadata:
            why = "Ollama's way of storing a vision tower in the model's file is not supported"
        return text_only(model, f"{why}; give an mmproj file as --mmproj")
    if selector:
        raise SetupError(reasons[0])
    if files.hub and progress:
        logger.warning("%s will take no images, since %s", model.name, reasons[0])
    return text_only(model, reasons[0])


def is_mmproj_on_hub(files: GgufFiles, selector: str | None) -> bool:
    """Whether the likeliest file has yet to be downloaded."""
    if not files.hub or selector == TEXT_ONLY:
        return False
    return any(each.needs_download for each in _candidates(files, selector)[:1])


def _candidates(files: GgufFiles, selector: str | None) -> list[GgufFiles]:
    """The likeliest first. As in llama.cpp, that is the nearest in folder and then in bits."""
    if selector is not None and not selector.strip():
        raise SetupError(f"--mmproj is empty; give a GGUF file, or {TEXT_ONLY}")
    if selector and (path := Path(os.path.expanduser(selector))).is_file():
        return [GgufFiles(path.parent.resolve(), path.name, is_tower=True)]
    listed = _ggufs_near(files)
    names = [name for name in listed if "mmproj" in name.lower()]
    if selector:
        names = _selected(files, listed if is_gguf(selector) else names, selector)

    def distance(name: str) -> tuple[int, bool, int, str]:
        return (
            -len(PurePath(name).parents),
            _stem(name) != _stem(files.filename),
            abs(_bits(name) - _bits(files.filename)),
            name,
        )

    ordered = sorted(names, key=distance) or _in_ollama_manifest(files)
    return [replace(files, filename=name, is_tower=True) for name in ordered]


def _selected(files: GgufFiles, names: list[str], selector: str) -> list[str]:
    words = re.compile(rf"(?<![^-./]){re.escape(selector)}(?![^-./])", re.IGNORECASE)
    if found := [name for name in names if name == selector] or list(filter(words.search, names)):
        return found
    # A mirror may be unable to list its files.
    is_inside = not PurePath(selector).is_absolute() and ".." not in PurePath(selector).parts
    if files.hub and is_gguf(selector) and is_inside and files.hub.has(selector):
        return [selector]
    towers = ", ".join(name for name in names if "mmproj" in name.lower()) or "none"
    raise SetupError(f"--mmproj {selector} names no file; the model has beside it: {towers}")


def _ggufs_near(files: GgufFiles) -> list[str]:
    """Those in the model's own folder and above it, each by its first part."""
    folders = PurePath(files.filename).parents
    names = list(files.hub.filenames) if files.hub else []
    for folder in () if files.hub else folders:
        with suppress(OSError):
            names += [str(folder / name) for name in os.listdir(files.folder / folder)]
    near = (PurePath(name) for name in names if is_gguf(name))
    return sorted(
        {parts_of(str(each))[0] for each in near if each.parent in folders and each.name[0] != "."}
    )


def _in_ollama_manifest(files: GgufFiles) -> list[str]:
    """Ollama keeps blobs under their digests, and lists those of each model in a manifest."""
    found = set()
    if files.folder.name == "blobs" and files.filename.startswith("sha256-"):
        for path in (files.folder.parent / "manifests").rglob("*"):
            with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
                layers = json.loads(path.read_bytes())["layers"]
                blobs = {each["digest"].replace(":", "-"): each["mediaType"] for each in layers}
                if files.filename in blobs:
                    found |= {name for name, kind in blobs.items() if kind == _OLLAMA_TOWER}
    return sorted(name for name in found if re.fullmatch("sha256-[0-9a-f]+", name))


def _is_stray(
    tower: GgufFiles, tower_keys: Mapping[str, Any], model: GgufFiles, keys: Mapping[str, Any]
) -> bool:
    """A repository is one model's, but a folder may hold others of the same family and size."""
    if model.hub or not is_gguf(tower.filename):
        return False
    if own := _stem(tower.filename):
        if own in _stem(model.filename):
            return False
    elif len({_stem(name) for name in _ggufs_near(model) if "mmproj" not in name.lower()}) <= 1:
        return False
    names = {_stem(str(each.get("general.name", ""))) for each in (tower_keys, keys)}
    return len(names) > 1 or names == {""}


def _stem(filename: str) -> str:
    """What a name says of the model."""
    return _FILLER.sub("", _TAG.sub("", PurePath(filename).name.lower()))


def _bits(filename: str) -> int:
    found = _TAG.findall(filename.lower())
    return int(found[-1]) if found else 0
