"""The estimator, against sums done by hand and against a real model's recording."""

import re
from dataclasses import replace

import pytest

from benchmarks import gathers
from benchmarks.local import multiplied_weights
from benchmarks.scaling import MODELS, Assumptions, Estimator, GatherCosts, Model, cost_at
from tests.support.decoding import LIMITS
from tests.support.ranks import LocalRanks
from tests.support.tiny import save_tiny
from truedraft_workers.executor.model_runner import ModelRunner
from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.ops.cpu.ops import CpuOps

# 1,000 weights. A KV head takes 200 bytes, and attending with a head takes 200 FLOPs.
MODEL = Model(layers=1, hidden=10, intermediate=20, heads=2, kv_heads=1, vocabulary=10)
COSTS = GatherCosts(shm={100: 1, 1000: 10}, gloo={100: 50, 1000: 140}, peer_seconds=7)
ASSUMED = Assumptions(
    socket_bytes_per_second=100,
    socket_flops=400,
    network_latency_seconds=3,
    network_bytes_per_second=10,
    kernel_factor=1.5,
    control_seconds=4,
    bytes_per_weight=2,
    context=10,
)
ESTIMATOR = Estimator(MODEL, COSTS, ASSUMED)


@pytest.mark.parametrize(("size", "seconds"), [(1, 50), (100, 50), (400, 80), (3000, 420)])
def test_costs_are_fixed_then_interpolated_then_proportional(size, seconds):
    assert cost_at(COSTS.gloo, size) == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("ranks", "streams", "rows", "limit"),
    [
        pytest.param(1, 1, 1, (2000 + 200) / 100, id="memory"),
        pytest.param(1, 2, 2, (2000 + 400) / 100, id="KV for each stream"),
        pytest.param(1, 1, 9, 9 * (2000 + 400) / 400, id="arithmetic"),
        pytest.param(4, 1, 1, (500 + 200) / 100, id="a KV head is not split"),
        pytest.param(4, 1, 9, 9 * (500 + 200) / 400, id="a head is not split"),
    ],
)
def test_kernels_take_the_slower_of_memory_and_arithmetic(ranks, streams, rows, limit):
    assert ESTIMATOR.kernel_seconds(ranks, streams, rows) == pytest.approx(1.5 * limit)


@pytest.mark.parametrize(
    ("hosts", "sockets", "seconds"),
    [
        (1, 1, 0),
        (1, 4, 4),
        (2, 1, 80 + 6 + 20),
        (4, 1, 100 + 2 * 7 + 6 + 30),
        (2, 2, 2 + (80 + 6 + 20) + 4),
    ],
)
def test_a_gather_pays_for_each_leg(hosts, sockets, seconds):
    assert ESTIMATOR.gather_seconds(hosts, sockets, 400) == pytest.approx(seconds)


def test_a_step_is_kernels_and_six_gathers_and_control():
    estimator = replace(ESTIMATOR, costs=replace(COSTS, shm={10_000: 2}))

    assert estimator.step(1, 2) == pytest.approx((1.5 * 12 + 6 * 2 + 4, 6 * 2))


def test_replicas_divide_the_streams_and_gather_nothing():
    assert ESTIMATOR.throughput(3, 1, 1, streams=6) == pytest.approx(6 / (1.5 * 24 + 4))


@pytest.mark.parametrize(("name", "billions"), [("8B", 8.03), ("70B", 70.55)])
def test_the_models_have_llama_3s_sizes(name, billions):
    model = MODELS[name]
    weights = model.multiplied_weights + model.vocabulary * model.hidden

    assert weights / 1e9 == pytest.approx(billions, abs=0.005)


def test_weights_and_gathers_are_those_of_a_real_pass(tmp_path, monkeypatch):
    shape = {"hidden_size": 64, "num_attention_heads": 4, "head_dim": 16, "num_key_value_heads": 2}
    checkpoint = open_checkpoint(str(save_tiny(tmp_path, "llama", num_hidden_layers=2, **shape)))
    config = checkpoint.config
    model = Model(2, 64, config.intermediate_size, 4, 2, config.vocab_size)
    widths = []
    with LocalRanks(checkpoint, None, LIMITS, tp=2) as ranks:
        target = ranks.ranks[0].target
        monkeypatch.setattr(CpuOps, "all_gather", lambda _, x, shards: widths.append(x.width))
        ModelRunner(target.ops, target.model, LIMITS)

    expected = model.gathered_widths(2)
    assert widths[: len(expected)] == expected
    # The rest belong to other recordings, which gather whole rows of logits on request.
    assert set(widths[len(expected) :]) == {config.vocab_size}
    norms = 5 * 64
    assert multiplied_weights(checkpoint)[0] == model.multiplied_weights + norms


@pytest.mark.parametrize("flag", ["--socket-gb-per-second=0", "--control-ms=nan", "--streams=-1"])
def test_a_senseless_assumption_is_refused(capsys, flag):
    with pytest.raises(SystemExit):
        gathers.main([flag])

    assert f"{flag.partition('=')[0]} must be a positive number" in capsys.readouterr().err


@pytest.mark.full
def test_the_command_estimates_every_cluster_that_the_docs_show(capsys, request):
    def clusters(text):
        return set(re.findall(r"^\| (\d+ x \d) \|", text, re.MULTILINE))

    gathers.main(["--repeats", "1"])

    measured, *estimates = capsys.readouterr().out.split("### Estimates for ")
    documented = clusters((request.config.rootpath / "docs/hardware.md").read_text())
    assert "| 9 x 28,672 | 1,008 |" in measured
    assert [table.split()[0] for table in estimates] == list(MODELS)
    assert documented and all(documented <= clusters(table) for table in estimates)
