"""Times passes at start-up, so that `--width auto` begins with this machine's costs."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial

from truedraft_workers.batch import rehearsal
from truedraft_workers.drafters.base import Drafter
from truedraft_workers.prices import Curve, PassCosts
from truedraft_workers.runner import Runner
from truedraft_workers.spec import Limits

ROWS = (1, 4, 6, 8, 12, 16, 32)
_LONG_CONTEXT = 4096
_LONG_CONTEXT_ROWS = 12
_REPEATS = 2


def measure_costs(
    target: Runner, weight_bytes: int, drafter: Drafter | None, limits: Limits
) -> PassCosts:
    """Every rank runs the same passes, whatever they take. `weight_bytes` is its own share."""
    context = min(_LONG_CONTEXT, limits.context_length - _LONG_CONTEXT_ROWS)
    feeds = [*map(rehearsal, ROWS), rehearsal(_LONG_CONTEXT_ROWS, context)]
    *seconds, long_seconds = _least_seconds([partial(target.run, feed) for feed in feeds])
    verify = Curve(ROWS, tuple(seconds))
    draft = None
    if drafter:
        passes = [partial(drafter.rehearse, rows) for rows in ROWS]
        draft = Curve(ROWS, tuple(_least_seconds(passes)))
    attention_seconds = max(0.0, long_seconds - verify.at(_LONG_CONTEXT_ROWS))
    return PassCosts(
        verify,
        draft,
        # The rehearsal reads one page over and over, so it says nothing of memory traffic.
        key_seconds=seconds[0] * target.cache.bytes_per_token / max(weight_bytes, 1),
        row_key_seconds=attention_seconds / (context * _LONG_CONTEXT_ROWS),
    )


def _least_seconds(passes: Sequence[Callable[[], object]]) -> list[float]:
    least = [math.inf] * len(passes)
    for _ in range(_REPEATS):
        for index, run in enumerate(passes):
            started = time.perf_counter()
            run()
            least[index] = min(least[index], time.perf_counter() - started)
    return least
