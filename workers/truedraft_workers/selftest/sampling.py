"""Checks of the ops that turn logits into tokens."""

import math
import struct
from typing import Any

import torch

from truedraft_workers.ops.operands import (
    PICK_WIDTH,
    TOP_LOGITS_WIDTH,
    LogitsParams,
    LogitsTable,
    Rows,
)
from truedraft_workers.protocol.sampling_params import SAMPLING_OPTIONS, SamplingParams
from truedraft_workers.selftest.harness import Check, OpTester

_COLUMNS = 2100


def _logits(tester: OpTester) -> Rows:
    """Two plain rows, one with ties, and one with only two tokens."""
    values = tester.normal(4, _COLUMNS) * 3
    values[2] = values[2].round().clamp(max=7)
    values[3, 1:-1] = -math.inf
    return tester.rows(tester.count(4), _COLUMNS, values)


def _pick(tester: OpTester) -> None:
    logits, broken = _logits(tester), tester.normal(3, 50)
    broken[0, 7], broken[1, 9], broken[2] = math.nan, math.inf, -math.inf
    temperature = torch.tensor([0.0, 0.8, 0.0, 2.0])
    keys = torch.tensor([0, 2**64 - 12345, 0, 2**33 + 7], dtype=torch.uint64)
    with tester.run() as ops:
        for rows in (logits, tester.rows(tester.count(3), 50, broken)):
            ops.pick(rows, 64, temperature, keys, tester.rows(rows.count, PICK_WIDTH))


def _top_logits(tester: OpTester) -> None:
    logits = _logits(tester)
    with tester.run() as ops:
        ops.top_logits(logits, tester.rows(logits.count, TOP_LOGITS_WIDTH))


def _process_logits(tester: OpTester) -> None:
    logits = _logits(tester)
    seen = torch.cat([tester.integers(-2, 40, 90), tester.integers(0, _COLUMNS + 9, 90)])
    biases = ((0, 4.0), (_COLUMNS, 1.0), (17, -math.inf), (_COLUMNS - 1, -0.5))
    table = LogitsTable(logits.count.capacity)
    table[0] = LogitsParams(
        SamplingParams(repetition_penalty=1.3, frequency_penalty=0.2, presence_penalty=-0.4),
        seen=seen.numpy().tobytes(),
        prompt_count=60,
        biases=b"".join(struct.pack("if", *bias) for bias in biases),
        allowed=tester.integers(-(2**31), 2**31 - 1, 66).numpy().tobytes(),
    )
    table[1] = LogitsParams(SamplingParams(1.5, top_p=0.9, min_p=0.001))
    table[2] = LogitsParams(SamplingParams(0.7, top_k=50, top_p=0.6))
    table[3] = LogitsParams(SamplingParams(1.0, top_k=5, min_p=0.01))
    with tester.run() as ops:
        ops.process_logits(logits, table, tester.rows(logits.count, _COLUMNS))
    _process_each_option_alone(tester, seen.numpy().tobytes())


def _process_each_option_alone(tester: OpTester, seen: bytes) -> None:
    count = tester.count(len(SAMPLING_OPTIONS))
    logits = tester.rows(count, _COLUMNS, tester.normal(len(SAMPLING_OPTIONS), _COLUMNS) * 3)
    table = LogitsTable(count.capacity)
    for row, (name, option) in enumerate(SAMPLING_OPTIONS.items()):
        options: dict[str, Any] = {"temperature": 1.0, name: option.example}
        table[row] = LogitsParams(SamplingParams(**options), seen=seen, prompt_count=60)
    with tester.run() as ops:
        ops.process_logits(logits, table, tester.rows(count, _COLUMNS))


CHECKS = (
    Check("pick", _pick),
    Check("top_logits", _top_logits),
    Check("process_logits", _process_logits),
)
