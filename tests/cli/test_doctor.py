import re
from dataclasses import replace

import pytest

from tests.support.machines import GIB, machine_of
from tests.support.server import run_truedraft
from tests.support.tiny import save_tiny, save_tiny_dflash
from truedraft_cli.commands import doctor as command
from truedraft_cli.commands.doctor import describe_huge_pages
from truedraft_cluster.placement.machine import format_ranges
from truedraft_workers.models.registry import FAMILIES
from truedraft_workers.ops import kernel_sets
from truedraft_workers.ops.cpu import probes
from truedraft_workers.ops.cpu.ops import CpuOps
from truedraft_workers.selftest import harness
from truedraft_workers.selftest.run import CHECKS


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
    listed = re.findall(r"\w+", result.stdout.partition("Model families")[2])
    assert listed == sorted(FAMILIES)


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


ALL_PASS = f"{len(CHECKS)} of {len(CHECKS)} checks"


@pytest.fixture
def verify(truedraft, monkeypatch):
    monkeypatch.delenv("TRUEDRAFT_ISA", raising=False)
    monkeypatch.setattr(harness, "_LLAMA", harness._TINY)
    monkeypatch.setattr(probes, "measure_bandwidth", lambda cores: 2e10)
    monkeypatch.setattr(probes, "measure_peak", lambda cores: 3e11)
    return lambda *flags: truedraft("doctor", "--verify", "--threads", 1, *flags)


@pytest.mark.parametrize("kernel_set", kernel_sets.available()[:-1])
def test_each_kernel_set_of_this_cpu_passes_and_is_timed(verify, monkeypatch, kernel_set):
    monkeypatch.setenv("TRUEDRAFT_ISA", kernel_set)
    result = verify()
    facts = facts_of(result)
    assert result.status == 0
    assert facts["Verifying"] == f"the {kernel_set} kernel set, of class fma"
    assert facts["Ops"] == f"{ALL_PASS} give the bytes of the portable kernels"
    assert facts["Row independence"] == "holds"
    assert facts["Memory bandwidth"] == "20.0 GB/s"
    assert facts["Arithmetic peak"].startswith("300 GFLOP/s")
    assert "with 56.0 KiB of" in facts["Passes"]  # Six matrices of 64 by 64, and two of half that.
    assert facts["64 rows"].endswith("times one row")


def test_it_times_the_format_that_is_asked_for(verify):
    assert "with 29.8 KiB of" in facts_of(verify("--quantize", "int8"))["Passes"]


@pytest.mark.skipif(len(kernel_sets.available()) < 2, reason="there is only the reference")
def test_an_op_that_is_one_bit_off_is_named_and_nothing_is_timed(verify, monkeypatch):
    sound = CpuOps.soft_cap

    def spoilt(ops, x, multiplier, cap):
        sound(ops, x, multiplier * (1 if ops.kernel_set == "portable" else 1 + 2**-22), cap)

    monkeypatch.setattr(CpuOps, "soft_cap", spoilt)
    result = verify()
    facts = facts_of(result)
    assert (result.status, facts["Failed"], facts["Row independence"]) == (1, "soft_cap", "holds")
    assert "failed verification" in result.errors[-1] and "1 row" not in facts


def test_rows_that_depend_on_each_other_fail(verify, monkeypatch):
    sound = CpuOps.rms_norm

    def spoilt(ops, x, weight, eps, out, *others, **options):
        sound(ops, x, weight, eps, out, *others, **options)
        ops._program.call(lambda: out.used().mul_(1 + x.count.get() / 64))

    monkeypatch.setattr(CpuOps, "rms_norm", spoilt)
    result = verify()
    assert result.status == 1 and facts_of(result)["Ops"].startswith(ALL_PASS)
    assert "changed with the rows beside it" in facts_of(result)["Row independence"]


@pytest.mark.skipif(kernel_sets.amx_obstacle() is None, reason="this CPU has AMX")
def test_it_does_not_verify_other_kernels_in_place_of_amx(verify):
    result = verify("--numerics", "amx")
    assert result.status == 1 and result.errors[-1].startswith("error: AMX cannot be verified")


def test_options_of_a_plan_still_need_a_model(verify):
    assert verify("--tp", 2).errors == ["error: a plan with --tp needs a model: give --model"]


@pytest.mark.full
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("flags", [(), ("--device", "cuda")], ids=["cpu", "interpreter"])
def test_the_whole_command_passes(flags):
    result = run_truedraft("doctor", "--verify", *flags, env={"TRITON_INTERPRET": "1"})
    assert result.returncode == 0, result.stderr
    assert facts_of(result)["Ops"].startswith(ALL_PASS) and "64 rows" in facts_of(result)
