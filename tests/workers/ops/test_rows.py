"""The ops that treat each row by itself."""

import pytest
import torch

from tests.workers.ops.harness import (
    WEIGHT_FORMATS,
    assert_close,
    blank,
    contents,
    embed,
    holding,
    integers,
    normal,
    rms_norm,
    run,
    same_bytes,
    soft_cap,
)


@pytest.mark.parametrize("width", [1, 15, 16, 17, 203, 4096])
def test_rms_norm_matches_float64(ops, width):
    # The scales run from all zero, through rows where eps decides, to large ones.
    x = normal(5, width, seed=0) * torch.tensor([[0], [1e-5], [3e-3], [1], [1e6]])
    weight = normal(width, seed=1)
    expected = torch.nn.functional.rms_norm(x.double(), (width,), weight.double(), 1e-5)

    torch.testing.assert_close(rms_norm(ops, x, weight, 1e-5).double(), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("format", WEIGHT_FORMATS, ids=str)
def test_embed_gives_the_scaled_rows_of_the_table(ops, format):
    table = normal(70, 45, seed=0).to(format)
    tokens = [*reversed(range(70)), 3, 3]

    assert same_bytes(embed(ops, tokens, table, scale=1.7), table[tokens].float() * 1.7)


def test_the_shards_of_a_table_merge_into_the_whole_lookup(ops):
    table = normal(70, 21, seed=0).bfloat16()
    table[:, 0] = -0.0
    tokens = [0, 31, 32, 40, 41, 69]
    shards = [(0, 32), (32, 41), (41, 41), (41, 70)]
    copies = [embed(ops, tokens, table[start:stop], start) for start, stop in shards]
    out = blank(len(tokens), 21)

    run(ops, "merge_owned", holding(torch.cat(copies, 1)), out)

    assert same_bytes(copies[1][[0, 1, 4, 5]], torch.zeros(4, 21))
    assert same_bytes(contents(out), table[tokens].float())


def test_select_rows_copies_the_chosen_rows_or_all(ops):
    x = normal(6, 19, seed=0)
    chosen, whole = blank(3, 19), blank(6, 19)

    run(ops, "select_rows", holding(x), integers([5, 0, 5]), chosen)
    run(ops, "select_rows", holding(x), None, whole)

    assert same_bytes(contents(chosen), x[[5, 0, 5]])
    assert same_bytes(contents(whole), x)


def test_soft_cap_matches_float64(ops):
    x = normal(4, 101, seed=0) * torch.tensor([[0.1], [10], [100], [1e30]])

    assert_close(soft_cap(ops, x, 0.7, 30.0), 30 * torch.tanh(x.double() * 0.7 / 30), 5e-7)
    assert same_bytes(soft_cap(ops, x, 0.7, None), x * 0.7)
