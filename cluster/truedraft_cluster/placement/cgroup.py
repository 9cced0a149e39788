"""The memory limits of this process's control groups, version 1 or 2."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class MemoryLimit:
    total_bytes: int
    available_bytes: int


@dataclass(frozen=True)
class _Layout:
    mount: str
    limit_file: str
    usage_file: str
    page_cache_keys: tuple[str, ...]


_V2 = _Layout("sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file"))
_V1 = _Layout(
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


def memory_limits(root: Path) -> list[MemoryLimit]:
    """The limits on this process's group and on those above it. All of them apply."""
    membership = root / "proc/self/cgroup"
    limits = []
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        layout = _V1 if controllers else _V2
        group = Path(name.lstrip("/"))
        for ancestor in (group, *group.parents):
            if limit := _read_limit(root / layout.mount / ancestor, layout):
                limits.append(limit)
    return limits


def _read_limit(folder: Path, layout: _Layout) -> MemoryLimit | None:
    try:
        total = int((folder / layout.limit_file).read_text())
        usage = int((folder / layout.usage_file).read_text())
    except (OSError, ValueError):  # a group that a container cannot see, or a limit of "max"
        return None
    stat = folder / "memory.stat"
    counters = [line.split() for line in stat.read_text().splitlines()] if stat.exists() else []
    # Usage includes cached files, such as weights just downloaded, which the kernel can drop.
    page_cache = sum(int(value) for key, value in counters if key in layout.page_cache_keys)
    return MemoryLimit(total, max(0, total - usage + page_cache))
