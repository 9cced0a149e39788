"""The benchmarks of the families, in tiny shapes."""

import re
import sys
from unittest import mock

import pytest

from benchmarks import families, long_context
from tests.support.ranks import some_cores
from tests.support.tiny_families import settings_of


def test_a_pass_is_timed_against_the_bytes_of_the_active_experts(tmp_path):
    config = {"model_type": "deepseek_v4", **settings_of("deepseek_v4", num_hash_layers=0)}
    shape = families.Shape(config, "F8_E4M3", "MXFP4")
    with mock.patch.object(families, "_ELEMENTS", 1 << 20):
        model = families.random_checkpoint("tiny", shape, families.save_source(tmp_path / "source"))
    with mock.patch.object(families, "bandwidth_meter", return_value=lambda: 1e9):
        report = families.measure(model, some_cores(1), [1, 9], context=40, repeats=2)
    idle_bytes = 4 * 5 * 3 * 64 * 96 * 17 // 32
    expected = model.weight_bytes - idle_bytes - 257 * 96 * 2
    assert families.bytes_to_read(model, 0) == expected
    assert 3 < int(re.search(r"9 rows \S+ \((\d+) experts", report)[1]) <= 8


# Only the longer context outgrows the sliding window.
@pytest.mark.parametrize("context", ["300", pytest.param("2600", marks=pytest.mark.full)])
def test_a_filled_context_gives_the_same_logits_with_the_drafter(capsys, context):
    with mock.patch.object(sys, "argv", ["long_context", "--context", context]):
        long_context.main()
    report = capsys.readouterr().out
    assert "The logits are equal" in report
    assert float(re.search(r"([\d.]+) tokens a round", report)[1]) > 1.5
