"""A later start reuses the warm-up's timings, unless they may no longer hold."""

import pytest

from tests.support.decoding import LIMITS
from tests.support.ranks import LocalRanks
from truedraft_workers.utils.startup import SetupError
from truedraft_workers.worker import warmup


@pytest.fixture
def start(tiny, tmp_path, monkeypatch):
    """Every pass seems to take `seconds`, so the costs show which start measured them."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def costs_of(seconds, seed=0, **options):
        def least_seconds(passes, repeated):
            for each in passes:
                each()
            return [seconds] * len(passes)

        monkeypatch.setattr(warmup, "_least_seconds", least_seconds)
        target = tiny(num_hidden_layers=1, seed=seed)
        with LocalRanks(target, None, LIMITS, **options) as ranks:
            return ranks.info.costs or ranks.info.rough_costs

    return costs_of


def test_they_are_reused_until_the_machine_s_speed_changes(start):
    first = start(1.0)
    assert start(1.1) == first
    faster = start(0.5)
    assert faster.verify.at(1) == 0.5 and start(0.6) == faster
    assert start(1.0) == first


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"threads": 2}, {"quantize": "int8"}, {"adaptive": True}, {"tp": 2}]
)
def test_other_work_is_timed_afresh(start, change):
    start(1.0)
    assert start(1.1, **change).verify.at(1) == 1.1


@pytest.mark.parametrize("damage", [lambda text: text.replace("1.0", "1.2"), lambda text: "7"])
def test_all_ranks_measure_again_if_one_finds_its_file_damaged(start, tmp_path, damage):
    start(1.0, tp=2)
    file, _ = tmp_path.glob("truedraft/costs-v1/*")
    file.write_text(damage(file.read_text()))
    assert start(1.1, tp=2).verify.at(1) == 1.1


def test_a_cache_that_cannot_be_written_is_no_obstacle(start, tmp_path):
    (tmp_path / "truedraft").touch()
    start(1.0)
    assert start(1.1).verify.at(1) == 1.1


def test_the_check_runs_at_every_start(start, monkeypatch):
    start(1.0)
    monkeypatch.setattr(warmup, "_rows_are_independent", lambda target: False)
    with pytest.raises(SetupError, match="no kernel set keeps results exact"):
        start(1.0)
