"""The start-up check: does a row's result depend on anything but the row and its context?"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch

from truedraft_workers.batch import Feed, varied_tokens
from truedraft_workers.comm.base import Alone
from truedraft_workers.ops.backends import Ops
from truedraft_workers.ops.cpu import CpuOps
from truedraft_workers.ops.gpu.matrices import DeviceMatrix
from truedraft_workers.ops.kernel_sets import AMX, PORTABLE
from truedraft_workers.ops.operands import Count, Rows
from truedraft_workers.ops.packed import PackedMatrix
from truedraft_workers.plan import NO_SLOT, PAGE_TOKENS, Recurrence, Sampling, State, pages_for
from truedraft_workers.runner import Runner
from truedraft_workers.sharding import PANEL_COLUMNS, split
from truedraft_workers.spec import Limits

# The probe crosses the edge of a page and of an attention segment, behind one page that is read
# over and over. Its last rows are computed again in passes of these sizes.
_PROBE_START = 240
_PROBE_TOKENS = 20
_PROBE_PAGES = (0,) * pages_for(_PROBE_START) + (1, 2)
_PROBE_PASSES = (5, 1)
_PROBE_OUTPUTS = sum(_PROBE_PASSES)

_DISTINCT_ROWS = 7
_ROW_COUNTS = (*range(1, 19), 25, 33, 64, 250)
_OTHER_ORDER = 1e-4
"""How far another order of summation may move a product, as a share of the largest."""


def with_room_for_probe(limits: Limits, rows: int = _PROBE_TOKENS) -> Limits:
    """Room for the probe, and for a pass of `rows` outputs."""
    pages = len(set(_PROBE_PAGES))
    return replace(
        limits,
        window=limits.window and replace(limits.window, pages=max(limits.window.pages, pages)),
        context_length=max(limits.context_length, _PROBE_START + rows),
        prefill_tokens=max(limits.prefill_tokens, rows),
        pages=max(limits.pages, pages),
    )


def find_fault(target: Runner, matrices: Iterable[PackedMatrix]) -> str | None:
    """Why the target's ops cannot keep the promise, if so. All ranks run it, and all agree."""
    if not _rows_are_independent(target):
        return "a row's logits changed with the rows beside it"
    if not _on_every_rank(target.ops, _matches_portable(target.ops, matrices)):
        return "a matrix product differed from the portable kernels'"
    return None


def _rows_are_independent(target: Runner) -> bool:
    """Runs the whole model, so that it covers every op at its real shape."""
    tokens = varied_tokens(_PROBE_TOKENS, target.model.config.vocab_size)

    def logits_of(start: int, end: int, outputs: int) -> bytes:
        feed = Feed()
        state = State(_PROBE_PAGES, 0, recurrence=Recurrence(0 if start else NO_SLOT, 0))
        rows = feed.resume(state, _PROBE_START + start, tokens[start:end])
        for row in rows[-outputs:]:
            feed.add_output(row, Sampling(), feed.position[row] + 1)
        target.run(feed)
        logits = target.logits()
        # A broken checkpoint gives NaN, whose payload bits mean nothing.
        return np.where(np.isnan(logits), np.float32("nan"), logits).tobytes()

    first_page = Feed()
    first_page.resume(State((0,), 0, recurrence=Recurrence(NO_SLOT, 0)), 0, tokens[:PAGE_TOKENS])
    target.run(first_page)
    together = logits_of(0, _PROBE_TOKENS, _PROBE_OUTPUTS)
    apart, start = b"", _PROBE_TOKENS - _PROBE_OUTPUTS
    if target.model.stack.is_recurrent:  # Its state cannot go back.
        logits_of(0, start, 1)
    for rows in _PROBE_PASSES:
        apart += logits_of(start, start + rows, rows)
        start += rows
    return apart == together


def _matches_portable(ops: Ops, matrices: Iterable[PackedMatrix]) -> bool:
    """Tries every tile height on one panel of each depth, which a few whole passes cannot."""
    reference = CpuOps(ops.cores, PORTABLE, ops.dtype, Alone())
    generator = torch.Generator().manual_seed(0)
    count = Count(max(_ROW_COUNTS))
    repeated = torch.arange(count.capacity) % _DISTINCT_ROWS
    kinds = {(m.depth, m.panels.dtype, m.quantization): m for m in matrices if m.padded_outputs}
    for matrix in kinds.values():
        panel = matrix.outputs(range(PANEL_COLUMNS))
        x = Rows(torch.randn(_DISTINCT_ROWS, panel.depth, generator=generator)[repeated], count)
        on_host = panel.sample if isinstance(panel, DeviceMatrix) else panel
        (expected,) = _products(reference, x, on_host, [_DISTINCT_ROWS])
        if on_host is not panel or _uses_bf16_tiles(ops, panel):
            # GPUs and tiles sum in their own order, so only their own results have the same bytes.
            portable, (expected,) = expected, _products(ops, x, panel, [_DISTINCT_ROWS])
            if not _is_near(expected.view(torch.float32), portable.view(torch.float32)):
                return False
        for product in _products(ops, x, panel, _ROW_COUNTS):
            if not torch.equal(product, expected[repeated[: len(product)]]):
                return False
    return True


def _uses_bf16_tiles(ops: Ops, matrix: PackedMatrix) -> bool:
    has_tiles = ops.kernel_set == AMX and ops.matmul_kind == "exact"
    return has_tiles and ops.dtype != "float32" and matrix.panels.dtype == torch.bfloat16


def _is_near(values: torch.Tensor, expected: torch.Tensor) -> bool:
    return bool((values - expected).abs().max() <= _OTHER_ORDER * expected.abs().max())


def _products(
    ops: Ops, x: Rows, weight: PackedMatrix, row_counts: Iterable[int]
) -> list[torch.Tensor]:
    memory, out = ops.memory, ops.allocate(x.count, weight.padded_outputs)
    with ops.record() as program:
        ops.matmul(Rows(memory.place(x.tensor), x.count), weight, out)
    products = []
    for rows in row_counts:
        x.count.set(rows)
        program.run()
        product = torch.from_numpy(memory.fetch(memory.array(out.used())))
        products.append(product.nan_to_num().view(torch.int32))
    return products


def _on_every_rank(ops: Ops, holds: bool) -> bool:
    count = Count(1)
    count.set(1)
    own = torch.full((1, ops.comm.size), float(holds), dtype=torch.float32)
    votes = Rows(ops.memory.place(own), count)
    with ops.record() as program:
        ops.all_gather(votes, split(votes.width, ops.comm.size))
    program.run()
    return bool(votes.tensor.all())
