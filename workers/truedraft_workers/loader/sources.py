"""Works out what a model's name stands for: a folder, a GGUF file or a repository on the hub."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from huggingface_hub import errors
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from truedraft_workers.config.checkpoint import Checkpoint
from truedraft_workers.loader.filenames import CONFIG_FILE
from truedraft_workers.loader.gguf import header
from truedraft_workers.loader.gguf.names import choose_file, is_gguf, parts_of
from truedraft_workers.loader.gguf_parts import GgufFiles
from truedraft_workers.loader.hub import (
    ADAPTER_CONFIG_FILE,
    WEIGHTS_FILES,
    FolderSource,
    HubListing,
    HubSource,
    Source,
    cache_folder,
    has_weights,
)
from truedraft_workers.loader.vision import TEXT_ONLY
from truedraft_workers.utils.startup import SetupError

_HUB_NAME = re.compile(
    r"(?:(?:https://)?(?:hf|huggingface)\.co/)?(?P<repo>[^/:]+(?:/[^/:]+)?)"
    r"(?::(?P<selector>.+)|/(?P<file>.+\.(?i:gguf)))?"
)
_GGUF_ADAPTER = (
    "a LoRA adapter in GGUF is not supported; give the PEFT adapter that it was made from, or "
    "merge it with llama-export-lora"
)


def find_source(name: str, revision: str | None, as_drafter: bool = False) -> Source | GgufFiles:
    """`as_drafter` matters only in a repository or folder that has GGUF files of both roles."""
    if path := _local_path(name, revision):
        return _in_folder(path, as_drafter) if path.is_dir() else _in_file(path)
    repo_id, selector = _parse(name)
    found = _on_hub(repo_id, selector, revision)
    if isinstance(found, HubSource):
        return found
    chosen = _choose_on_hub(found, selector, as_drafter)
    if not selector:
        _refuse_adapter(found.filenames, f"{repo_id}:{chosen}")
    return GgufFiles(found.folder, chosen, found)


def find_adapter(name: str, revision: str | None) -> Source:
    if is_gguf(name):
        raise SetupError(_GGUF_ADAPTER)
    if path := _local_path(name, revision):
        if not path.is_dir():
            raise SetupError(f"this is a file; give the folder that holds {ADAPTER_CONFIG_FILE}")
        if not (path / ADAPTER_CONFIG_FILE).is_file() and any(map(is_gguf, os.listdir(path))):
            raise SetupError(_GGUF_ADAPTER)
        return FolderSource(path, ADAPTER_CONFIG_FILE)
    repo_id, selector = _parse(name)
    if selector:
        raise SetupError(_GGUF_ADAPTER)
    try:
        return HubSource(repo_id, revision, ADAPTER_CONFIG_FILE)
    except SetupError as error:
        filenames = HubListing(repo_id, revision).filenames
        if ADAPTER_CONFIG_FILE not in filenames and any(map(is_gguf, filenames)):
            raise SetupError(_GGUF_ADAPTER) from error
        raise


def resolve_commit(name: str, revision: str | None) -> str:
    """The commit that a hub id stands for at present. Downloads no weights."""
    return _on_hub(*_parse(name), revision).folder.name


def exact_name(checkpoint: Checkpoint) -> tuple[str, str | None]:
    """The name and revision that give these very files on any host. A path has no revision."""
    name, files = checkpoint.name, _gguf_files(checkpoint)
    for file in files:
        for folder in file.parents:
            if commit := commit_of(name, folder):
                return f"{_parse(name)[0]}:{parts_of(str(file.relative_to(folder)))[0]}", commit
    return name, None if files else commit_of(name, checkpoint.base_folder)


def exact_mmproj(checkpoint: Checkpoint, given: str | None) -> str | None:
    """The `--mmproj` that gives a model from the hub this very tower on any host."""
    if not checkpoint.vision:
        return TEXT_ONLY
    for file in _gguf_files(checkpoint.tower):
        for folder in file.parents:
            if commit_of(checkpoint.name, folder):
                return parts_of(str(file.relative_to(folder)))[0]
    return given


def commit_of(name: str, folder: Path) -> str | None:
    """None unless the name is a hub id, and the folder is one of its commits in the cache."""
    try:
        repo_id, _ = _parse(name)
    except SetupError:
        return None
    return folder.name if folder.parts[-3:-1] == (cache_folder(repo_id).name, "snapshots") else None


def is_from_gguf(checkpoint: Checkpoint) -> bool:
    return bool(_gguf_files(checkpoint))


def _gguf_files(checkpoint: Checkpoint) -> set[Path]:
    return {each.file for each in checkpoint.tensors.values() if each.source == header.SOURCE}


def _local_path(name: str, revision: str | None) -> Path | None:
    path = Path(os.path.expanduser(name))
    if path.exists() and revision is not None:
        kind = "folder" if path.is_dir() else "file"
        raise SetupError(f"this is a {kind}, and a revision ({revision}) needs a hub id")
    return path if path.exists() else None


def _parse(name: str) -> tuple[str, str | None]:
    """Splits off the tag or file. Ollama calls the default tag `latest`."""
    match = _HUB_NAME.fullmatch(name)
    repo_id = match["repo"] if match else ""
    try:
        validate_repo_id(repo_id)
    except errors.HFValidationError:
        match = None
    if not match or (is_gguf(repo_id) and "/" not in repo_id):
        raise SetupError("no such folder or file, and not a hub id of the form owner/name")
    selector = match["selector"] or match["file"]
    if selector and (selector.startswith("/") or ".." in selector.split("/")):
        raise SetupError(f"no such file, and {selector} is outside the repository")
    return repo_id, None if selector == "latest" else selector


def _in_file(path: Path) -> GgufFiles:
    if not (path.is_file() and (is_gguf(path.name) or header.recognises(path))):
        raise SetupError(
            f"this is a file, and not a GGUF; give the folder that holds {CONFIG_FILE}"
        )
    # The name of a link, or else that of its target, says where the other parts are.
    if len(parts_of(path.name)) == 1 and len(parts_of(path.resolve().name)) > 1:
        path = path.resolve()
    return GgufFiles(path.parent.resolve(), path.name)


def _in_folder(path: Path, as_drafter: bool) -> Source | GgufFiles:
    if not has_weights(path, lambda filename: (path / filename).is_file()):
        # Large quantizations each have a subfolder.
        files = [*path.glob("*.[gG][gG][uU][fF]"), *path.glob("*/*.[gG][gG][uU][fF]")]
        names = [str(file.relative_to(path)) for file in files]
        # macOS writes a hidden file of the same name beside each one on some disks.
        if names := [name for name in names if "/." not in f"/{name}"]:
            chosen = choose_file(names, None, as_drafter)
            _refuse_adapter(os.listdir(path), path / chosen)
            return GgufFiles(path.resolve(), chosen)
    return FolderSource(path)


def _refuse_adapter(filenames: Collection[str], gguf: Path | str) -> None:
    """Nothing says whether a GGUF file beside an adapter is its base or has it merged in."""
    if ADAPTER_CONFIG_FILE in filenames:
        raise SetupError(
            f"it holds both GGUF weights and a PEFT adapter ({ADAPTER_CONFIG_FILE}); name {gguf} "
            "to serve that file as it is, or give the adapter as --lora"
        )


def _on_hub(repo_id: str, selector: str | None, revision: str | None) -> HubSource | HubListing:
    if selector:
        listing = HubListing(repo_id, revision, selector if is_gguf(selector) else None)
        if not any(map(is_gguf, listing.filenames)):
            raise listing.missing(selector if is_gguf(selector) else "GGUF file")
        return listing
    try:
        source = HubSource(repo_id, revision)
    except SetupError:
        if _holds_only_gguf((listing := HubListing(repo_id, revision)).filenames):
            return listing
        raise
    if has_weights(source.folder, source.has):
        return source
    listing = HubListing(repo_id, revision)
    return listing if _holds_only_gguf(listing.filenames) else source


def _holds_only_gguf(filenames: Collection[str]) -> bool:
    has_others = CONFIG_FILE in filenames and any(each in filenames for each in WEIGHTS_FILES)
    return any(map(is_gguf, filenames)) and not has_others


def _choose_on_hub(listing: HubListing, selector: str | None, as_drafter: bool) -> str:
    try:
        return choose_file(listing.filenames, selector, as_drafter)
    except SetupError as error:
        if listing.is_cache_only:
            raise SetupError(
                f"{listing.missing('such file')}; as for the cache, {error}"
            ) from error
        raise
