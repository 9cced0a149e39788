import math

import pytest
import torch

from tests.workers.ops.harness import (
    CACHE_FORMATS,
    assert_close,
    contents,
    holding,
    normal,
    rope_angles,
    run,
)
from tests.workers.ops.paged import layout_of, nan_pool
from truedraft_workers.config.kv_cache import PAGE_TOKENS
from truedraft_workers.layers.batch import Feed
from truedraft_workers.ops.operands import HeadNorms

EPS = 1e-2


def test_angles_are_right_to_the_last_bit_at_any_position(ops):
    positions = [*range(40), 8191, 131071, 1_000_003, 4_000_000]
    frequencies = 500000.0 ** -torch.linspace(0, 1, 33)
    angles = (torch.tensor(positions).float()[:, None] * frequencies).double()

    table = rope_angles(ops, positions, frequencies)

    expected = torch.cat([angles.cos(), angles.sin()], 1)
    torch.testing.assert_close(table.double(), expected, rtol=2**-23, atol=1e-12)


def rotated(x, norm, angles):
    """Element i of a head pairs with element i + head_dim / 2, as a complex number."""
    heads = x.double().unflatten(1, (-1, 2 * angles.shape[1]))
    if norm is not None:
        heads = torch.nn.functional.rms_norm(heads, norm.shape, norm.double(), EPS)
    turned = torch.complex(*heads.chunk(2, -1)) * (1j * angles.double()).exp()[:, None]
    return torch.cat([turned.real, turned.imag], -1).flatten(1)


def by_token(cache):
    """The keys and the values, each as [page, token, head, padded element]."""
    keys, values = cache.tensor.unbind(2)
    keys = keys.unflatten(2, (-1, PAGE_TOKENS, 4 // keys.itemsize)).permute(0, 3, 1, 2, 4)
    return keys.flatten(3), values.unflatten(2, (PAGE_TOKENS, -1)).transpose(1, 2)


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("head_dim", [2, 22, 64, 80])
@pytest.mark.parametrize("format", CACHE_FORMATS, ids=str)
def test_heads_are_rotated_and_only_the_rows_slots_are_written(ops, format, head_dim, normed):
    feed = Feed()
    feed.add_sequence([3, 1], 14, [0] * 3)
    feed.add_sequence([2], 0, [0] * 2)
    feed.add_child(3, 0)
    pages, tokens = [3, 3, 1, 2, 2, 2], [14, 15, 0, 0, 1, 2]
    q, (k, v) = normal(6, 3 * head_dim, seed=0), normal(2, 6, 2 * head_dim, seed=1)
    angles = 3 * normal(6, head_dim // 2, seed=2)
    q_norm, k_norm = normal(2, head_dim, seed=3) if normed else (None, None)
    norms = HeadNorms(q_norm, k_norm, EPS) if normed else None
    cache = nan_pool(5, 2, head_dim, format)
    q_rows, k_rows = holding(q), holding(k)
    table = holding(torch.cat([angles.cos(), angles.sin()], 1))

    run(ops, "rope_and_cache", q_rows, k_rows, holding(v), norms, table, layout_of(feed), cache)

    assert_close(contents(q_rows), rotated(q, q_norm, angles), 1e-6)
    assert_close(contents(k_rows), rotated(k, k_norm, angles), 1e-6)
    for stored, written in zip(by_token(cache), (contents(k_rows), v), strict=True):
        expected = torch.full_like(stored, math.nan)
        expected[pages, tokens] = 0
        expected[pages, tokens, :, :head_dim] = written.unflatten(1, (2, -1)).to(format)
        torch.testing.assert_close(stored, expected, rtol=0, atol=0, equal_nan=True)
