"""Finds a checkpoint's files, in a local folder or on the Hugging Face hub.

Files are fetched from the hub by name where possible, since a mirror may not be able to list them.
"""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import (
    HfApi,
    HfFileMetadata,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
)
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
    httpx,
)
from huggingface_hub.utils.tqdm import tqdm

from truedraft_workers.loader.filenames import (
    CONFIG_FILE,
    GENERATION_FILE,
    OPTIONAL_TOKENIZER_FILES,
)
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.utils.files import write_atomically
from truedraft_workers.utils.startup import Progress, SetupError, no_progress

ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHTS_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_ADAPTER_FILES = (ADAPTER_CONFIG_FILE, *ADAPTER_WEIGHTS_FILES)
_COMMIT = re.compile("[0-9a-f]{40}")
_NAMED_WEIGHTS = "transformers_weights"
_INDEX = ".index.json"
WEIGHTS_FILES = (
    "model.safetensors",
    f"model.safetensors{_INDEX}",
    "pytorch_model.bin",
    f"pytorch_model.bin{_INDEX}",
)
# The client lets its HTTP library's errors through, and those of its Xet downloader.
_FAILURES = (OSError, RuntimeError, ValueError, httpx.HTTPError)
_NAMED_REFUSALS = (
    errors.RepositoryNotFoundError,
    errors.RevisionNotFoundError,
    errors.RemoteEntryNotFoundError,
)


class HubError(SetupError):
    """The hub gave no answer about a file, which may well be there."""


class Source(ABC):
    folder: Path
    """Holds every file that has been fetched."""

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

    def adapter_file(self) -> str | None:
        return next(filter(self.has, _ADAPTER_FILES), None)


class FolderSource(Source):
    def __init__(self, folder: Path, config_file: str = CONFIG_FILE) -> None:
        # Absolute, because ranks do not share this process's working directory.
        self.folder = folder.resolve()
        if not self.adapter_file():
            self.require(config_file)

    def has(self, filename: str) -> bool:
        return (self.folder / filename).is_file()

    def fetch(self, filename: str, progress: Progress = no_progress) -> Path | None:
        return self.folder / filename if self.has(filename) else None

    def missing(self, what: str) -> SetupError:
        return SetupError(f"the folder has no {what}")


class _Repository(Source):
    """One commit of a repository. If the hub cannot be reached, only the cache is used."""

    def __init__(self, repo_id: str, revision: str | None) -> None:
        self._repo_id = repo_id
        self._revision = revision
        self._hub_failure: Exception | None = None
        self._absent: set[str] = set()

    def has(self, filename: str) -> bool:
        if (self.folder / filename).is_file():
            return True
        if self._hub_failure or filename in self._absent:
            return False
        try:
            self._fetch_metadata(filename)
        except _FAILURES as error:
            self._raise_unless_absent(error, filename)
            self._absent.add(filename)
            return False
        return True

    def fetch(self, filename: str, progress: Progress = no_progress) -> Path | None:
        if filename in self._absent:
            return None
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
                self._absent.add(filename)
            return None
        return Path(path)

    def missing(self, what: str) -> SetupError:
        if self._hub_failure:
            return SetupError(self._explain(self._hub_failure, what))
        return SetupError(f"the repository has no {what}")

    @property
    def is_cache_only(self) -> bool:
        return self._hub_failure is not None

    def size_of(self, filename: str) -> int:
        with self._asking_for(filename):
            if (size := self._fetch_metadata(filename).size) is None:
                raise ValueError("it gives no size")
            return size

    def read_at(self, filename: str, start: int, count: int) -> bytes:
        """Downloads a part of a file, and keeps nothing."""
        url = hf_hub_url(self._repo_id, filename, revision=self._revision)
        wanted = {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity"}
        with (
            self._asking_for(filename),
            http_stream_backoff(
                "GET",
                url,
                headers=build_hf_headers(headers=wanted),
                timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
                max_retries=2,
            ) as response,
        ):
            hf_raise_for_status(response)
            # A server that knows no ranges sends the file from its start.
            skipped = 0 if response.status_code == 206 else start
            data = bytearray()
            for piece in response.iter_bytes():
                data += piece
                if len(data) >= skipped + count:
                    break
        return bytes(data[skipped : skipped + count])

    @contextmanager
    def _asking_for(self, filename: str) -> Iterator[None]:
        if self._hub_failure:
            raise self.missing(filename)
        try:
            with _quiet_client():
                yield
        except _FAILURES as error:
            self._raise_unless_absent(error, filename)
            raise self.missing(filename) from error

    def _fetch_metadata(self, filename: str) -> HfFileMetadata:
        url = hf_hub_url(self._repo_id, filename, revision=self._revision)
        with _quiet_client():
            return get_hf_file_metadata(url)

    def _raise_unless_absent(self, error: Exception, filename: str) -> None:
        # A mirror's plain 404 arrives as the cause of a failure to find the file in the cache.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        if _status(cause) != 404:
            raise HubError(self._explain(cause or error, filename)) from error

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
                f"no such folder or file, and the hub offers no {model} (HTTP {status}); "
                "a private one needs a valid HF_TOKEN"
            )
        cause = f"HTTP {status}" if status else str(error) or type(error).__name__
        return f"cannot download {what} from the hub ({cause})"


class HubSource(_Repository):
    """A repository with a `config.json`, or with an adapter."""

    def __init__(self, repo_id: str, revision: str | None, config_file: str = CONFIG_FILE) -> None:
        super().__init__(repo_id, revision)
        # Without a hub, the client retries at length for each uncached file, so ask only once.
        try:
            self._fetch_metadata(config_file)
        except _FAILURES as error:
            self._hub_failure = error
        if _status(self._hub_failure) == 404:
            # An adapter alone comes without a config.
            for filename in _ADAPTER_FILES:
                with suppress(*_FAILURES):
                    self._fetch_metadata(filename)
                    if filename != ADAPTER_CONFIG_FILE:
                        raise SetupError(f"it holds {filename} without its {ADAPTER_CONFIG_FILE}")
                    config_file, self._hub_failure = filename, None
                    break
        self.folder = self.require(config_file).parent
        # The cache names the folder after the commit, and a branch could move between two files.
        self._revision = self.folder.name
        self._look_for((*_ADAPTER_FILES, *OPTIONAL_TOKENIZER_FILES, GENERATION_FILE))
        # Once it is in the cache, an adapter is noticed even when the hub is out of reach.
        self.fetch(ADAPTER_CONFIG_FILE)

    def _look_for(self, filenames: Sequence[str]) -> None:
        """Learns in one round trip which are absent. A failure shows when its file is needed."""
        with _quiet_client(), ThreadPoolExecutor(len(filenames)) as threads:
            for filename in filenames:
                threads.submit(self.has, filename)


class HubListing(_Repository):
    """A repository whose files must be listed, since their names follow no rule."""

    def __init__(self, repo_id: str, revision: str | None, wanted: str | None = None) -> None:
        """`wanted` is a file to ask for by name, if the hub cannot list them."""
        super().__init__(repo_id, revision)
        at = revision or constants.DEFAULT_REVISION
        self._ref = cache_folder(repo_id) / "refs" / at
        self.filenames: list[str] = []
        commit = ""
        try:
            commit, self.filenames = self._list(wanted)
        except (*_FAILURES, LookupError, TypeError) as error:  # The client trusts the JSON's shape.
            self._hub_failure = error
            with suppress(OSError, ValueError):
                commit = at if _COMMIT.fullmatch(at) else self._ref.read_text().strip()
        self.folder = cache_folder(repo_id) / "snapshots" / commit
        if self._hub_failure and commit:
            files = filter(Path.is_file, self.folder.rglob("*"))
            self.filenames = [str(file.relative_to(self.folder)) for file in files]
        if self.filenames:
            self._revision = commit

    def missing(self, what: str) -> SetupError:
        failure = self._hub_failure
        if _status(failure) in (403, 404, 405, 501) and not isinstance(failure, _NAMED_REFUSALS):
            hint = f"if it is a mirror that lists no files, give {self._repo_id}:FILE.gguf"
            return SetupError(f"{super().missing(what)}; {hint}")
        return super().missing(what)

    def fetch(self, filename: str, progress: Progress = no_progress) -> Path | None:
        path = super().fetch(filename, progress)
        # The client is given the commit, so it does not note which branch led there.
        if path and not self._hub_failure and self._ref.name != self.folder.name:
            with suppress(OSError):
                self._ref.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(self._ref, self.folder.name.encode())
        return path

    def _list(self, wanted: str | None) -> tuple[str, list[str]]:
        try:
            with _quiet_client():
                info = HfApi().model_info(
                    self._repo_id, revision=self._revision, timeout=constants.HF_HUB_ETAG_TIMEOUT
                )
            commit, filenames = info.sha, [each.rfilename for each in info.siblings or ()]
        except errors.HfHubHTTPError:
            if wanted is None:
                raise
            commit, filenames = self._fetch_metadata(wanted).commit_hash, [wanted]
        if not commit or not _COMMIT.fullmatch(commit):
            raise ValueError("it names no commit")
        return commit, [_inside(filename, "the hub") for filename in filenames]


def cache_folder(repo_id: str) -> Path:
    cache = Path(constants.HF_HUB_CACHE).expanduser().resolve()
    return cache / f"models--{repo_id.replace('/', '--')}"


def has_weights(folder: Path, has: Callable[[str], bool]) -> bool:
    """Whether there is a config with weights that transformers would load."""
    if not (folder / CONFIG_FILE).is_file():
        return False
    return any(map(has, WEIGHTS_FILES)) or _NAMED_WEIGHTS in Fields.read(folder / CONFIG_FILE)


def find_weight_files(source: Source, config: Fields) -> list[str]:
    """Looks for the same files as transformers, in the same order."""
    if named := config.text(_NAMED_WEIGHTS, ""):
        return _files_of(source, _inside(named, CONFIG_FILE))
    for filename in filter(source.has, WEIGHTS_FILES):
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
