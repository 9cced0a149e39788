"""The passes that a rank runs before it serves: a check of batch invariance, and then timings.

The cost model of `--width auto`, the size of prefill's chunks and the speed-up metric start from
the timings. A later start of the same model reuses the target's, but always runs the check.
"""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from truedraft_workers.config.kv_cache import PAGE_TOKENS
from truedraft_workers.config.sharding import PANEL_COLUMNS, split
from truedraft_workers.distributed.communicator import SingleRank
from truedraft_workers.executor.model_runner import ModelRunner
from truedraft_workers.layers.batch import Feed, dummy_feed, varied_tokens
from truedraft_workers.ops.cpu.matmul import takes_bf16_inputs
from truedraft_workers.ops.cpu.ops import CpuOps
from truedraft_workers.ops.gpu.weights import DeviceMatrix
from truedraft_workers.ops.interface import Ops
from truedraft_workers.ops.kernel_sets import AMX, PORTABLE
from truedraft_workers.ops.operands import Count, Rows
from truedraft_workers.protocol.cost_model import Curve, ExpertCounts, PassCosts
from truedraft_workers.protocol.plan import NO_SLOT, CacheState, Recurrence, pages_for
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.protocol.sampling_params import SamplingParams
from truedraft_workers.quantization.packed import PackedMatrix
from truedraft_workers.spec_decode.drafter import Drafter
from truedraft_workers.worker import saved_costs

ROWS = (1, 4, 6, 8, 12, 16, 32)
_SHORT_PASSES = 4
"""These run twice. The longer ones would delay the start, and a stall spoils them less."""
EXPERT_ROWS = (1, 2, *ROWS[1:])
"""In a mixture of experts, the first draft adds more experts than any other."""
_LONG_CONTEXT = 4096
_LONG_CONTEXT_ROWS = 12
_ROUGH_ROWS = (1, _LONG_CONTEXT_ROWS, 24)
_WORTH_SAVING_SECONDS = 0.25
_MOST_DRIFT = 1.5
"""Saved timings are taken again if a pass of one row is now this much faster or slower."""

# The probe crosses the edge of a page and of an attention segment, behind one page that is read
# over and over. Its last rows are computed again in passes of these sizes.
_PROBE_START = 240
_PROBE_TOKENS = 20
_PROBE_PAGES = (0,) * pages_for(_PROBE_START) + (1, 2)
_PROBE_PASSES = (5, 1)
_PROBE_OUTPUTS = sum(_PROBE_PASSES)

_DISTINCT_ROWS = 7
_ROW_COUNTS = (*range(1, 19), 25, 33, 64, 250)
_TOLERANCE = 1e-4
"""How far another order of summation may move a product, as a share of the largest."""


def with_room_for_probe(limits: Limits, rows: int = _PROBE_TOKENS) -> Limits:
    """Widens the limits to fit the check's passes, and a pass of `rows` outputs."""
    pages = len(set(_PROBE_PAGES))
    return replace(
        limits,
        window=limits.window and replace(limits.window, pages=max(limits.window.pages, pages)),
        context_length=max(limits.context_length, _PROBE_START + rows),
        prefill_tokens=max(limits.prefill_tokens, rows),
        pages=max(limits.pages, pages),
    )


def find_fault(target: ModelRunner, matrices: Iterable[PackedMatrix]) -> str | None:
    """Says why the ops are not batch invariant, if they are not. All ranks run it and agree."""
    if not _rows_are_independent(target):
        return "a row's logits changed with the rows beside it"
    if not _on_every_rank(target.ops, _matches_portable(target.ops, matrices)):
        return "a matrix product differed from the portable kernels'"
    return None


def _rows_are_independent(target: ModelRunner) -> bool:
    """Runs the whole model, so that it covers every op at its real shape."""
    tokens = varied_tokens(_PROBE_TOKENS, target.model.config.vocab_size)

    def logits_of(start: int, end: int, outputs: int) -> bytes:
        feed = Feed()
        state = CacheState(_PROBE_PAGES, 0, recurrence=Recurrence(0 if start else NO_SLOT, 0))
        rows = feed.resume(state, _PROBE_START + start, tokens[start:end])
        for row in rows[-outputs:]:
            feed.add_output(row, SamplingParams(), feed.position[row] + 1)
        target.run(feed)
        logits = target.logits()
        # A broken checkpoint gives NaN, whose payload bits mean nothing.
        return np.where(np.isnan(logits), np.float32("nan"), logits).tobytes()

    first_page = Feed()
    first_page.resume(
        CacheState((0,), 0, recurrence=Recurrence(NO_SLOT, 0)), 0, tokens[:PAGE_TOKENS]
    )
    target.run(first_page)
    together = logits_of(0, _PROBE_TOKENS, _PROBE_OUTPUTS)
    apart, start = b"", _PROBE_TOKENS - _PROBE_OUTPUTS
    if target.model.stack.is_recurrent:  # Its state cannot be rewound, so start again.
        logits_of(0, start, 1)
    for rows in _PROBE_PASSES:
        apart += logits_of(start, start + rows, rows)
        start += rows
    return apart == together


def _matches_portable(ops: Ops, matrices: Iterable[PackedMatrix]) -> bool:
    """Tries every tile height on one panel of each depth, which a few whole passes cannot."""
    reference = CpuOps(ops.cores, PORTABLE, ops.dtype, SingleRank())
    generator = torch.Generator().manual_seed(0)
    count = Count(max(_ROW_COUNTS))
    repeated = torch.arange(count.capacity) % _DISTINCT_ROWS
    kinds = {(m.depth, m.format, m.input_order is None): m for m in matrices if m.padded_outputs}
    for matrix in kinds.values():
        panel = matrix.outputs(range(PANEL_COLUMNS))
        x = Rows(torch.randn(_DISTINCT_ROWS, panel.depth, generator=generator)[repeated], count)
        on_tiles = _uses_bf16_tiles(ops, panel)
        if on_tiles:  # The portable kernels would not round the inputs of FP8 weights.
            x.tensor.copy_(x.tensor.bfloat16())
        on_host = panel.sample if isinstance(panel, DeviceMatrix) else panel
        (expected,) = _products(reference, x, on_host, [_DISTINCT_ROWS])
        if on_host is not panel or on_tiles:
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
    return has_tiles and takes_bf16_inputs(matrix, ops.dtype, AMX)


def _is_near(values: torch.Tensor, expected: torch.Tensor) -> bool:
    return bool((values - expected).abs().max() <= _TOLERANCE * expected.abs().max())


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
    """Whether `holds` is true on all ranks, each of which must call this."""
    count = Count(1)
    count.set(1)
    own = torch.full((1, ops.comm.size), float(holds), dtype=torch.float32)
    votes = Rows(ops.memory.place(own), count)
    with ops.record() as program:
        ops.all_gather(votes, split(votes.width, ops.comm.size))
    program.run()
    return bool(votes.tensor.all())


def measure_costs(
    target: ModelRunner,
    weight_bytes: int,
    drafter: Drafter | None,
    limits: Limits,
    fingerprint: str = "",
) -> PassCosts:
    """Times the target and the drafter. `weight_bytes` is this rank's share of the target.

    Every rank runs the same passes, however long they take, because each pass has gathers.
    With the target's `fingerprint`, its timings are kept for the next start.
    """
    knots = EXPERT_ROWS if target.model.mixtures else ROWS
    costs = _target_costs(target, weight_bytes, limits, knots, _SHORT_PASSES, fingerprint)
    if drafter is None:
        return costs
    passes = [partial(drafter.run_dummy_pass, rows) for rows in ROWS]
    return replace(costs, draft=Curve(ROWS, tuple(_least_seconds(passes, len(passes)))))


def measure_rough_costs(
    target: ModelRunner, weight_bytes: int, limits: Limits, fingerprint: str = ""
) -> PassCosts:
    """Times the few passes that prefill's chunks and the speed-up metric need at a fixed width."""
    rows = tuple(sorted({*_ROUGH_ROWS, min(limits.width + 1, max(ROWS))}))
    return _target_costs(target, weight_bytes, limits, rows, 2, fingerprint)


def _target_costs(
    target: ModelRunner,
    weight_bytes: int,
    limits: Limits,
    rows: tuple[int, ...],
    repeated: int,
    fingerprint: str,
) -> PassCosts:
    context = min(_LONG_CONTEXT, limits.context_length - _LONG_CONTEXT_ROWS)
    measure = partial(_time_target, target, weight_bytes, context, rows)
    if not isinstance(target.ops, CpuOps):  # A GPU's first pass of a size builds its graph.
        return measure(len(rows) + 1)
    if not fingerprint:
        return measure(repeated)
    key = saved_costs.key_of(target.ops, fingerprint, rows, context)
    saved = saved_costs.load(key)
    if _on_every_rank(target.ops, saved is not None) and saved and _still_hold(saved, target):
        return saved
    costs = measure(repeated)
    if sum(costs.verify.seconds) >= _WORTH_SAVING_SECONDS:
        saved_costs.save(key, costs)
    return costs


def _still_hold(costs: PassCosts, target: ModelRunner) -> bool:
    """No key can show that the machine was busy when they were taken. All ranks agree."""
    feed = dummy_feed(1, 0, target.model.config.vocab_size)
    (seconds,) = _least_seconds([partial(target.run, feed)], 0)
    ratio = seconds / costs.verify.at(1)
    return _on_every_rank(target.ops, 1 / _MOST_DRIFT <= ratio <= _MOST_DRIFT)


def _time_target(
    target: ModelRunner, weight_bytes: int, context: int, rows: tuple[int, ...], repeated: int
) -> PassCosts:
    shapes = [*((count, 0) for count in rows), (_LONG_CONTEXT_ROWS, context)]
    feeds = [dummy_feed(*shape, target.model.config.vocab_size) for shape in shapes]
    active = [0.0] * len(feeds)

    def run(index: int) -> None:
        target.run(feeds[index])
        active[index] = target.model.mean_active_experts()

    *seconds, long_seconds = _least_seconds([partial(run, i) for i in range(len(feeds))], repeated)
    total = max((each.config.router.experts for each in target.model.mixtures), default=0)
    verify = Curve(rows, tuple(seconds))
    attention_seconds = max(0.0, long_seconds - verify.at(_LONG_CONTEXT_ROWS))
    return PassCosts(
        verify,
        None,
        # The dummy pass reads one page over and over, so it says nothing of memory traffic.
        key_seconds=seconds[0] * target.cache.bytes_per_token / max(weight_bytes, 1),
        row_key_seconds=attention_seconds / (context * _LONG_CONTEXT_ROWS),
        experts=ExpertCounts(tuple(active[:-1]), total) if total else None,
    )


def _least_seconds(passes: Sequence[Callable[[], object]], repeated: int) -> list[float]:
    """Runs all the passes, and then the first `repeated` of them again."""
    least = [math.inf] * len(passes)
    for index in (*range(len(passes)), *range(repeated)):
        started = time.perf_counter()
        passes[index]()
        least[index] = min(least[index], time.perf_counter() - started)
    return least
