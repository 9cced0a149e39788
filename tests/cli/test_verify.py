"""`doctor --verify`, on a tiny stand-in."""

import pytest

from tests.cli.test_doctor import facts_of
from tests.support.server import run_truedraft
from truedraft_workers.ops import kernel_sets
from truedraft_workers.ops.cpu import probes
from truedraft_workers.ops.cpu.ops import CpuOps
from truedraft_workers.selftest import harness
from truedraft_workers.selftest.run import CHECKS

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
