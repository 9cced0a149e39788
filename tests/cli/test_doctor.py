import re

import pytest

from truedraft_cli.commands.doctor import describe_huge_pages, format_ranges
from truedraft_workers.ops import kernel_sets


def test_doctor_describes_this_machine(truedraft, monkeypatch):
    monkeypatch.delenv("TRUEDRAFT_ISA", raising=False)
    result = truedraft("doctor")
    facts = dict(re.split(r"  +", line, maxsplit=1) for line in result.stdout.splitlines())
    assert result.status == 0
    assert facts["Kernel set"].split()[0] == kernel_sets.available()[0]
    assert {"Cores", "NUMA nodes", "Memory", "Transparent huge pages"} <= facts.keys()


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
