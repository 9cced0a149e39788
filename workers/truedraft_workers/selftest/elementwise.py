"""Checks of the ops that take each row by itself."""

from functools import partial
from typing import get_args

import torch

from truedraft_workers.config.model import Streams
from truedraft_workers.ops.operands import Activation
from truedraft_workers.selftest import harness
from truedraft_workers.selftest.harness import Check, OpTester


def _rms_norm(tester: OpTester, size: int, heads: int) -> None:
    count = tester.count(9)
    x, stored, added, centred = (tester.rows(count, heads * size) for _ in range(4))
    weight, bias = tester.normal(2, size)
    with tester.run() as ops:
        ops.rms_norm(x, weight, 1e-5, stored)
        ops.rms_norm(x, weight, 0.5, added, "add")
        ops.rms_norm(centred, weight, 1e-6, centred, bias=bias)


def _gate(tester: OpTester) -> None:
    count = tester.count(9)
    x, gates, out = (tester.rows(count, 300) for _ in range(3))
    with tester.run() as ops:
        ops.gate(x, gates.columns(range(3)), out, epilogue="add")
        ops.gate(x, gates, tester.rows(count, 300), "gelu_tanh")
        ops.gate(x, gates, x, "silu")


def _activate(tester: OpTester) -> None:
    count = tester.count(9)
    with tester.run() as ops:
        for activation in get_args(Activation):
            x = tester.rows(count, 300, 3 * tester.normal(9, 300))
            ops.activate(x, x, activation)
        ops.activate(tester.rows(count, 300), tester.rows(count, 300), "identity", "add")


def _select_rows(tester: OpTester) -> None:
    x, count = tester.rows(tester.count(12), 300), tester.count(9)
    with tester.run() as ops:
        ops.select_rows(x, tester.integers(0, 12, count.capacity), tester.rows(count, 300))
        ops.select_rows(x, None, tester.rows(count, 300))


def _select_columns(tester: OpTester) -> None:
    count = tester.count(9)
    with tester.run() as ops:
        indices = tester.integers(-5, 40, 300)
        ops.select_columns(tester.rows(count, 40), indices, tester.rows(count, 300))


def _merge_owned(tester: OpTester) -> None:
    count, copies = tester.count(9), torch.zeros(9, 3, 270)
    copies[torch.arange(9), torch.arange(9) % 3] = tester.normal(9, 270)
    with tester.run() as ops:
        ops.merge_owned(tester.rows(count, 3 * 270, copies.flatten(1)), tester.rows(count, 270))


def _soft_cap(tester: OpTester) -> None:
    count = tester.count(9)
    with tester.run() as ops:
        ops.soft_cap(tester.rows(count, 300), 3.0, 5.0)
        ops.soft_cap(tester.rows(count, 300), 0.3, None)


def _convolve(tester: OpTester) -> None:
    batch = harness.sequences()
    x, stored, added = (tester.rows(batch.rows, 280) for _ in range(3))
    base, dynamic = tester.normal(3, 280), tester.rows(batch.rows, 3 * 7)
    with tester.run() as ops:
        ops.convolve(x, base, dynamic, batch.layout, stored)
        ops.convolve(x, base, dynamic, batch.layout, added, "add")


def _rope_angles(tester: OpTester) -> None:
    positions = torch.tensor([0, 1, 2, 3, 77, 4095, 131071, 999999, 5], dtype=torch.int32)
    frequencies = 1e4 ** -torch.linspace(0, 1, 20)
    with tester.run() as ops:
        ops.rope_angles(positions, frequencies, tester.rows(tester.count(9), 40), back=2)


def _rotate_pairs(tester: OpTester) -> None:
    count = tester.count(9)
    angles = tester.rows(count, 60)
    with tester.run() as ops:
        ops.rotate_pairs(tester.rows(count, 9 * 70), 70, 6, angles)
        ops.rotate_pairs(tester.rows(count, 60), 60, 0, angles, backwards=True)


def _stream_weights(tester: OpTester) -> None:
    count, streams = tester.count(2), Streams(3, 4, 1e-3)
    with tester.run() as ops:
        ops.stream_weights(tester.rows(count, 15), tester.normal(3), tester.normal(15), streams)
        ops.stream_weights(tester.rows(count, 3), tester.normal(1), tester.normal(3), streams)


def _blend_streams(tester: OpTester) -> None:
    count = tester.count(2)
    x, added = tester.rows(count, 3 * 270), (tester.rows(count, 270), tester.rows(count, 3))
    with tester.run() as ops:
        ops.blend_streams(x, 3, tester.rows(count, 3), tester.rows(count, 270))
        ops.blend_streams(x, 3, tester.rows(count, 9), x, added)


CHECKS = (
    Check("rms_norm", partial(_rms_norm, size=24, heads=2)),
    Check("rms_norm, wide", partial(_rms_norm, size=5120, heads=1)),
    Check("gate", _gate),
    Check("activate", _activate),
    Check("select_rows", _select_rows),
    Check("select_columns", _select_columns),
    Check("merge_owned", _merge_owned),
    Check("soft_cap", _soft_cap),
    Check("convolve", _convolve),
    Check("rope_angles", _rope_angles),
    Check("rotate_pairs", _rotate_pairs),
    Check("stream_weights", _stream_weights),
    Check("blend_streams", _blend_streams),
)
