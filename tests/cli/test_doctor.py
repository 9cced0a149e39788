import re
from dataclasses import replace

import pytest

from tests.support.machines import GIB, machine_of
from tests.support.tiny import save_tiny, save_tiny_dflash
from truedraft_cli.commands import doctor as command
from truedraft_cli.commands.doctor import describe_huge_pages
from truedraft_cluster.placement.machine import format_ranges
from truedraft_workers.ops import kernel_sets


def facts_of(result):
    return dict(re.split(r"  +", line, maxsplit=1) for line in result.stdout.splitlines() if line)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"))


@pytest.fixture
def doctor(truedraft, monkeypatch, model):
    def run(machine, *flags):
        monkeypatch.setattr(command, "inspect_machine", lambda: machine)
        return truedraft("doctor", "--model", model, *flags)

    monkeypatch.delenv("SGLANG_CPU_OMP_THREADS_BIND", raising=False)
    return run


def test_doctor_describes_this_machine(truedraft, monkeypatch):
    monkeypatch.delenv("TRUEDRAFT_ISA", raising=False)
    result = truedraft("doctor")
    facts = facts_of(result)
    assert result.status == 0
    assert facts["Kernel set"].split()[0] == kernel_sets.available()[0]
    assert {"Cores", "NUMA nodes", "Memory", "Transparent huge pages"} <= facts.keys()
    assert {"Physical cores", "Cgroup CPU quota", "Cgroup memory limit"} <= facts.keys()
    assert "Plan" not in facts


def test_doctor_shows_the_plan_and_its_memory(doctor):
    result = doctor(machine_of(32, 32, 32, 32), "--tp", "auto", "--replicas", 2)
    expected = {
        "Physical cores": "128 (0-127)",
        "Plan": "--tp 2 --replicas 2",
        "Replica 0, rank 0": "32 threads on CPUs 0-31, memory on node 0",
        "Replica 1, rank 1": "32 threads on CPUs 96-127, memory on node 3",
        "Transport": "shm",
        "KV cache for a token": "0.5 KiB",  # Keys and values of 4 layers x 2 heads x 16 x 2 bytes.
        "KV cache": "32.0 MiB a replica, for 65536 tokens",
        "Context length": "1024 tokens",
    }
    assert result.status == 0
    assert expected.items() <= facts_of(result).items()
    assert {"Weights", "Buffers", "Memory needed"} <= facts_of(result).keys()


def test_doctor_plans_for_hosts_like_this_one_and_their_quota(doctor):
    machine = replace(machine_of(8, 8, quota=4.5), memory_limit_bytes=128 * GIB)
    facts = facts_of(doctor(machine, "--tp", "auto", "--hosts", 2))
    assert (facts["Cgroup CPU quota"], facts["Cgroup memory limit"]) == ("4.5 cores", "128.0 GiB")
    assert (facts["Plan"], facts["Transport"]) == ("--tp 4 --replicas 1", "shm+gloo")
    assert facts["Replica 0, rank 3"] == (
        "host 1, 2 threads anywhere on CPUs 8-15,24-31 (waits sleep), memory on node 1"
    )


def test_doctor_says_that_a_pair_fits_or_why_not(doctor, model, tmp_path):
    facts = facts_of(doctor(machine_of(4), "--draft", save_tiny_dflash(tmp_path / "fits", model)))
    kind = "a DFlash drafter, on hidden states 1 3, up to 16 drafts a round"
    assert facts["Kind of drafter"] == kind and facts["Pair"].startswith("fits")

    stranger = save_tiny_dflash(tmp_path / "stranger", model, num_target_layers=6)
    result = doctor(machine_of(4), "--draft", stranger)
    assert result.status == 1 and "Pair" not in facts_of(result)
    assert result.errors[-1].endswith("it needs a target with layer count 6, not 4")
    assert "hold none" in doctor(machine_of(4), "--draft", "mtp").errors[-1]


def test_doctor_follows_sglangs_variable(doctor, monkeypatch):
    monkeypatch.setenv("SGLANG_CPU_OMP_THREADS_BIND", "0-1|2|5-7")
    facts = facts_of(doctor(machine_of(8), "--tp", "auto"))
    assert facts["Replica 0, rank 2"] == "3 threads on CPUs 5-7, memory not bound"
    assert facts_of(doctor(machine_of(8), "--tp", 6, "--hosts", 2))["Transport"] == "shm+gloo"


def test_doctor_says_how_much_is_lacking_after_what_it_knows(doctor):
    result = doctor(machine_of(4, node_gib=1), "--tp", 2)
    assert result.status == 1
    assert result.errors[-1].endswith("1.1 GB is available on this host, 0.4 GB too little")
    assert facts_of(result)["Replica 0, rank 1"] == "2 threads on CPUs 2-3"
    assert {"Weights", "KV cache for a token"} <= facts_of(result).keys()


@pytest.mark.parametrize("flag", ["--tp", "--replicas"])
def test_options_without_a_model_are_refused(truedraft, flag):
    result = truedraft("doctor", flag, 2)
    assert result.status == 1
    assert result.errors == [f"error: a plan with {flag} needs a model: give --model"]


def test_doctor_follows_a_forced_kernel_set(truedraft, monkeypatch):
    monkeypatch.setenv("TRUEDRAFT_ISA", "portable")
    assert "portable, set by TRUEDRAFT_ISA" in truedraft("doctor").stdout
    monkeypatch.setenv("TRUEDRAFT_ISA", "abacus")
    result = truedraft("doctor")
    assert result.status == 1 and "abacus" in result.errors[0]


def test_cores_are_written_as_ranges():
    assert format_ranges([8, 0, 1, 2, 10, 11]) == "0-2,8,10-11"


@pytest.mark.parametrize(
    ("setting", "description"),
    [
        ("always [madvise] never\n", "madvise"),
        ("always madvise [never]\n", "never (weights are read more slowly)"),
        (None, "unavailable (weights are read more slowly)"),
    ],
)
def test_huge_pages(tmp_path, setting, description):
    path = tmp_path / "enabled"
    if setting is not None:
        path.write_text(setting)
    assert describe_huge_pages(path) == description
