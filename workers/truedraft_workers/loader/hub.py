"""Finds a checkpoint's files, in a local folder or on the Hugging Face hub.

Files are fetched from the hub by name, since a mirror may not be able to list them.
"""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.utils import httpx, validate_repo_id  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from truedraft_workers.models.hf_config import Fields
from truedraft_workers.utils.startup import Progress, SetupError, no_progress

CONFIG_FILE = "config.json"
TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_SETTINGS_FILE = "tokenizer_config.json"
OPTIONAL_TOKENIZER_FILES = (
    TOKENIZER_SETTINGS_FILE,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    # Chats use no named template other than these two.
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
)
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
_GGUF_REFUSAL = "GGUF weights are not supported; use the model's safetensors checkpoint"
_INDEX = ".index.json"
_WEIGHTS_FILES = (
    "model.safetensors",
    f"model.safetensors{_INDEX}",
    "pytorch_model.bin",
    f"pytorch_model.bin{_INDEX}",
)
# The client lets its HTTP library's errors through, and those of its Xet downloader.
_FAILURES = (OSError, RuntimeError, ValueError, httpx.HTTPError)


def adapter_refusal(sign: str) -> SetupError:
    return SetupError(
        f"it holds a LoRA or other PEFT adapter ({sign}), which is not supported; merge it into "
        "its base model with PEFT's merge_and_unload(), and save the result in a new folder"
    )


class Source(ABC):
    folder: Path
    """Holds every file that has been fetched, `config.json` first of all."""

    @abstractmethod
    def has(self, filename: str) -> bool:
        """Whether `fetch` would find the file. Downloads nothing."""

    @abstractmethod
    def fetch(self, filename: str, progress: Progress = no_progress) -> Path | None:
        """The file, in `folder`, or None if the checkpoint lacks it."""

    @abstractmethod
    def missing(self, what: str) -> SetupError:
        """The error for something that the checkpoint needs and lacks."""

    def require(self, filename: str, progress: Progress = no_progress) -> Path:
        path = self.fetch(filename, progress)
        if path is None:
            raise self.missing(filename)
        return path

    def refuse_adapter(self) -> None:
        """transformers would apply the adapter, so the weights alone are the wrong model."""
        for filename in filter(self.has, _ADAPTER_FILES):
            raise adapter_refusal(filename)


class FolderSource(Source):
    def __init__(self, folder: Path) -> None:
        # Absolute, because ranks do not share this process's working directory.
        self.folder = folder.resolve()
        self.refuse_adapter()
        self.require(CONFIG_FILE)

    def has(self, filename: str) -> bool:
        return (self.folder / filename).is_file()

    def fetch(self, filename: str, progress: Progress = no_progress) -> Path | None:
        return self.folder / filename if self.has(filename) else None

    def missing(self, what: str) -> SetupError:
        if any(self.folder.glob("*.gguf")) and not any(self.folder.glob("*.safetensors")):
            return SetupError(_GGUF_REFUSAL)
        return SetupError(f"the folder has no {what}")


class HubSource(Source):
    """One commit of a repository. If the hub cannot be reached, only the cache is used."""

    def __init__(self, repo_id: str, revision: str | None) -> None:
        self._repo_id = repo_id
        self._revision = revision
        self._hub_failure: Exception | None = None
        # Without a hub, the client retries at length for each uncached file, so ask only once.
        try:
            self._fetch_metadata(CONFIG_FILE)
        except _FAILURES as error:
            self._hub_failure = error
        if _status(self._hub_failure) == 404:
            # An adapter alone comes without a config.
            for filename in _ADAPTER_FILES:
                with suppress(*_FAILURES):
                    self._fetch_metadata(filename)
                    raise adapter_refusal(filename)
        self.folder = self.require(CONFIG_FILE).parent
        # The cache names the folder after the commit, and a branch could move between two files.
        self._revision = self.folder.name
        # Once it is in the cache, an adapter is refused even when the hub is out of reach.
        self.fetch(_ADAPTER_FILES[0])
        self.refuse_adapter()

    def has(self, filename: str) -> bool:
        if (self.folder / filename).is_file():
            return True
        if self._hub_failure:
            return False
        try:
            self._fetch_metadata(filename)
        except _FAILURES as error:
            self._raise_unless_absent(error, filename)
            return False
        return True

    def fetch(self, filename: str, progress: Progress = no_progress) -> Path | None:
        try:
            with _quiet_client():
                path = hf_hub_download(
                    self._repo_id,
                    filename,
                    revision=self._revision,
                    local_files_only=self._hub_failure is not None,
                    tqdm_class=_bar_class(f"Downloading {self._repo_id}/{filename}", progress),
                )
        except _FAILURES as error:
            if not self._hub_failure:
                self._raise_unless_absent(error, filename)
            return None
        return Path(path)

    def missing(self, what: str) -> SetupError:
        if "gguf" in self._repo_id.lower():
            return SetupError(_GGUF_REFUSAL)
        if self._hub_failure:
            return SetupError(self._explain(self._hub_failure, what))
        return SetupError(f"the repository has no {what}")

    def _fetch_metadata(self, filename: str) -> None:
        with _quiet_client():
            get_hf_file_metadata(hf_hub_url(self._repo_id, filename, revision=self._revision))

    def _raise_unless_absent(self, error: Exception, filename: str) -> None:
        # A mirror's plain 404 arrives as the cause of a failure to find the file in the cache.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        if _status(cause) != 404:
            raise SetupError(self._explain(cause or error, filename)) from error

    def _explain(self, error: BaseException, what: str) -> str:
        if isinstance(error, errors.OfflineModeIsEnabled):
            return f"the cache has no {what}, and offline mode (HF_HUB_OFFLINE) is on"
        if isinstance(error, errors.GatedRepoError):
            return "the model is gated; accept its terms on the hub and set HF_TOKEN"
        if isinstance(error, errors.RevisionNotFoundError):
            return f"the repository has no revision {self._revision}"
        if isinstance(error, errors.RemoteEntryNotFoundError):
            return f"the repository has no {what}"
        status = _status(error)
        if status in (401, 403, 404):
            model = f"such model at revision {self._revision}" if self._revision else "such model"
            return (
                f"no such folder, and the hub offers no {model} (HTTP {status}); "
                "a private one needs a valid HF_TOKEN"
            )
        cause = f"HTTP {status}" if status else str(error) or type(error).__name__
        return f"cannot download {what} from the hub ({cause})"


def find_source(name: str, revision: str | None) -> Source:
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        if revision is not None:
            raise SetupError(f"this is a folder, and a revision ({revision}) needs a hub id")
        return FolderSource(path)
    if name.lower().endswith(".gguf") or "gguf:" in name.lower():
        raise SetupError(_GGUF_REFUSAL)
    if path.exists():
        raise SetupError(f"this is a file; give the folder that holds {CONFIG_FILE}")
    try:
        validate_repo_id(name)
    except errors.HFValidationError as error:
        raise SetupError("no such folder, and not a hub id of the form owner/name") from error
    return HubSource(name, revision)


def find_weight_files(source: Source, config: Fields) -> list[str]:
    """Looks for the same files as transformers, in the same order."""
    if named := config.text("transformers_weights", ""):
        return _files_of(source, _inside(named, CONFIG_FILE))
    for filename in filter(source.has, _WEIGHTS_FILES):
        if isinstance(source, FolderSource):
            _refuse_if_stale(source, filename)
        return _files_of(source, filename)
    raise source.missing("model.safetensors, pytorch_model.bin or index of either")


def _files_of(source: Source, filename: str) -> list[str]:
    if not filename.endswith(_INDEX):
        return [filename]
    weight_map = Fields.read(source.require(filename)).section("weight_map")
    shards = {weight_map.text(tensor) for tensor in weight_map.values}
    return [_inside(shard, filename) for shard in sorted(shards)]


def _inside(filename: str, named_by: str) -> str:
    if Path(filename).is_absolute() or ".." in Path(filename).parts:
        raise SetupError(f"{named_by} names {filename}, which is outside the checkpoint")
    return filename


def _refuse_if_stale(source: FolderSource, filename: str) -> None:
    """`save_pretrained` writes the config and then the shards, and leaves an old single file."""
    index = f"{filename}{_INDEX}"

    def age(name: str) -> int:
        return -(source.folder / name).stat().st_mtime_ns

    if source.has(index) and age(filename) > age(CONFIG_FILE) >= age(index):
        shards = _files_of(source, index)
        if shards != [filename] and all(map(source.has, shards)):
            raise SetupError(
                f"it seems that {filename} is left from an earlier save, since {CONFIG_FILE} and "
                f"{index} are newer; remove the file or the index, whichever is not meant"
            )


def _status(error: BaseException | None) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


@contextmanager
def _quiet_client() -> Iterator[None]:
    """The client logs every retry, and advice about tokens."""
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _bar_class(label: str, progress: Progress) -> type[tqdm]:
    """The client reports progress only to a bar of its own making."""

    class Bar(tqdm):
        monitor_interval = 0

        def __init__(self, **settings: Any) -> None:
            super().__init__(**settings | {"disable": True})  # type: ignore[no-untyped-call]
            self.update(0)

        def update(self, n: int = 1) -> None:
            self.n += n
            progress(label, self.n, self.total or self.n)

        # Without these two, a Xet download makes a second bar, for compressed bytes.
        def update_transfer(self, n: int) -> None: ...

        def set_transfer_postfix_str(self, text: str, refresh: bool) -> None: ...

    return Bar
