"""Times passes at start-up, for `--width auto` to begin with, and to estimate the speed-up."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from truedraft_workers.batch import rehearsal
from truedraft_workers.drafters.base import Drafter
from truedraft_workers.ops.cpu import CpuOps
from truedraft_workers.prices import Curve, PassCosts
from truedraft_workers.runner import Runner
from truedraft_workers.spec import Limits

ROWS = (1, 4, 6, 8, 12, 16, 32)
_LONG_CONTEXT = 4096
_LONG_CONTEXT_ROWS = 12
_SKETCH_ROWS = (1, _LONG_CONTEXT_ROWS, 24)


def measure_costs(
    target: Runner, weight_bytes: int, drafter: Drafter | None, limits: Limits
) -> PassCosts:
    """Every rank runs the same passes, whatever they take. `weight_bytes` is its own share."""
    costs = _target_costs(target, weight_bytes, limits, ROWS, repeated=len(ROWS) + 1)
    if drafter is None:
        return costs
    passes = [partial(drafter.rehearse, rows) for rows in ROWS]
    return replace(costs, draft=Curve(ROWS, tuple(_least_seconds(passes, len(passes)))))


def sketch_costs(target: Runner, weight_bytes: int, limits: Limits) -> PassCosts | None:
    """The few passes that a fixed width's estimate needs. Only the two cheapest are repeated."""
    if not limits.width:
        return None
    rows = tuple(sorted({*_SKETCH_ROWS, min(limits.width + 1, max(ROWS))}))
    return _target_costs(target, weight_bytes, limits, rows, repeated=2)


def _target_costs(
    target: Runner, weight_bytes: int, limits: Limits, rows: tuple[int, ...], repeated: int
) -> PassCosts:
    context = min(_LONG_CONTEXT, limits.context_length - _LONG_CONTEXT_ROWS)
    shapes = [*((count, 0) for count in rows), (_LONG_CONTEXT_ROWS, context)]
    feeds = [rehearsal(*shape, target.model.config.vocab_size) for shape in shapes]
    if not isinstance(target.ops, CpuOps):  # A GPU's first pass of a size builds its graph.
        repeated = len(feeds)
    *seconds, long_seconds = _least_seconds([partial(target.run, feed) for feed in feeds], repeated)
    verify = Curve(rows, tuple(seconds))
    attention_seconds = max(0.0, long_seconds - verify.at(_LONG_CONTEXT_ROWS))
    return PassCosts(
        verify,
        None,
        # The rehearsal reads one page over and over, so it says nothing of memory traffic.
        key_seconds=seconds[0] * target.cache.bytes_per_token / max(weight_bytes, 1),
        row_key_seconds=attention_seconds / (context * _LONG_CONTEXT_ROWS),
    )


def _least_seconds(passes: Sequence[Callable[[], object]], repeated: int) -> list[float]:
    """Runs all the passes, and then the first `repeated` of them again."""
    least = [math.inf] * len(passes)
    for index in (*range(len(passes)), *range(repeated)):
        started = time.perf_counter()
        passes[index]()
        least[index] = min(least[index], time.perf_counter() - started)
    return least
