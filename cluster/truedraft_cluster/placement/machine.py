"""What this process may use of the machine."""

import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

from truedraft_cluster.placement.cgroup import memory_limits


@dataclass(frozen=True)
class Machine:
    cpu_name: str
    cores: tuple[int, ...]
    """The allowed logical CPUs."""
    physical_cores: tuple[int, ...]
    """The first allowed logical CPU of each physical core."""
    numa_nodes: tuple[tuple[int, ...], ...]
    """`cores`, grouped by node."""
    memory_total_bytes: int
    memory_available_bytes: int


def inspect_machine() -> Machine:
    return read_machine(Path("/"), os.sched_getaffinity(0))


def read_machine(root: Path, allowed: set[int]) -> Machine:
    """Reads the /proc and /sys under `root`. Sandboxes may lack the topology, or part of it."""
    system = root / "sys/devices/system"
    cores = tuple(sorted(allowed))
    meminfo = (root / "proc/meminfo").read_text()
    limits = memory_limits(root)
    return Machine(
        cpu_name=_cpu_name(root / "proc/cpuinfo"),
        cores=cores,
        physical_cores=tuple(core for core in cores if _first_sibling(system, core, allowed)),
        numa_nodes=_numa_nodes(system, allowed),
        memory_total_bytes=min(
            [_meminfo_bytes(meminfo, "MemTotal"), *(limit.total_bytes for limit in limits)]
        ),
        memory_available_bytes=min(
            [_meminfo_bytes(meminfo, "MemAvailable"), *(limit.available_bytes for limit in limits)]
        ),
    )


def _cpu_name(cpuinfo: Path) -> str:
    match = re.search(r"^model name\s*:\s*(.+)$", cpuinfo.read_text(), re.MULTILINE)
    return match[1].strip() if match else platform.machine()


def _meminfo_bytes(meminfo: str, key: str) -> int:
    return int(meminfo.partition(f"{key}:")[2].split()[0]) * 1024


def _first_sibling(system: Path, core: int, allowed: set[int]) -> bool:
    siblings = _read_cpu_list(system / f"cpu/cpu{core}/topology/thread_siblings_list")
    return core == min(siblings & allowed, default=core)


def _numa_nodes(system: Path, allowed: set[int]) -> tuple[tuple[int, ...], ...]:
    nodes = [_read_cpu_list(path) & allowed for path in system.glob("node/node*/cpulist")]
    nodes.append(allowed.difference(*nodes))
    return tuple(sorted(tuple(sorted(node)) for node in nodes if node))


def _read_cpu_list(path: Path) -> set[int]:
    """Parses the kernel's form, such as `0-3,8`."""
    text = path.read_text() if path.exists() else ""
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1)}
