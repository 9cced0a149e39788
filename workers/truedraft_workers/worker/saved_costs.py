"""Keeps the warm-up's timings between starts. They steer speed alone, and never change a bit."""

import json
import platform
import re
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from truedraft_workers import _native
from truedraft_workers.config.checkpoint import Stamp
from truedraft_workers.loader.fingerprint import digest_of
from truedraft_workers.ops.interface import Ops
from truedraft_workers.protocol.cost_model import Curve, ExpertCounts, PassCosts
from truedraft_workers.utils.files import user_cache, write_atomically

_FOLDER = "costs-v1"
# A cache folder may be shared by unlike machines. Arm's CPUs have a part number, and no name.
_CPU_MODEL = re.compile(r"^(?:model name|model|CPU part)\s*:.*$", re.MULTILINE)


def key_of(ops: Ops, *work: object) -> str:
    """Covers the `work` that is timed, this build of the kernels, and where and how they run."""
    cpu = platform.machine(), sorted(set(_CPU_MODEL.findall(Path("/proc/cpuinfo").read_text())))
    kernels = Stamp.of(Path(_native.__file__)), ops.kernel_set, ops.matmul_kind
    group = type(ops.comm).__name__, ops.comm.size, ops.comm.index
    return digest_of([work, cpu, kernels, group, ops.cores])


def load(key: str) -> PassCosts | None:
    """None if there are none, or if their file is damaged."""
    with suppress(OSError, RuntimeError, TypeError, ValueError):
        checksum, saved = json.loads((user_cache() / _FOLDER / key).read_bytes())
        if checksum == digest_of([key, saved]):
            verify, experts = saved["verify"], saved["experts"]
            saved["verify"] = Curve(tuple(verify["rows"]), tuple(verify["seconds"]))
            saved["experts"] = experts and ExpertCounts(tuple(experts["active"]), experts["total"])
            return PassCosts(**saved)
    return None


def save(key: str, costs: PassCosts) -> None:
    """Takes the target's costs alone. Without a cache that it can write to, it does nothing."""
    saved = asdict(costs)
    with suppress(OSError, RuntimeError):
        (folder := user_cache() / _FOLDER).mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(folder / key, json.dumps([digest_of([key, saved]), saved]).encode())
