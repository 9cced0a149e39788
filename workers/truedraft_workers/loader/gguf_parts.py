"""Reads the header of a model in one GGUF file or several, on disk or still on the hub."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from truedraft_workers.config.checkpoint import Tensors
from truedraft_workers.loader.gguf.header import Header, parse_header
from truedraft_workers.loader.gguf.names import parts_of
from truedraft_workers.loader.hub import HubListing
from truedraft_workers.loader.weight_files import index_gguf
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.utils.startup import Progress, SetupError

_NOT_MODELS = {
    "adapter": (
        "a LoRA adapter, not a model; merge it into its base model with llama-export-lora, or give "
        "the PEFT adapter that it was made from as --lora"
    ),
    "imatrix": "an importance matrix for llama-quantize, not a model",
    "mmproj": "the image or audio encoder of a model (mmproj); give the model's own file",
    "controlvector": "a control vector, not a model",
}
_ALIASES = {"clip": "mmproj", "projector": "mmproj"}


@dataclass(frozen=True)
class GgufFiles:
    folder: Path
    filename: str
    """Of any one part, within `folder`."""
    hub: HubListing | None = None
    is_tower: bool = False

    @property
    def needs_download(self) -> bool:
        parts = parts_of(self.filename)
        return bool(self.hub) and not all((self.folder / part).is_file() for part in parts)

    def preview(self) -> Header:
        """Downloads only the headers. The tensors cannot be read."""
        return self._joined(self._preview_part)

    def open(self, progress: Progress) -> Header:
        return self._joined(partial(self._open_part, progress=progress))

    def _preview_part(self, part: str) -> Header:
        assert self.hub
        path = self.folder / part
        if path.is_file():
            return index_gguf(path)
        return parse_header(path, self.hub.size_of(part), partial(self.hub.read_at, part))

    def _open_part(self, part: str, progress: Progress) -> Header:
        if self.hub:
            self.hub.require(part, progress)
        elif not (self.folder / part).is_file():
            raise SetupError(f"{part} is missing; all the parts of a split file must be together")
        return index_gguf(self.folder / part)

    def _joined(self, read: Callable[[str], Header]) -> Header:
        """The first part has the metadata, and may have no tensors."""
        parts = parts_of(self.filename)
        first = read(parts[0])
        if not self.is_tower:
            _refuse_other_kinds(parts[0], first.metadata)

        tensors: Tensors = {}
        total = Fields(parts[0], first.metadata).integer("split.tensors.count", 0, minimum=0)
        for number, (part, header) in enumerate(
            zip(parts, chain([first], map(read, parts[1:])), strict=True)
        ):
            _check_part(Fields(part, header.metadata), number, len(parts), total)
            for name, tensor in header.tensors.items():
                if (other := tensors.setdefault(name, tensor)) is not tensor:
                    raise SetupError(f"{name} is in both {other.file.name} and {tensor.file.name}")
        if len(parts) > 1 and len(tensors) != total:
            raise SetupError(
                f"{parts[0]} counts {total} tensors, and its {len(parts)} parts hold {len(tensors)}"
            )
        if not tensors:
            raise SetupError(f"{parts[0]} holds no tensors, so it is not a model")
        return Header(first.metadata, tensors)


def _check_part(keys: Fields, number: int, count: int, total: int) -> None:
    # Merging the parts leaves the keys in the file, with a count of 0.
    own_count = max(1, keys.integer("split.count", 1, minimum=0))
    own_number = keys.integer("split.no", 0, minimum=0)
    found = f"{keys.filename} is part {own_number + 1} of {own_count} by its header"
    if count == 1 and own_count > 1:
        raise SetupError(f"{found}; each part's name must end like -00001-of-{own_count:05}.gguf")
    if (own_number, own_count) != (number, count):
        raise SetupError(f"{found}, and part {number + 1} of {count} by its name")
    if (own_total := keys.integer("split.tensors.count", 0, minimum=0)) != total:
        raise SetupError(
            f"{keys.filename} is part of a model with {own_total} tensors, and the first part of "
            f"one with {total}"
        )


def _refuse_other_kinds(filename: str, metadata: Mapping[str, Any]) -> None:
    for key in ("general.type", "general.architecture"):
        kind = Fields(filename, metadata).text(key, "")
        if what := _NOT_MODELS.get(_ALIASES.get(kind, kind)):
            raise SetupError(f"{filename} is {what}")
