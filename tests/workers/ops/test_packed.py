import pytest
import torch

from tests.workers.ops.harness import (
    WEIGHT_FORMATS,
    blank,
    contents,
    holding,
    matmul,
    normal,
    packed,
    run,
    same_bytes,
    shard_of,
)
from truedraft_workers.quantization.packed import MatrixShard
from truedraft_workers.utils.arena import Arena


@pytest.mark.parametrize("format", WEIGHT_FORMATS, ids=str)
def test_each_shard_starts_on_a_new_panel_and_keeps_its_format(format):
    weight = normal(45, 50, seed=0).to(format)
    expected = torch.zeros(96, 50, dtype=format)
    expected[:40], expected[64:69] = weight[:40], weight[40:]

    dense = packed(shard_of(weight[:40]), shard_of(weight[:0]), shard_of(weight[40:])).unpack()

    assert dense.dtype == format
    assert torch.equal(dense, expected)


def test_shards_of_mixed_formats_lose_no_bit():
    first, second = normal(32, 9, seed=0).bfloat16(), normal(32, 9, seed=1).half()

    dense = packed(shard_of(first), shard_of(second)).unpack()

    assert same_bytes(dense, torch.cat([first.float(), second.float()]))


def test_a_large_shard_is_read_in_pieces_and_nothing_beside_it_is(monkeypatch):
    monkeypatch.setattr("truedraft_workers.quantization.packed._ELEMENTS_PER_READ", 64 * 10)
    weight, reads = normal(300, 10, seed=0).bfloat16(), []

    def read(span):
        reads.append(span)
        return weight[span.start : span.stop]

    dense = packed(MatrixShard(range(100, 250), 10, weight.dtype, read)).unpack()

    assert reads == [range(100, 164), range(164, 228), range(228, 250)]
    assert torch.equal(dense[:150], weight[100:250])


def test_a_view_of_some_outputs_multiplies_like_those_columns(ops):
    x, weight, bias = normal(3, 40, seed=0), normal(100, 40, seed=1), normal(100, seed=2)
    out = blank(3, 41)

    run(ops, "matmul", holding(x), packed(shard_of(weight, bias)).outputs(range(32, 73)), out)

    assert same_bytes(contents(out), matmul(ops, x, weight, bias)[:, 32:73])


@pytest.mark.parametrize(
    "use",
    [torch.nn.functional.linear, torch.matmul, lambda x, w: x @ w, lambda _, w: w[0]],
    ids=["linear", "matmul", "operator", "lookup"],
)
def test_a_packed_matrix_cannot_be_used_as_a_dense_one(use):
    x, weight = normal(2, 32, seed=0), normal(32, 32, seed=1)
    use(x, weight)

    with pytest.raises(TypeError):
        use(x, packed(shard_of(weight)))


def test_an_arena_hands_out_aligned_zeros_that_do_not_overlap(monkeypatch):
    monkeypatch.setattr("truedraft_workers.utils.arena._REGION_BYTES", 1 << 20)
    arena, tensors = Arena(), []
    for mark, size in enumerate([3, 0, 1025, 1 << 20, 5, 1 << 19], 1):
        tensor = arena.zeros((size,), torch.float32)
        assert not tensor.any() and tensor.data_ptr() % 64 == 0
        tensors.append(tensor.fill_(mark))
    del arena

    assert all((tensor == mark).all() for mark, tensor in enumerate(tensors, 1))


def test_every_bit_pattern_is_kept_though_pairs_move_as_floats(monkeypatch):
    monkeypatch.setattr("truedraft_workers.quantization.packed._TRANSPOSED_BYTES", 1)
    patterns = torch.arange(2**16, dtype=torch.int32).to(torch.int16)
    weight = torch.stack([patterns.flip(0), patterns], 1).view(torch.bfloat16).view(512, 256)

    dense = packed(shard_of(weight)).unpack()

    assert same_bytes(dense.view(torch.int16), weight.view(torch.int16))
