"""`--device cuda` on GPUs that exist only on paper."""

import pytest

from tests.support.machines import CONFIG as SMALL
from tests.support.machines import GB, checkpoint, machine_of, plan_on
from truedraft_cluster.config import ClusterOptions
from truedraft_cluster.placement import arrangement, checks
from truedraft_workers.ops.gpu.discovery import GpuInfo
from truedraft_workers.protocol.rank_config import Group
from truedraft_workers.utils.startup import SetupError

HOST = machine_of(16, node_gib=8)


@pytest.fixture
def plan(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.delenv("TRUEDRAFT_ISA", raising=False)

    def on_gpus(*free_gb, names="A" * 8, **options):
        found = [GpuInfo(n, names[n], 80 * GB, free * GB) for n, free in enumerate(free_gb)]
        for module in (checks, arrangement):
            monkeypatch.setattr(module, "find_gpus", lambda: tuple(found))
        return plan_on(HOST, device="cuda", **options)

    return on_gpus


def test_each_rank_has_a_gpu_of_its_own_and_auto_takes_all_that_divide(plan):
    replica_specs = plan(*[80] * 5, tp=None, replicas=2)
    assert [each.rank_gpus for each in replica_specs] == [(0, 1), (2, 3)]
    assert replica_specs[1].rank_spec(1, Group()).gpu == 3
    assert replica_specs[0].options.transport == "nccl"
    assert plan_on(HOST)[0].rank_spec(0, Group()).gpu is None


def test_the_fullest_gpu_sizes_the_cache_and_the_host_s_memory_does_not(plan):
    big = checkpoint("big", SMALL, 30 * GB)
    (roomy,), (tight,) = (plan(80, free, tp=2, target=big) for free in (80, 21))
    assert tight.limits.pages < roomy.limits.pages
    assert 17 * GB < tight.memory.full([1], tight.limits) < 20 * GB


def test_a_memory_fraction_is_of_the_gpu(plan):
    (replica_spec,) = plan(80, memory_fraction=0.5)
    memory = replica_spec.memory
    assert memory.weights([0]) + memory.cache([0], replica_spec.limits) == pytest.approx(
        40 * GB, 1e-4
    )


@pytest.mark.parametrize(
    ("free_gb", "options", "cause"),
    [
        ([80], {"tp": 2}, "needs 2 GPUs, one for each rank, and torch finds 1"),
        ([80], {"tp": None, "replicas": 2}, "needs 2 GPUs"),
        ([80, 80], {"tp": 2, "names": "AB"}, "different models, whose bits differ: A, B"),
        ([80, 3], {"tp": 2}, r"GPU 1 has 3.0 GB free, \S+ GB too little for 2.0 GB of weights"),
        ([80] * 2, {"tp": None, "cpu_bind": "0|1|2"}, "3 lists of CPUs, and the GPUs need 2 in"),
        ([8], {"kv_cache_tokens": 10**6}, "beside the weights on GPU 0"),
        ([80], {"numerics": "fma"}, "--numerics fma cannot go with --device cuda"),
        ([80], {"matmul": "vendor"}, "--matmul vendor cannot go with"),
        ([80, 80], {"tp": 2, "transport": "gloo"}, "--transport gloo cannot go with"),
        ([80], {"cluster": ClusterOptions(ray_head="here")}, "--ray-head cannot go with"),
        ([80], {"cluster": ClusterOptions(ray_address="a:1")}, "--ray-address cannot go with"),
        ([80], {"cluster": ClusterOptions(hosts=2)}, "--hosts 2 cannot go with"),
    ],
)
def test_what_cannot_be_honoured_is_refused(plan, free_gb, options, cause):
    with pytest.raises(SetupError, match=cause):
        plan(*free_gb, **options)


def test_a_cpu_s_kernel_set_is_refused(plan, monkeypatch):
    monkeypatch.setenv("TRUEDRAFT_ISA", "portable")
    with pytest.raises(SetupError, match="TRUEDRAFT_ISA=portable cannot go with --device cuda"):
        plan(80)
