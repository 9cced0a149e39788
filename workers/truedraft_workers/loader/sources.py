"""Works out what a model's name stands for: a folder, a GGUF file or a repository on the hub."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from huggingface_hub import errors
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from truedraft_workers.config.checkpoint import Checkpoint
from truedraft_workers.loader.gguf import header
from truedraft_workers.loader.gguf.names import choose_file, is_gguf, parts_of
from truedraft_workers.loader.gguf_parts import GgufFiles
from truedraft_workers.loader.hub import (
    CONFIG_FILE,
    WEIGHTS_FILES,
    FolderSource,
    HubListing,
    HubSource,
    Source,
    cache_folder,
    has_weights,
)
from truedraft_workers.utils.startup import SetupError

_HUB_NAME = re.compile(
    r"(?:(?:https://)?(?:hf|huggingface)\.co/)?(?P<repo>[^/:]+(?:/[^/:]+)?)"
    r"(?::(?P<selector>.+)|/(?P<file>.+\.(?i:gguf)))?"
)


def find_source(name: str, revision: str | None, as_drafter: bool = False) -> Source | GgufFiles:
    """`as_drafter` matters only in a repository or folder that has GGUF files of both roles."""
    path = Path(os.path.expanduser(name))
    if path.exists():
        if revision is not None:
            kind = "folder" if path.is_dir() else "file"
            raise SetupError(f"this is a {kind}, and a revision ({revision}) needs a hub id")
        return _in_folder(path, as_drafter) if path.is_dir() else _in_file(path)
    repo_id, selector = _parse(name)
    found = _on_hub(repo_id, selector, revision)
    if isinstance(found, HubSource):
        return found
    return GgufFiles(found.folder, _choose_on_hub(found, selector, as_drafter), found)


def resolve_commit(name: str, revision: str | None) -> str:
    """The commit that a hub id stands for at present. Downloads no weights."""
    return _on_hub(*_parse(name), revision).folder.name


def exact_name(checkpoint: Checkpoint) -> tuple[str, str | None]:
    """The name and revision that give these very files on any host. A path has no revision."""
    try:
        repo_id, _ = _parse(checkpoint.name)
    except SetupError:
        return checkpoint.name, None
    snapshots = (cache_folder(repo_id).name, "snapshots")
    if checkpoint.folder.parts[-3:-1] == snapshots and not _gguf_files(checkpoint):
        return checkpoint.name, checkpoint.folder.name
    for file in _gguf_files(checkpoint):
        for folder in file.parents:
            if folder.parts[-3:-1] == snapshots:
                return f"{repo_id}:{parts_of(str(file.relative_to(folder)))[0]}", folder.name
    return checkpoint.name, None


def is_from_gguf(checkpoint: Checkpoint) -> bool:
    return bool(_gguf_files(checkpoint))


def _gguf_files(checkpoint: Checkpoint) -> set[Path]:
    return {each.file for each in checkpoint.tensors.values() if each.source == header.SOURCE}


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
            return GgufFiles(path.resolve(), choose_file(names, None, as_drafter))
    return FolderSource(path)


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
