"""What holds for every plan, on random machines."""

import random
from collections import Counter, defaultdict

import pytest

from tests.support.machines import GIB, plan_on
from truedraft_cluster.placement.machine import Machine, NumaNode
from truedraft_workers.utils.startup import SetupError


def random_machine(rng):
    ids = sorted(rng.sample(range(12), rng.choice([1, 1, 2, 3, 4, 8])))
    cpus, nodes, physical = rng.sample(range(400), 400), [], []
    hyperthreads = rng.choice([1, 2])
    for node in ids:
        count = rng.choice([1, 2, 7, 8, 8, 8, 24])
        own = [cpus.pop() for _ in range(count * hyperthreads)]
        physical += own[:count]
        nodes.append(NumaNode(node, tuple(sorted(own)), rng.choice([0, 3, 16, 64, 64]) * GIB))
    cores = tuple(sorted(core for node in nodes for core in node.cores))
    memory = sum(node.available_bytes for node in nodes) + 8 * GIB
    quota = rng.choice([None, None, None, 0.5, 2.5, 12, 500])
    return Machine("cpu", cores, tuple(sorted(physical)), tuple(nodes), memory, memory, quota)


def check_cores(machine, ranks, threads):
    used = [core for cores in ranks for core in cores.ids]
    assert all(set(cores.ids) <= set(cores.affinity) <= set(machine.cores) for cores in ranks)
    assert len({len(cores.ids) for cores in ranks}) == 1 and used
    if threads:
        assert len(used) == threads * len(ranks)
    else:
        assert len(used) <= max(len(ranks), machine.compute_cores)
    if len(used) <= len(machine.cores):
        reach = [core for cores in ranks for core in cores.affinity]
        assert len(set(reach)) == len(reach)
    if len(used) > min(len(machine.cores), machine.cpu_quota or len(used)):
        assert all(cores.shared for cores in ranks)
    if len(used) <= len(machine.physical_cores) and not ranks[0].roam:
        assert set(used) <= set(machine.physical_cores)
    if not threads and len(machine.numa_nodes) < len(ranks) <= len(machine.cores):
        for cores in ranks:
            assert any(set(cores.affinity) <= set(node.cores) for node in machine.numa_nodes)


def check_memory(machine, ranks, spec):
    memory, limits, bound = spec.memory, spec.limits, Counter()
    for index, cores in ranks:
        near = {node.id for node in machine.numa_nodes if set(node.cores) & set(cores.affinity)}
        assert set(cores.memory_nodes) in (set(), near)
        for node in cores.memory_nodes:
            bound[node] += memory.full([index], limits) // len(near)
    assert all(bound[node.id] <= node.available_bytes for node in machine.numa_nodes)
    indices = [index for index, _ in ranks]
    total = memory.runtime(indices) + memory.full(indices, limits)
    if limits.round_drafts == limits.widest:
        total -= memory.buffers(indices, limits)
    assert total <= machine.memory_available_bytes


@pytest.mark.parametrize("seed", range(3))
def test_plans_respect_their_machines(seed):
    rng, planned = random.Random(seed), 0
    for _ in range(120):
        machines = [random_machine(rng) for _ in range(rng.choice([1, 1, 2, 3, 5]))]
        tp, threads = rng.choice([None, None, 1, 2, 3, 8]), rng.choice([None, None, None, 1, 5])
        replicas = rng.choice([1, 1, 2, 3, 6])
        try:
            specs = plan_on(*machines, tp=tp, replicas=replicas, threads=threads)
        except SetupError as error:
            assert str(error).startswith("not enough memory")
            continue
        planned += 1
        first, by_host = specs[0], defaultdict(list)
        assert len(specs) == replicas and first.options.tp == (tp or first.options.tp)
        for each in specs:
            assert (each.limits, len(each.rank_cores)) == (first.limits, first.options.tp)
            assert list(each.rank_hosts) == sorted(each.rank_hosts)
            assert set(each.rank_hosts) == set(range(len(each.hosts)))
            assert len(each.hosts) == 1 or replicas < len(machines)
            assert each.moved(each.hosts) == each
            for index, (host, cores) in enumerate(
                zip(each.rank_hosts, each.rank_cores, strict=True)
            ):
                by_host[int(each.hosts[host].id[-1])].append((index, cores))
        for host, ranks in by_host.items():
            check_cores(machines[host], [cores for _, cores in ranks], threads)
            check_memory(machines[host], ranks, first)
    assert planned > 60
