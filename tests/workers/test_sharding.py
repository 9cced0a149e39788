"""Any TP size fits any model, and each rank reads only its share of it."""

import threading
from collections import Counter, defaultdict

import pytest

from tests.support.decoding import LIMITS, Job, decode, random_prompt
from tests.support.ranks import LocalRanks
from truedraft_workers.loader import reader
from truedraft_workers.loader.reader import read_rows
from truedraft_workers.protocol.sampling_params import SamplingParams

JOBS = [Job(random_prompt(20, 0), 12), Job(random_prompt(250, 1), 12, SamplingParams(2.0, 1))]

GEOMETRIES = {
    "14 heads on 2": {"num_attention_heads": 14, "num_key_value_heads": 2},
    "9 heads of 24 on 3": {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 24},
    "empty shards": {
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "hidden_size": 40,
        "intermediate_size": 50,
    },
}


@pytest.mark.parametrize("drafter", ["twin", "dflash"])
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_heads_need_not_divide_among_ranks(tiny, tiny_dflash, geometry, drafter):
    target = tiny("qwen2", num_hidden_layers=2, **GEOMETRIES[geometry])
    draft = target if drafter == "twin" else tiny_dflash(target)
    with LocalRanks(target, None, LIMITS) as ranks:
        plain = decode(ranks, JOBS)
    for tp in (3, 4):
        with LocalRanks(target, draft, LIMITS, tp) as ranks:
            outputs = decode(ranks, JOBS, width=3)
        assert outputs == plain, tp
        assert all(output.proposed > 0 for output in outputs)
        assert drafter == "dflash" or all(output.accepted > 0 for output in outputs)


@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_quantized_heads_need_not_divide_among_ranks(tiny, geometry, quantize):
    target = tiny("qwen2", num_hidden_layers=2, **GEOMETRIES[geometry])
    with LocalRanks(target, None, LIMITS, quantize=quantize) as ranks:
        plain = decode(ranks, JOBS)
    for tp in (3, 4):
        with LocalRanks(
            target, target, LIMITS, tp, quantize=quantize, draft_quantize=quantize
        ) as ranks:
            outputs = decode(ranks, JOBS, width=3)
        assert outputs == plain, tp
        assert all(output.accepted == output.proposed > 0 for output in outputs)


@pytest.fixture
def reads(monkeypatch):
    """For each file and tensor, the rows that each thread took from it."""
    rows_read = defaultdict(lambda: defaultdict(set))

    def watched(info, rows):
        rows_read[info.file, info.stored_as][threading.get_ident()].update(rows)
        return read_rows(info, rows)

    monkeypatch.setattr(reader, "read_rows", watched)
    return rows_read


@pytest.mark.parametrize("tp", [2, 4])
@pytest.mark.parametrize("drafter", ["model", "dflash"])
def test_a_rank_reads_only_its_slice(tiny, tiny_dflash, reads, drafter, tp):
    even = {"num_key_value_heads": 4, "hidden_size": 128, "intermediate_size": 256}
    target = tiny("qwen3", vocab_size=256, sharded=True, **even)
    draft = tiny("qwen2", vocab_size=256, **even) if drafter == "model" else tiny_dflash(target)
    LocalRanks(target, draft, LIMITS, tp).close()
    for name, info in [*target.tensors.items(), *draft.tensors.items()]:
        if len(info.shape) == 2:
            shares, rows = reads[info.file, name].values(), info.shape[0]
            readers = Counter(row for share in shares for row in share)
            assert readers == Counter(range(rows)), name
            assert max(map(len, shares)) <= rows // tp, name


def test_ranks_report_their_share_of_the_weights(tiny):
    target = tiny(tie_word_embeddings=True)
    norm_bytes = sum(2 * info.shape[0] for info in target.tensors.values() if len(info.shape) == 1)
    with LocalRanks(target, None, LIMITS, 2) as ranks:
        shares = [rank.info.weight_bytes for rank in ranks.ranks]
    assert sum(shares) == target.weight_bytes + norm_bytes
    assert max(shares) < 0.65 * target.weight_bytes
