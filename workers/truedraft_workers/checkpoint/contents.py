"""Tells whether two copies of a checkpoint hold the same, however it is spread over files."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor

from truedraft_workers.checkpoint.tensors import tensor_digest, total_bytes
from truedraft_workers.checkpoint.types import Checkpoint
from truedraft_workers.errors import SetupError
from truedraft_workers.progress import Progress, no_progress

_MAX_THREADS = 16


def digests(checkpoint: Checkpoint, progress: Progress = no_progress) -> dict[str, str]:
    """One for the config, and one for each tensor that covers all its bytes."""
    tensors = checkpoint.tensors
    config = repr((checkpoint.config, checkpoint.drafter))
    found = {"config.json": hashlib.sha256(config.encode()).hexdigest()}
    done = 0
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_THREADS)) as pool:
        hashes = {name: pool.submit(tensor_digest, tensors[name]) for name in tensors}
        for name, info in sorted(tensors.items()):
            try:
                found[name] = f"{info.dtype} {info.shape} {hashes[name].result().hex()}"
            except (OSError, LookupError, ValueError) as error:
                raise SetupError(f"cannot read {name} from {info.file}: {error}") from error
            done += total_bytes({name: info})
            progress(f"Comparing {checkpoint.name}", done, checkpoint.weight_bytes)
    return found


def stamp(checkpoint: Checkpoint) -> str:
    """Changes whenever `digests` could, until the machine restarts. It reads no weights."""
    marks: list[object] = [checkpoint.config, checkpoint.drafter]
    tensors = checkpoint.tensors.values()
    scales = [info.scales.tensor for info in tensors if info.scales]
    for file in sorted({info.file for info in (*tensors, *scales)}):
        try:
            status = file.stat()
        except OSError as error:
            raise SetupError(f"cannot read {file}: {error.strerror}") from error
        marks += [status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns]
    return hashlib.sha256(repr(marks).encode()).hexdigest()
