"""Machines and models that exist only on paper, for planning."""

from pathlib import Path

from truedraft_cluster.config import EngineOptions
from truedraft_cluster.placement.checks import check_options
from truedraft_cluster.placement.machine import Host, Machine, NumaNode, read_machine
from truedraft_cluster.placement.planner import plan_replicas
from truedraft_workers.config.checkpoint import Checkpoint, DecoderConfig, TensorInfo

GB = 10**9
GIB = 2**30
CONFIG = DecoderConfig("llama", 1000, 896, 2048, 32, 14, 2, 64, 8192, 1e-5, 1e4)


def checkpoint(name, config, weight_bytes):
    """In bf16, with a quarter of its weights in the vocabulary."""
    depth = weight_bytes // 2 // 4000
    shapes = {"lm_head.weight": (1000, depth), "layers.weight": (3000, depth)}
    tensors = {key: TensorInfo(Path(name), "BF16", shape) for key, shape in shapes.items()}
    return Checkpoint(name, Path(name), config, tensors, weight_bytes)


TARGET = checkpoint("big", CONFIG, 4 * GB)


def machine_of(*node_cores, node_gib=64, hyperthreads=True, quota=None):
    """Nodes with these numbers of physical cores. As in Linux, hyperthreads are numbered last."""
    physical, nodes, first = sum(node_cores), [], 0
    for node, count in enumerate(node_cores):
        cores = [*range(first, first + count)]
        cores += [core + physical for core in cores] if hyperthreads else []
        nodes.append(NumaNode(node, tuple(cores), int(node_gib * GIB)))
        first += count
    memory = sum(node.available_bytes for node in nodes)
    cores = tuple(range(physical * (2 if hyperthreads else 1)))
    return Machine("cpu", cores, cores[:physical], tuple(nodes), memory, memory, quota)


def read_files(root, files, allowed):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    return read_machine(root, set(allowed))


def system_files(node_ids=(0, 1, 2, 3), cores=32, node_gib=128):
    """The /proc and /sys of a machine with two hyperthreads a core. By default it has 128 cores."""
    system, physical = "sys/devices/system", cores * len(node_ids)
    kib = node_gib * 2**20
    total = kib * len(node_ids)
    files = {
        "proc/cpuinfo": "processor\t: 0\nmodel name\t: Test CPU\n",
        "proc/meminfo": f"MemTotal: {total} kB\nMemFree: 1 kB\nMemAvailable: {total} kB\n",
    }
    for cpu in range(2 * physical):
        siblings = f"{cpu % physical},{cpu % physical + physical}\n"
        files[f"{system}/cpu/cpu{cpu}/topology/thread_siblings_list"] = siblings
    for place, node in enumerate(node_ids):
        first, last = place * cores, (place + 1) * cores - 1
        folder = f"{system}/node/node{node}"
        files[f"{folder}/cpulist"] = f"{first}-{last},{first + physical}-{last + physical}\n"
        files[f"{folder}/meminfo"] = node_meminfo(node, kib)
    return files


def node_meminfo(node, kib):
    """Half of it is cached files."""
    sizes = {"MemTotal": kib, "MemFree": kib // 2, "Active(file)": kib // 4}
    sizes["Inactive(file)"] = kib // 4
    return "".join(f"Node {node} {key}: {size:10} kB\n" for key, size in sizes.items())


def hosts_of(*machines, target=TARGET, draft=None):
    return [
        Host(f"node-{index}", f"192.0.2.{index}", machine, target, draft)
        for index, machine in enumerate(machines)
    ]


def plan_on(*machines, target=TARGET, draft=None, **options):
    options = EngineOptions(target.name, draft=draft and draft.name, **options)
    if len(machines) == 1:
        check_options(options)
    return plan_replicas(options, hosts_of(*machines, target=target, draft=draft), None)
