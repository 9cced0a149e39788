"""Times a GPU's decode step against its memory bandwidth, in the shapes of Llama-3.1-8B.

It needs 16 GB of disk for the random weights, and 20 GB on the GPU.
"""

import argparse
import statistics
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.families import bytes_to_read
from benchmarks.local import run_pass, start_rank
from benchmarks.random_weights import LLAMA_8B, Config, save_random
from truedraft_cluster.config import EngineOptions
from truedraft_cluster.placement.checks import check_options
from truedraft_workers.layers.batch import varied_tokens
from truedraft_workers.ops.gpu.device import measure_peaks, open_gpu
from truedraft_workers.protocol.plan import CacheState, pages_for
from truedraft_workers.utils.startup import SetupError

LEAST_SHARE = 0.7
ROWS = 16
MOST_COST = 1.15


class Figures(NamedTuple):
    gpu: str
    bytes_per_second: float
    step_bytes: float
    step_seconds: float
    rows_seconds: float

    @property
    def share(self) -> float:
        return self.step_bytes / self.step_seconds / self.bytes_per_second

    @property
    def cost(self) -> float:
        return self.rows_seconds / self.step_seconds


def measure(config: Config = LLAMA_8B, context: int = 200, repeats: int = 50) -> Figures:
    """Each time is a median, from the feed on the host to the picks on the host."""
    gpu, tokens = open_gpu(), context + ROWS
    check_options(EngineOptions("", device="cuda"))
    with tempfile.TemporaryDirectory() as folder:
        model = save_random(Path(folder) / "model", config)
        rank, spec = start_rank(
            EngineOptions(model, context_length=tokens, max_running_requests=1, device="cuda")
        )
    state = CacheState(tuple(range(pages_for(tokens))), 0)
    vocab_size = spec.target.config.vocab_size

    def run(start: int, count: int) -> None:
        run_pass(rank, state, start, varied_tokens(count, vocab_size))

    for start in range(0, context, ROWS):
        run(start, ROWS)
    seconds = [
        statistics.median(timeit.repeat(partial(run, context, rows), repeat=repeats, number=1))
        for rows in (1, ROWS)
    ]
    step_bytes = bytes_to_read(spec.target, context)
    # No probe of the bandwidth is taken to be slower than the step itself.
    bandwidth = max(measure_peaks(gpu).bytes_per_second, step_bytes / seconds[0])
    return Figures(gpu.name, bandwidth, step_bytes, *seconds)


def report(figures: Figures) -> bool:
    """Whether both goals are met."""
    print(f"{figures.gpu}: {figures.bytes_per_second / 1e9:.0f} GB/s")
    print(
        f"1 row: {figures.step_seconds * 1e3:.2f} ms for {figures.step_bytes / 1e9:.2f} GB, "
        f"{figures.share:.0%} of the bandwidth (goal: at least {LEAST_SHARE:.0%})"
    )
    print(
        f"{ROWS} rows: {figures.rows_seconds * 1e3:.2f} ms, "
        f"{figures.cost:.2f} times one row (goal: at most {MOST_COST})"
    )
    return figures.share >= LEAST_SHARE and figures.cost <= MOST_COST


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=50)
    options = parser.parse_args()
    try:
        figures = measure(context=options.context, repeats=options.repeats)
    except SetupError as error:
        sys.exit(f"error: {error}")
    sys.exit(0 if report(figures) else 1)


if __name__ == "__main__":
    main()
