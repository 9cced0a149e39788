"""Reads the cores, NUMA nodes and memory that this process may use, within its cgroup limits."""

import os
import platform
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from truedraft_workers.config.checkpoint import Checkpoint

_FREEABLE = ("MemFree", "Active(file)", "Inactive(file)")


@dataclass(frozen=True)
class NumaNode:
    id: int | None
    """None for the CPUs that the kernel lists under no node."""
    cores: tuple[int, ...]
    """Its allowed logical CPUs."""
    available_bytes: int = 0
    """Zero if it has no memory, or none that this process may use."""


@dataclass(frozen=True)
class Machine:
    cpu_name: str
    cores: tuple[int, ...]
    """The allowed logical CPUs."""
    physical_cores: tuple[int, ...]
    """The first allowed logical CPU of each physical core."""
    numa_nodes: tuple[NumaNode, ...]
    """The nodes that have an allowed CPU."""
    memory_total_bytes: int
    memory_available_bytes: int
    cpu_quota: float | None = None
    """The processor time that the cgroup allows, in cores."""
    memory_limit_bytes: int | None = None
    """The cgroup's limit, which the total and available memory already respect."""

    @property
    def compute_cores(self) -> int:
        """How many compute threads can run without waiting for each other."""
        physical = len(self.physical_cores)
        return physical if self.cpu_quota is None else max(1, min(physical, int(self.cpu_quota)))


@dataclass(frozen=True)
class Host:
    """A machine that ranks can run on, with its copies of the checkpoints."""

    id: str
    """The id of its Ray node, which is empty for this machine before Ray has started."""
    address: str
    machine: Machine
    target: Checkpoint
    """The checkpoint as that host opened it, so its paths are valid only there."""
    draft: Checkpoint | None
    gpu: int | None = None
    """Set if this stands for one GPU while memory is planned. The memory is then that GPU's."""

    @property
    def name(self) -> str:
        if self.gpu is not None:
            return f"GPU {self.gpu}"
        return "this host" if self.address in ("", "127.0.0.1") else f"host {self.address}"


def inspect_machine() -> Machine:
    return read_machine(Path("/"), os.sched_getaffinity(0))


def read_machine(root: Path, allowed: set[int]) -> Machine:
    """Reads the /proc and /sys under `root`. Sandboxes may lack the topology, or part of it."""
    system = root / "sys/devices/system"
    cores = tuple(sorted(allowed))
    meminfo = (root / "proc/meminfo").read_text()
    total, available = _bytes_of(meminfo, "MemTotal"), _bytes_of(meminfo, "MemAvailable")
    limits = [limit for limit in _memory_limits(root) if limit.total_bytes < total]
    folders = {int(path.name[4:]): path for path in sorted(system.glob("node/node[0-9]*"))}
    memories = {node: _read(folder / "meminfo") for node, folder in folders.items()}
    permitted = _permitted_memories(memories, _read(root / "proc/self/status"))
    if permitted and len(permitted) < len(memories) and all(permitted.values()):
        total = min(total, sum(_bytes_of(text, "MemTotal") for text in permitted.values()))
        available = min(available, sum(map(_freeable_bytes, permitted.values())))
    return Machine(
        cpu_name=_cpu_name(root / "proc/cpuinfo"),
        cores=cores,
        physical_cores=tuple(core for core in cores if _first_sibling(system, core, allowed)),
        numa_nodes=_numa_nodes(folders, allowed, permitted),
        memory_total_bytes=min([total, *(limit.total_bytes for limit in limits)]),
        memory_available_bytes=min([available, *(limit.available_bytes for limit in limits)]),
        cpu_quota=_cpu_quota(root),
        memory_limit_bytes=min((limit.total_bytes for limit in limits), default=None),
    )


def format_ranges(ids: Iterable[int]) -> str:
    runs = groupby(enumerate(sorted(set(ids))), key=lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)


def _parse_ranges(text: str) -> set[int]:
    """Parses a list such as `0-3,8`. It is for the kernel's own text, so it checks nothing."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1)}


def _cpu_name(cpuinfo: Path) -> str:
    match = re.search(r"^model name\s*:\s*(.+)$", cpuinfo.read_text(), re.MULTILINE)
    return match[1].strip() if match else platform.machine()


def _bytes_of(meminfo: str, key: str) -> int:
    match = re.search(rf"(?:^|\s){re.escape(key)}:\s*(\d+)", meminfo)
    return int(match[1]) * 1024 if match else 0


def _freeable_bytes(node_meminfo: str) -> int:
    """A node has no MemAvailable of its own."""
    return sum(_bytes_of(node_meminfo, key) for key in _FREEABLE)


def _permitted_memories(memories: dict[int, str], status: str) -> dict[int, str]:
    match = re.search(r"^Mems_allowed_list:(.*)$", status, re.MULTILINE)
    permitted = _parse_ranges(match[1]) if match else set(memories)
    return {node: meminfo for node, meminfo in memories.items() if node in permitted}


def _first_sibling(system: Path, core: int, allowed: set[int]) -> bool:
    siblings = _parse_ranges(_read(system / f"cpu/cpu{core}/topology/thread_siblings_list"))
    return core == min(siblings & allowed, default=core)


def _numa_nodes(
    folders: dict[int, Path], allowed: set[int], memories: dict[int, str]
) -> tuple[NumaNode, ...]:
    nodes = [
        NumaNode(
            node,
            tuple(sorted(_parse_ranges(_read(folder / "cpulist")) & allowed)),
            _freeable_bytes(memories.get(node, "")),
        )
        for node, folder in sorted(folders.items())
    ]
    nodes.append(NumaNode(None, tuple(sorted(allowed.difference(*(n.cores for n in nodes))))))
    return tuple(node for node in nodes if node.cores)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


@dataclass(frozen=True)
class _MemoryLimit:
    total_bytes: int
    available_bytes: int


@dataclass(frozen=True)
class _CgroupFiles:
    """The files of a cgroup, which differ between versions 1 and 2."""

    limit_file: str
    usage_file: str
    page_cache_keys: tuple[str, ...]
    quota_files: tuple[str, ...]
    """Together they hold a quota and then its period."""


_V2 = _CgroupFiles("memory.max", "memory.current", ("active_file", "inactive_file"), ("cpu.max",))
_V1 = _CgroupFiles(
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
    ("cpu.cfs_quota_us", "cpu.cfs_period_us"),
)


def _memory_limits(root: Path) -> list[_MemoryLimit]:
    """The limits on this process's group and on those above it. All of them apply."""
    limits = (_read_limit(folder, files) for folder, files in _cgroups(root, "memory"))
    return [limit for limit in limits if limit]


def _cpu_quota(root: Path) -> float | None:
    """The tightest quota on this process's group and on those above it, in cores."""
    quotas = (_read_quota(folder, files) for folder, files in _cgroups(root, "cpu"))
    return min((quota for quota in quotas if quota), default=None)


def _cgroups(root: Path, controller: str) -> Iterator[tuple[Path, _CgroupFiles]]:
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        group = Path(name.lstrip("/"))
        # Version 1 mounts `cpu,cpuacct` under that name, or under `cpu`, or under both.
        for mount in {controllers, controller} if controllers else {""}:
            for ancestor in (group, *group.parents):
                yield root / "sys/fs/cgroup" / mount / ancestor, _V1 if controllers else _V2


def _read_limit(folder: Path, files: _CgroupFiles) -> _MemoryLimit | None:
    try:
        total = int((folder / files.limit_file).read_text())
        usage = int((folder / files.usage_file).read_text())
    except (OSError, ValueError):  # a group that a container cannot see, or a limit of "max"
        return None
    stat = folder / "memory.stat"
    counters = [line.split() for line in stat.read_text().splitlines()] if stat.exists() else []
    # Usage includes cached files, such as weights just downloaded, which the kernel can drop.
    page_cache = sum(int(value) for key, value in counters if key in files.page_cache_keys)
    return _MemoryLimit(total, max(0, total - usage + page_cache))


def _read_quota(folder: Path, files: _CgroupFiles) -> float | None:
    try:
        text = " ".join((folder / name).read_text() for name in files.quota_files)
        quota, period = map(int, text.split())
    except (OSError, ValueError):  # a group that a container cannot see, or a quota of "max"
        return None
    return quota / period if quota > 0 else None
