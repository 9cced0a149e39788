"""What planning needs to know about GPUs: which ones there are, and what extra buffers they need.

Importing this imports neither torch nor Triton.
"""

import ctypes
import functools
import importlib.util
import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass

from truedraft_workers.config.attention import AttentionConfig
from truedraft_workers.config.model import Stack
from truedraft_workers.utils.startup import SetupError

INTERPRETER = "Triton interpreter"
HOPPER = 90
"""The compute capability of the only GPUs on which the kernels have run."""
ATTENTION_SPLITS = 8
"""Attention divides a row's keys among this many programs."""
SCORED_ROWS = 32
"""The rows for which an indexer holds scores at once."""

_MIN_CAPABILITY = (8, 0)
"""The first with bf16 matrix units. ROCm reports higher numbers for every GPU it supports."""
_TIMEOUT_SECONDS = 300
_DRIVER = "libcuda.so.1"


@dataclass(frozen=True)
class GpuInfo:
    index: int
    name: str
    total_bytes: int
    free_bytes: int


def is_interpreted() -> bool:
    """Whether Triton's interpreter stands in for the GPUs, as it does in tests."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def require_triton() -> None:
    if importlib.util.find_spec("triton") is None:
        raise SetupError('--device cuda needs Triton: install it with `pip install ".[cuda]"`')


def require_gpu(index: int) -> None:
    """Call it in the process that will use the GPU, because it initializes CUDA."""
    import torch

    if index >= (found := torch.cuda.device_count() if torch.cuda.is_available() else 0):
        if found:
            raise SetupError(f"--device cuda needs GPU {index}, and torch finds only {found}")
        cause = None if torch.version.hip else _obstacle(_driver_version())
        raise SetupError(
            "--device cuda needs a GPU, and torch finds none" + (f": {cause}" if cause else "")
        )
    if torch.cuda.get_device_capability(index) < _MIN_CAPABILITY:
        raise SetupError(
            f"--device cuda needs compute capability 8.0 or later, which GPU {index} "
            f"({torch.cuda.get_device_name(index)}) lacks; hide it with CUDA_VISIBLE_DEVICES"
        )


def describe_driver() -> str | None:
    """None on a machine without NVIDIA's driver. Only with one does this import torch."""
    if (driver := _driver_version()) is None:
        return None
    obstacle = _obstacle(driver)
    return f"cannot be used: {obstacle}" if obstacle else f"for CUDA {driver}"


def _driver_version() -> str | None:
    """The newest CUDA that the driver supports. Asking initializes nothing."""
    number = ctypes.c_int()
    try:
        ctypes.CDLL(_DRIVER).cuDriverGetVersion(ctypes.byref(number))
    except OSError:
        return None
    return f"{number.value // 1000}.{number.value % 1000 // 10}" if number.value else None


def _obstacle(driver: str | None) -> str | None:
    """Why torch cannot work with a driver. One driver serves every minor release of its CUDA."""
    import torch

    if not (needed := torch.version.cuda):
        return f"this build of torch is for {'ROCm' if torch.version.hip else 'CPUs'}"
    if driver is None:
        return (
            f"NVIDIA's driver ({_DRIVER}) is not on the library path; install it, "
            "or in a container ask for a GPU"
        )
    major, needed_major = (int(version.partition(".")[0]) for version in (driver, needed))
    if major < needed_major:
        return (
            f"NVIDIA's driver is too old, since it supports CUDA {driver} and this torch is built "
            f"for CUDA {needed}; upgrade the driver, or install a torch for CUDA {major}"
        )
    return None


def capability_of(index: int) -> int | None:
    """NVIDIA's, as in 90 for 9.0. AMD's GPUs have none."""
    import torch

    major, minor = torch.cuda.get_device_capability(index)
    return None if torch.version.hip else 10 * major + minor


@functools.cache
def find_gpus() -> tuple[GpuInfo, ...]:
    """At least one GPU, with the memory that was free at the first call. Raises `SetupError`.

    A child process looks for them, so that the caller takes none of their memory.
    """
    command = [sys.executable, "-P", "-m", __name__]
    try:
        child = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired as error:
        raise SetupError(f"the GPUs did not answer within {_TIMEOUT_SECONDS} s") from error
    if child.returncode:
        cause = child.stderr.strip().rpartition("\n")[2] or f"status {child.returncode}"
        raise SetupError(f"--device cuda could not look for GPUs: {cause}")
    answer = json.loads(child.stdout.splitlines()[-1])
    if isinstance(answer, str):
        raise SetupError(answer)
    require_triton()
    return tuple(GpuInfo(**gpu) for gpu in answer)


def _list_gpus() -> list[GpuInfo]:
    import torch

    gpus = []
    for index in range(max(torch.cuda.device_count(), 1)):
        require_gpu(index)
        free_bytes, total_bytes = torch.cuda.mem_get_info(index)
        gpus.append(GpuInfo(index, torch.cuda.get_device_name(index), total_bytes, free_bytes))
    return gpus


def split_floats(heads: int, head_dim: int) -> int:
    """The size of one row's attention output before its splits are merged."""
    return heads * ATTENTION_SPLITS * (head_dim + 2)


def extra_row_floats(stack: Stack, hidden: int, ranks: int) -> int:
    """The buffers that one row of a pass needs on a GPU, beyond those that it needs on a CPU."""
    mixers = {layer.mixer for layer in stack.layers}
    splits = sum(
        split_floats(-(-mixer.heads // ranks), mixer.head_dim)
        for mixer in mixers
        if isinstance(mixer, AttentionConfig)
    )
    # A gather's buffers grow by doubling, and earlier graphs keep the smaller ones.
    return splits + (3 * stack.row_floats(hidden) if ranks > 1 else 0)


if __name__ == "__main__":
    try:
        print(json.dumps([asdict(gpu) for gpu in _list_gpus()]))
    except SetupError as refusal:
        print(json.dumps(str(refusal)))
