"""Ops that carry a state from token to token. `csrc/ops/recurrent.h` gives the mathematics."""

from typing import NamedTuple

import torch

from truedraft_workers import _native
from truedraft_workers.ops.operands import Layout, Rows, Slots
from truedraft_workers.ops.recorder import Recorder, require

_STRIP_COLUMNS = 32


class DeltaInputs(NamedTuple):
    q: Rows
    k: Rows
    v: Rows
    a: Rows
    b: Rows


class RecurrentOps(Recorder):
    def convolve_history(
        self,
        x: Rows,
        weights: torch.Tensor,
        layout: Layout,
        slots: Slots,
        pool: torch.Tensor,
        out: Rows,
    ) -> None:
        """`weights` is [taps, columns], and `pool` is [slots, the earlier taps' inputs]."""
        taps = len(weights)
        require(x.width == weights.shape[1] == out.width and x is not out, "convolve_history")
        require(
            taps <= _native.MAX_TAPS and pool.shape[1] == (taps - 1) * x.width, "convolve_history"
        )
        p, states = self._program, self._states(pool, slots)
        p.native.convolve_history(
            p.rows(x), p.address(weights), taps, self._layout(layout), states, p.rows(out)
        )

    def delta_rule(
        self,
        inputs: DeltaInputs,
        a_log: torch.Tensor,
        dt_bias: torch.Tensor,
        heads: range,
        group: int,
        layout: Layout,
        slots: Slots,
        pool: torch.Tensor,
        out: Rows,
    ) -> None:
        """`inputs` are for the value heads `heads`, and each `group` of all shares a key head."""
        q, k, v, a, b = inputs
        key_dim = k.width // (heads[-1] // group - heads[0] // group + 1)
        strips = -(-v.width // len(heads) // _STRIP_COLUMNS)
        require(a.width == b.width == len(a_log) == len(dt_bias) == len(heads), "delta_rule")
        require(
            q.width == k.width and v.width == out.width and key_dim <= _native.MAX_HEAD_DIM,
            "delta_rule",
        )
        require(pool.shape[1] == len(heads) * strips * key_dim * _STRIP_COLUMNS, "delta_rule")
        p = self._program
        rows = p.rows(q), p.rows(k), p.rows(v), p.rows(a), p.rows(b)
        head = p.address(a_log), p.address(dt_bias), key_dim, group, heads.start % group
        p.native.delta_rule(
            *rows, *head, self._layout(layout), self._states(pool, slots), p.rows(out)
        )

    def _states(self, pool: torch.Tensor, slots: Slots) -> _native.States:
        at = self._program.address
        return _native.States(
            at(pool), pool.shape[1], at(slots.source), at(slots.keep), at(slots.snapshot)
        )
