"""Real models on several hosts give the bytes that one rank gives."""

from functools import partial

import pytest

from tests.support.cost_models import COST_MODELS
from tests.support.decoding import LIMITS, Job, decode, random_prompt
from tests.support.ranks import LocalRanks
from tests.support.store import topology_of
from truedraft_workers.protocol.rank_config import Group
from truedraft_workers.protocol.sampling_params import SamplingParams

JOBS = [Job(random_prompt(1, 0), 8), Job(random_prompt(29, 1), 12, SamplingParams(8.0, 2))]
full = partial(pytest.param, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("hosts", "transport", "drafter", "spec"),
    [
        ((1, 2), "shm", "model", {}),
        ((2, 2), "shm", "dflash", {"quantize": "int4"}),
        ((1, 1, 1), "shm", "model", {"dtype": "float32"}),
        full((3, 1), "shm", "model", {"quantize": "int8", "adaptive": True}),
        full((2, 1), "gloo", "dflash", {}),
        full((2, 3, 2), "shm", "model", {}),
    ],
    ids=str,
)
def test_logits_equal_one_ranks(tiny, tiny_dflash, monkeypatch, hosts, transport, drafter, spec):
    target = tiny("llama", num_hidden_layers=2)
    if drafter == "dflash":
        draft = tiny_dflash(target, target_layer_ids=[0, 1])
    else:
        draft = tiny("llama", num_hidden_layers=2, rms_norm_eps=0.3)
    cost_model = COST_MODELS["deep"] if spec.get("adaptive") else [None]
    with LocalRanks(target, None, LIMITS, **spec) as ranks:
        expected = decode(ranks, JOBS)
        logits = ranks.ranks[0].target.logits().tobytes()

    monkeypatch.setattr("tests.support.ranks.Group", partial(Group, topology=topology_of(hosts)))
    with LocalRanks(target, draft, LIMITS, sum(hosts), transport=transport, **spec) as ranks:
        assert ranks.group.topology
        assert ranks.info.warnings == ()
        drafted = decode(ranks, JOBS, width=4, chunk=13, cost_model=cost_model)
        plain = decode(ranks, JOBS)
        on_each_rank = ranks.each(lambda rank: rank.target.logits().tobytes())

    assert drafted == plain == expected
    assert 0 < sum(out.accepted for out in drafted) < sum(out.proposed for out in drafted)
    assert logits
    assert on_each_rank == [logits] * sum(hosts)
