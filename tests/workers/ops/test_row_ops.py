"""The ops on rows, against float64."""

import math

import pytest
import torch
from torch.nn.functional import pad

from tests.workers.ops.harness import (
    WEIGHT_FORMATS,
    assert_close,
    blank,
    contents,
    convolve,
    embed,
    holding,
    integers,
    normal,
    rescore,
    rms_norm,
    run,
    same_bytes,
    select_columns,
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


def test_columns_are_selected_and_a_negative_index_rules_one_out(ops):
    x = normal(3, 40, seed=0)
    expected = x[:, [39, 0, 0, 7]]
    expected[:, 1] = -math.inf

    assert same_bytes(select_columns(ops, x, [39, -1, 0, 7]), expected)
    with pytest.raises(ValueError, match="select_columns"):
        select_columns(ops, x, [40])


@pytest.mark.parametrize(("taps", "group"), [(1, 16), (2, 16), (3, 6), (4, 48)])
def test_a_convolution_matches_float64_and_starts_anew_with_each_sequence(ops, taps, group):
    lengths = [6, 1, 2, 5]
    x, onto = normal(2, 14, 96, seed=0)
    base, dynamic = normal(taps, 96, seed=1), normal(14, taps, 96 // group, seed=2)
    weights = base.double() + dynamic.repeat_interleave(group, 2)
    expected = sum(
        weights[:, tap] * torch.cat([pad(s, (0, 0, tap, 0))[: len(s)] for s in x.split(lengths)])
        for tap in range(taps)
    )

    operands = x, base, dynamic.flatten(1), lengths
    assert_close(convolve(ops, *operands), expected, 1e-6)
    assert_close(convolve(ops, *operands, onto), expected + onto, 1e-6)


@pytest.mark.parametrize("format", WEIGHT_FORMATS, ids=str)
def test_kept_logits_are_rescored_and_the_others_ruled_out(ops, format):
    (logits, kept), (a, b) = normal(2, 5, 75, seed=0), normal(2, 5, 37, seed=1)
    table = normal(75, 37, seed=2).to(format)
    dropped = kept < 0.5
    expected = logits + (a.double() * b) @ table.double().T

    scores = rescore(ops, logits, kept.masked_fill(dropped, -math.inf), a, b, table)

    assert (scores[dropped] == -math.inf).all()
    assert_close(scores[~dropped], expected[~dropped], 1e-6)
