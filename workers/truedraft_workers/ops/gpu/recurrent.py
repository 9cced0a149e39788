"""Ops that carry a state from token to token."""

import torch

from truedraft_workers.ops.gpu.kernels import recurrent
from truedraft_workers.ops.gpu.kernels.tiles import COLUMNS
from truedraft_workers.ops.gpu.recorder import GpuRecorder, ceil_div, lanes_for
from truedraft_workers.ops.operands import Layout, Rows, Slots
from truedraft_workers.ops.recurrent import DeltaInputs
from truedraft_workers.sharding import heads_read_by


class RecurrentOps(GpuRecorder):
    def convolve_history(
        self,
        x: Rows,
        weights: torch.Tensor,
        layout: Layout,
        slots: Slots,
        pool: torch.Tensor,
        out: Rows,
    ) -> None:
        # The kept history may overwrite the one that all rows read, so it comes last.
        for targets, outputs in ((slots.snapshot, [out]), (slots.keep, [None, 0])):
            self._launch(
                recurrent.convolve_history,
                x.count,
                (1, ceil_div(x.width, COLUMNS.value), 1),
                *(x, x.width, self._constant(weights), len(weights), self._layout(layout)),
                *(pool, pool.shape[1], self._mirror(slots.source), self._mirror(targets)),
                *outputs,
                TAPS=lanes_for(len(weights), least=2),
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
        key_dim = inputs.k.width // len(heads_read_by(heads, group))
        value_dim = inputs.v.width // len(heads)
        self._launch(
            recurrent.delta_rule,
            inputs.v.count,
            (1, len(heads), ceil_div(value_dim, recurrent.STRIP.value)),
            *(*inputs, self._constant(a_log), self._constant(dt_bias)),
            *(key_dim, value_dim, group, heads.start % group, self._layout(layout)),
            *(pool, pool.shape[1], *map(self._mirror, (slots.source, slots.keep, slots.snapshot))),
            out,
            LANES=lanes_for(key_dim),
        )
