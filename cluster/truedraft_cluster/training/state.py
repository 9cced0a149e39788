"""The output folder, and the state in it from which a killed run resumes.

`state.json` is replaced only after the files that it names are whole, and a file is removed only
after the state has stopped naming it.
"""

import fcntl
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass, field, fields
from pathlib import Path

from pydantic import TypeAdapter

from truedraft_workers.training.job import DrafterConfig, Shard, atomic_write, shard_path
from truedraft_workers.utils.startup import SetupError

VERSION = 2
"""Raise it with any change to the state, the shards or the saved tensors, and migrate."""

WORK_FOLDER = "train-draft"
CURVE_FILE = "learning_curve.csv"
WEIGHTS_FILE = "model.safetensors"

_STATE_FILE = "state.json"
_WORK_FILES = re.compile(
    r"(answers|weights)-\d+\.safetensors|.*\.partial|\.tmp\w+"  # The last is safetensors' own.
)

Settings = dict[str, str | int | float | bool | None]


@dataclass(frozen=True)
class Evaluation:
    """A row of the learning curve. The fields are its columns."""

    minutes: float
    step: int
    answer_tokens: int
    loss: float | None
    tokens_per_round: float


@dataclass
class TrainerState:
    """The content of `state.json`, so its field names cannot change without a new `VERSION`."""

    settings: Settings
    """What the run was started with, by flag."""
    design: DrafterConfig
    """It is stored so that a resumed run keeps its shape when the defaults change."""
    version: int = VERSION
    seconds: float = 0.0
    loading_seconds: float = 0.0
    """Like `seconds` and `answering_seconds`, it adds up all the processes of the run."""
    answering_seconds: float = 0.0
    evaluation_seconds: float = 0.0
    save_seconds: float = 0.0
    """These two are the times of the latest evaluation and checkpoint."""
    asked: int = 0
    """How many of the shuffled prompts have been handed out."""
    unanswered: list[int] = field(default_factory=list)
    shards: list[Shard] = field(default_factory=list)
    next_shard: int = 0
    answers: int = 0
    answer_tokens: int = 0
    """Like `answers`, it counts dropped shards too."""
    training_from: float | None = None
    """The `seconds` at the first step."""
    saved_step: int | None = None
    curve: list[Evaluation] = field(default_factory=list)
    finished: bool = False

    @property
    def has_work(self) -> bool:
        return bool(self.shards or self.curve)

    @property
    def best(self) -> Evaluation | None:
        """The evaluation of the drafter that is in the folder."""
        return max(
            reversed(self.curve), key=lambda evaluation: evaluation.tokens_per_round, default=None
        )


_STATE = TypeAdapter(TrainerState)


class OutputDir:
    def __init__(self, out: Path) -> None:
        self.out = out
        self.work = out / WORK_FOLDER

    def checkpoint_path(self, step: int) -> Path:
        return self.work / f"weights-{step}.safetensors"

    def read(self) -> TrainerState | None:
        """Returns None if a new run may start here. It writes nothing."""
        path = self.work / _STATE_FILE
        if path.exists():
            return _parse(path)
        if os.path.lexists(self.out) and not self.out.is_dir():
            raise SetupError(f"--out {self.out} is not a folder")
        found = [*self.out.iterdir()] if self.out.exists() else []
        if self.work.is_dir():
            found.remove(self.work)
            found += (each for each in self.work.iterdir() if each.name != f"{_STATE_FILE}.partial")
        if found:
            raise SetupError(
                f"--out {self.out} holds {min(found).relative_to(self.out)} and no run to resume; "
                "give an empty or new folder"
            )
        return None

    @contextmanager
    def locked(
        self, settings: Settings, design: DrafterConfig, migrate: Callable[[TrainerState], None]
    ) -> Iterator[TrainerState]:
        """Keeps other runs out. The kernel releases the lock when this process dies."""
        self.read()
        try:
            self.work.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.work, os.O_RDONLY)
        except OSError as error:
            raise SetupError(f"cannot write to --out {self.out}: {error.strerror}") from error
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise SetupError(f"another train-draft is using --out {self.out}") from None
            # The samples hold the user's prompts. Some shared file systems have no modes to set.
            with suppress(OSError):
                os.fchmod(descriptor, os.fstat(descriptor).st_mode & ~0o077)
            if state := self.read():
                migrate(state)
            # A run that has produced nothing must not block a corrected command.
            if state is None or (state.settings != settings and not state.has_work):
                state = TrainerState(settings, design)
            if state.training_from is None:
                state.settings["--minutes"] = settings["--minutes"]
            self._check_settings(state.settings, settings)
            yield state
        finally:
            os.close(descriptor)

    def commit(self, state: TrainerState) -> None:
        self.write(self.work / _STATE_FILE, _STATE.dump_json(state).decode())
        needed = {shard_path(self.work, shard.number) for shard in state.shards}
        if state.saved_step is not None:
            needed.add(self.checkpoint_path(state.saved_step))
        for path in self.work.iterdir():
            if path not in needed and _WORK_FILES.fullmatch(path.name):
                path.unlink()

    def write_curve(self, curve: list[Evaluation]) -> None:
        rows = [tuple(column.name for column in fields(Evaluation)), *map(astuple, curve)]
        lines = (",".join("" if cell is None else str(cell) for cell in row) for row in rows)
        self.write(self.out / CURVE_FILE, "\n".join(lines))

    def write(self, path: Path, text: str) -> None:
        try:
            with atomic_write(path, self.work) as partial:
                partial.write_text(f"{text}\n", encoding="utf-8")
        except OSError as error:
            raise SetupError(f"cannot write {path}: {error.strerror}") from error

    def _check_settings(self, before: Settings, now: Settings) -> None:
        changes = [
            _change(flag, before.get(flag), value)
            for flag, value in now.items()
            if before.get(flag) != value
        ]
        if changes:
            raise SetupError(
                f"--out {self.out} holds a run with {', '.join(changes)}; "
                "repeat its command, or give a new folder"
            )


def _change(flag: str, before: object, now: object) -> str:
    if flag in ("--model", "--init", "--prompts"):  # These are digests.
        return f"a different {flag}" + (" or --lora" if flag == "--model" else "")
    before, now = ("unset" if value is None else value for value in (before, now))
    return f"{flag} {before} (now {now})"


def _parse(path: Path) -> TrainerState:
    try:
        content = json.loads(path.read_bytes())
        version = content.get("version") if isinstance(content, dict) else None
        if isinstance(version, int) and not 1 <= version <= VERSION:
            raise SetupError(
                f"{path} has version {version}, and this release resumes up to version {VERSION}"
            )
        if version is not None:
            return _STATE.validate_python(content)
    except ValueError:
        pass
    raise SetupError(f"{path} is damaged, or not from train-draft; give a new --out")
