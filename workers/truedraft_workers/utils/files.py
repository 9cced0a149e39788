"""Where this host keeps what can be made again, and how to write it while others read."""

import os
import secrets
from pathlib import Path


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "truedraft").absolute()


def write_atomically(path: Path, content: bytes) -> None:
    """Leaves a file that already has this content as it is."""
    if path.is_file() and path.read_bytes() == content:
        return
    partial = path.with_name(f".{path.name}.{secrets.token_hex(8)}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
