import os

import pytest

from truedraft_cluster.placement.machine import inspect_machine, read_machine

GIB = 2**30
HOST = {
    "proc/cpuinfo": "processor\t: 0\nmodel name\t: Test CPU\n",
    "proc/meminfo": f"MemTotal: {512 * 2**20} kB\nMemFree: 1 kB\nMemAvailable: {500 * 2**20} kB\n",
}


def read(root, files, allowed=(0,)):
    for name, text in (HOST | files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    return read_machine(root, set(allowed))


def test_this_machine_is_read():
    machine = inspect_machine()
    assert set(machine.cores) == os.sched_getaffinity(0)
    assert sorted(sum(machine.numa_nodes, ())) == list(machine.cores)
    assert 0 < machine.memory_available_bytes <= machine.memory_total_bytes


def test_topology_is_cut_to_the_allowed_cpus(tmp_path):
    system = "sys/devices/system"
    files = {
        f"{system}/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}\n"
        for cpu in range(16)
    }
    files |= {f"{system}/node/node0/cpulist": "0-3,8-11\n", f"{system}/node/node2/cpulist": "\n"}
    files |= {f"{system}/node/node1/cpulist": "4-7,12-15\n"}
    machine = read(tmp_path, files, allowed=[2, 3, 4, 10, 12, 13])
    assert machine.cpu_name == "Test CPU"
    assert machine.physical_cores == (2, 3, 4, 13)
    assert machine.numa_nodes == ((2, 3, 10), (4, 12, 13))


def test_a_sandbox_without_topology_or_cgroups_is_one_node(tmp_path):
    machine = read(tmp_path, {}, allowed=[0, 1])
    assert (machine.physical_cores, machine.numa_nodes) == ((0, 1), ((0, 1),))
    assert (machine.memory_total_bytes, machine.memory_available_bytes) == (512 * GIB, 500 * GIB)


VERSION_2_LIMIT_ON_THE_PARENT = {
    "proc/self/cgroup": "0::/pod/box\n",
    "sys/fs/cgroup/pod/box/memory.max": "max\n",
    "sys/fs/cgroup/pod/box/memory.current": GIB,
    "sys/fs/cgroup/pod/memory.max": 4 * GIB,
    "sys/fs/cgroup/pod/memory.current": 3 * GIB,
    "sys/fs/cgroup/pod/memory.stat": f"anon {GIB}\nactive_file {GIB}\ninactive_file {GIB}\n",
}
VERSION_1_MOUNTED_AT_THE_CONTAINER = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n0::/\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 4 * GIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 3 * GIB,
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 5\ntotal_inactive_file {2 * GIB}\n",
}


@pytest.mark.parametrize(
    "files", [VERSION_2_LIMIT_ON_THE_PARENT, VERSION_1_MOUNTED_AT_THE_CONTAINER]
)
def test_a_cgroup_limits_memory_and_its_page_cache_counts_as_free(tmp_path, files):
    machine = read(tmp_path, files)
    assert (machine.memory_total_bytes, machine.memory_available_bytes) == (4 * GIB, 3 * GIB)
