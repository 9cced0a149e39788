"""An op's bytes depend on no kernel set, thread count or neighbouring row."""

from functools import cache, partial

import pytest
import torch

from tests.workers.ops import harness
from tests.workers.ops.harness import CACHE_FORMATS, WEIGHT_FORMATS, make_ops, normal, same_bytes
from tests.workers.ops.paged import Sequence, attend, layout_of, nan_pool
from truedraft_workers.config.attention import NO_WINDOW, Window
from truedraft_workers.layers.batch import Feed
from truedraft_workers.ops import kernel_sets
from truedraft_workers.ops.operands import HeadNorms

ROWS = 250
# Every height of a tile, then private staging, shared staging and strips.
ROW_COUNTS = (*range(15), 25, 70, ROWS)
X = normal(ROWS, 531, seed=0) * normal(ROWS, 531, seed=1).exp()
WEIGHTS = normal(2, 75, 531, seed=2) / 40
BIASES = normal(2, 75, seed=3)


def rotate(ops, rows):
    q, k, v, angles = (harness.holding(x) for x in X[rows, :176].split([66, 44, 44, 22], 1))
    feed = Feed()
    feed.add_sequence(range(16), 0, [0] * len(rows))
    norms, pool = HeadNorms(X[0, :22], X[1, :22], 1e-6), nan_pool(16, 2, 22, torch.bfloat16)
    harness.run(ops, "rope_and_cache", q, k, v, norms, angles, layout_of(feed), pool)
    return torch.cat([harness.contents(q), harness.contents(k)], 1)


def pick(ops, rows):
    temperatures = torch.tensor([row % 3 * 0.7 for row in rows])
    keys = [row * 0x9E3779B97F4A7C15 % 2**64 for row in rows]
    return harness.pick(ops, X[rows].repeat(1, 3), temperatures, keys, 99)


def convolve(ops, rows):
    """Each row follows two others in a sequence of its own."""
    x = X[[(row + back) % ROWS for row in rows for back in (2, 1, 0)]]
    lengths = [3] * len(rows)
    return harness.convolve(ops, x[:, :90], X[:3, :90].clone(), x[:, 90:105], lengths, x[:, -90:])[
        2::3
    ]


def rescore(ops, rows, table, quantize):
    logits = X[rows, :75]
    kept = torch.where(logits > 2, logits, -torch.inf)
    scores = harness.rescore(ops, logits, kept, X[rows], X[rows].flip(1), table, quantize=quantize)
    return scores.clamp(min=-1e9)


def ops_on_weights(format, quantize=None):
    gate, up = WEIGHTS.to(format)
    add, swiglu, embed = (
        partial(op, quantize=quantize) for op in (harness.matmul, harness.swiglu, harness.embed)
    )
    name = quantize or format
    return {
        f"add {name}": lambda ops, rows: add(ops, X[rows], up, onto=X[rows, :75]),
        f"swiglu {name}": lambda ops, rows: swiglu(ops, X[rows], gate, up, *BIASES),
        f"embed {name}": lambda ops, rows: embed(ops, rows, gate, 2, 1.7),
        f"rescore {name}": partial(rescore, table=gate, quantize=quantize),
    }


ROW_OPS = {
    **{name: op for format in WEIGHT_FORMATS for name, op in ops_on_weights(format).items()},
    **ops_on_weights(torch.bfloat16, "int8"),
    **ops_on_weights(torch.bfloat16, "int4"),
    "rms_norm": lambda ops, rows: harness.rms_norm(ops, X[rows], X[0], 1e-5),
    "rope_angles": lambda ops, rows: harness.rope_angles(ops, rows, X[0, :11].abs()),
    "rope": rotate,
    "soft_cap": lambda ops, rows: harness.soft_cap(ops, X[rows], 9.0, 30.0),
    "pick": pick,
    "select_columns": lambda ops, rows: harness.select_columns(ops, X[rows], range(530, 0, -7)),
    "convolve": convolve,
}

# With few jobs, threads divide the segments. With many, they divide the jobs.
PASSES = {
    "decode": [Sequence.random(600, 1, head_dim=80)],
    "verify": [Sequence.random(252, 2, head_dim=22, parents=(253, 252, 255, 253, 256, 257))],
    "block": [Sequence.random(250, 9, heads=3, kv_heads=1, head_dim=64, causal=False)],
    "batch": [Sequence.random(200, 110), *(Sequence.random(33 * n, n + 1) for n in range(13))],
}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(
            (kernel_set, threads),
            id=f"{kernel_set}-{threads}",
            marks=() if threads in (1, 3) else pytest.mark.full,
        )
        for kernel_set in kernel_sets.available()
        for threads in (1, 2, 3, 4, 7, 16)
    ],
)
def ops(request):
    return make_ops(*request.param)


@cache
def portable_rows(name):
    return ROW_OPS[name](make_ops(kernel_sets.PORTABLE), list(range(ROWS)))


@cache
def portable_attention(name, format, window):
    return attend(make_ops(kernel_sets.PORTABLE), PASSES[name], format, window=window)


@pytest.mark.parametrize("name", ROW_OPS)
def test_a_row_has_the_same_bytes_among_any_rows(ops, name):
    expected = portable_rows(name)
    assert expected.isfinite().all()

    for count in ROW_COUNTS:
        rows = [(7 * count - row) % ROWS for row in range(count)]
        assert same_bytes(ROW_OPS[name](ops, rows), expected[rows]), f"with {count} rows"


@pytest.mark.parametrize("format", CACHE_FORMATS, ids=str)
@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize("window", [NO_WINDOW, Window(100, 3)], ids=["full", "window"])
def test_attention_has_the_same_bytes(ops, name, format, window):
    expected = portable_attention(name, format, window)
    assert expected.isfinite().all()

    assert same_bytes(attend(ops, PASSES[name], format, window=window), expected)
