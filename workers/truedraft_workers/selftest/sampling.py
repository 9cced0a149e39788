"""Checks of the ops that turn logits into tokens."""

import math
import struct
from typing import Any

import torch

from truedraft_workers.ops.cpu.ops import LIKELIEST_WIDTH, PICK_WIDTH
from truedraft_workers.ops.operands import LogitsParams, Rows
from truedraft_workers.selftest.harness import Bench, Check

_COLUMNS = 2100


def _logits(bench: Bench) -> Rows:
    """Two plain rows, one with ties, and one with only two tokens."""
    values = bench.normal(4, _COLUMNS) * 3
    values[2] = values[2].round().clamp(max=7)
    values[3, 1:-1] = -math.inf
    return bench.rows(bench.count(4), _COLUMNS, values)


def _pick(bench: Bench) -> None:
    logits, spoilt = _logits(bench), bench.normal(3, 50)
    spoilt[0, 7], spoilt[1, 9], spoilt[2] = math.nan, math.inf, -math.inf
    temperature = torch.tensor([0.0, 0.8, 0.0, 2.0])
    keys = torch.tensor([0, 2**64 - 12345, 0, 2**33 + 7], dtype=torch.uint64)
    with bench.run() as ops:
        for rows in (logits, bench.rows(bench.count(3), 50, spoilt)):
            ops.pick(rows, 64, temperature, keys, bench.rows(rows.count, PICK_WIDTH))


def _likeliest(bench: Bench) -> None:
    logits = _logits(bench)
    with bench.run() as ops:
        ops.likeliest(logits, bench.rows(logits.count, LIKELIEST_WIDTH))


def _shape(bench: Bench) -> None:
    logits = _logits(bench)
    seen = torch.cat([bench.integers(-2, 40, 90), bench.integers(0, _COLUMNS + 9, 90)])
    biases = ((0, 4.0), (_COLUMNS, 1.0), (17, -math.inf), (_COLUMNS - 1, -0.5))
    options: list[dict[str, Any]] = [
        {
            "seen": seen.numpy().tobytes(),
            "seen_count": len(seen),
            "prompt_count": 60,
            "repetition_penalty": 1.3,
            "frequency_penalty": 0.2,
            "presence_penalty": -0.4,
            "biases": b"".join(struct.pack("if", *bias) for bias in biases),
            "bias_count": len(biases),
            "allowed": bench.integers(-(2**31), 2**31 - 1, 66).numpy().tobytes(),
        },
        {"temperature": 1.5, "top_p": 0.9, "min_p": 0.001},
        {"temperature": 0.7, "top_k": 50, "top_p": 0.6},
        {"temperature": 1.0, "top_k": 5, "min_p": 0.01},
    ]
    shapings = (LogitsParams * logits.count.capacity)()
    for row, fields in enumerate(options):
        shapings[row] = LogitsParams(**{"top_p": 1.0} | fields)
    with bench.run() as ops:
        ops.shape(logits, shapings, bench.rows(logits.count, _COLUMNS))


CHECKS = (Check("pick", _pick), Check("likeliest", _likeliest), Check("shape", _shape))
