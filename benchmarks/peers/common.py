"""What the install and run commands share: the folder's layout, the options and the exit."""

import argparse
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from truedraft_cli import interrupts
from truedraft_workers.utils.startup import SetupError

GGUF_TYPES = ("bf16", "f16", "q8_0", "q5_k_m", "q4_k_m", "q4_0", "iq2_xxs")
CALIBRATED_TYPES = ("iq2_xxs",)
"""`llama-quantize` makes these only with an importance matrix."""
DRAFT_GGUF_TYPE = "q8_0"
OPENVINO_TYPES = {
    "f16": "--weight-format fp16",
    "int8": "--weight-format int8",
    "int4": "--weight-format int4 --group-size 128 --ratio 0.85",
}
"""The exporter's flags. The rest of `int4` is int8, which brings it to the size of Q4_K_M."""
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
PROJECT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Folder:
    """Holds everything that the peers install, convert, compile and log."""

    root: Path

    @property
    def llama(self) -> Path:
        return self.root / "llama.cpp"

    @property
    def ik(self) -> Path:
        return self.root / "ik_llama.cpp"

    @property
    def openvino(self) -> Path:
        return self.root / "openvino"

    @property
    def vllm(self) -> Path:
        return self.root / "vllm"

    def llama_program(self, name: str) -> Path:
        return self.llama / "build" / "bin" / name

    def gguf(self, model: str, weights: str) -> Path:
        return self.root / "gguf" / f"{_file_name(model)}.{weights}.gguf"

    def openvino_model(self, model: str, weights: str) -> Path:
        return self.root / "openvino-models" / f"{_file_name(model)}.{weights}"

    def log(self, peer: str) -> Path:
        return self.root / "logs" / f"{peer}.log"


def _file_name(model: str) -> str:
    name = str(Path(model).resolve()) if Path(model).is_dir() else model
    return name.strip("/").replace("/", "--")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=folder_named, help="where the peers live, outside the project"
    )
    for flag, size in (("--model", "1.7B"), ("--draft", "135M")):
        default = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
        parser.add_argument(flag, default=default, help=f"hub id or folder (default: {default})")


def folder_named(text: str) -> Folder:
    root = Path(text).expanduser().resolve()
    if root.is_relative_to(PROJECT):
        raise argparse.ArgumentTypeError(f"{root} is inside the project; name a folder outside it")
    return Folder(root)


def checkpoint_folder(model: str) -> Path:
    """The very files that truedraft loads for `model`."""
    from truedraft_workers.loader.checkpoint import open_checkpoint  # slow, and --help needs none

    return open_checkpoint(model).folder


def cores() -> int:
    allowed = len(os.sched_getaffinity(0))
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def note(message: str) -> None:
    """Standard output is left to the benchmark."""
    print(message, file=sys.stderr, flush=True)


def exit_with(command: Callable[[], int]) -> None:
    try:
        with interrupts.raised():
            sys.exit(command())
    except interrupts.Interrupted as interrupt:
        sys.exit(128 + interrupt.number)
    except (SetupError, OSError) as error:
        sys.exit(f"error: {error}")
