"""Times a GPU's passes against its bandwidth and cuBLAS, in the shapes of Llama-3.1-8B.

It needs 16 GB of disk for the random weights, and 20 GB on the GPU.
"""

import argparse
import math
import statistics
import sys
import tempfile
import timeit
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.families import bytes_to_read
from benchmarks.local import start_rank
from benchmarks.random_weights import LLAMA_8B, Config, save_random, shapes_of
from truedraft_cluster.config import EngineOptions
from truedraft_cluster.placement.checks import check_options
from truedraft_workers.layers.batch import Feed, varied_tokens
from truedraft_workers.ops.gpu.device import measure_peaks, open_gpu
from truedraft_workers.protocol.plan import CacheState, pages_for
from truedraft_workers.protocol.sampling_params import SamplingParams
from truedraft_workers.utils.startup import SetupError

LEAST_SHARE = 0.8
ROWS = 16
MOST_COST = 1.15
PROMPTS = (128, 512, 2048)
LEAST_OF_CUBLAS = 0.5
"""For the best of the prompts."""


class Figures(NamedTuple):
    gpu: str
    bytes_per_second: float
    step_bytes: float
    step_seconds: float
    rows_seconds: float
    flops: float
    prefills: dict[int, tuple[float, float]]
    """For each length of a prompt, its seconds and its floating-point operations."""

    @property
    def share(self) -> float:
        return self.step_bytes / self.step_seconds / self.bytes_per_second

    @property
    def cost(self) -> float:
        return self.rows_seconds / self.step_seconds


def measure(
    config: Config = LLAMA_8B,
    context: int = 200,
    repeats: int = 50,
    prompts: Sequence[int] = PROMPTS,
) -> Figures:
    """Each time is a median, from the feed on the host to the picks on the host."""
    gpu, tokens = open_gpu(), max(context + ROWS, *prompts)
    options = EngineOptions(
        "", context_length=tokens, max_running_requests=1, prefill_chunk=tokens, device="cuda"
    )
    check_options(options)
    with tempfile.TemporaryDirectory() as folder:
        model = save_random(Path(folder) / "model", config)
        rank, spec = start_rank(replace(options, model=model))
    state = CacheState(tuple(range(pages_for(tokens))), 0)

    def median_seconds(start: int, count: int, outputs: int) -> float:
        feed = Feed()
        rows = feed.resume(state, start, varied_tokens(count, config["vocab_size"]))
        for row in rows[-outputs:]:
            feed.add_output(row, SamplingParams(), 0)
        run = partial(rank.target.run, feed)
        return statistics.median(timeit.repeat(run, repeat=repeats, number=1))

    median_seconds(0, context, 1)  # This fills the cache.
    step_seconds, rows_seconds = (median_seconds(context, rows, rows) for rows in (1, ROWS))
    prefills = {each: (median_seconds(0, each, 1), _operations(config, each)) for each in prompts}
    step_bytes, peaks = bytes_to_read(spec.target, context), measure_peaks(gpu)
    # No probe of the bandwidth is taken to be slower than the step itself.
    bandwidth = max(peaks.bytes_per_second, step_bytes / step_seconds)
    return Figures(
        gpu.name, bandwidth, step_bytes, step_seconds, rows_seconds, peaks.flops, prefills
    )


def _operations(config: Config, tokens: int) -> float:
    """Of the layers' products and of causal attention."""
    weights = sum(math.prod(shape) for name, shape in shapes_of(config).items() if "_proj" in name)
    queries = config["num_hidden_layers"] * config["num_attention_heads"] * config["head_dim"]
    return 2.0 * tokens * (weights + tokens * int(queries))


def report(figures: Figures) -> bool:
    """Whether all the goals are met."""
    print(f"{figures.gpu}: {figures.bytes_per_second / 1e9:.0f} GB/s")
    print(f"cuBLAS: {figures.flops / 1e12:.0f} TFLOP/s in one large product")
    print(
        f"1 row: {figures.step_seconds * 1e3:.2f} ms for {figures.step_bytes / 1e9:.2f} GB, "
        f"{figures.share:.1%} of the bandwidth (goal: at least {LEAST_SHARE:.0%})"
    )
    print(
        f"{ROWS} rows: {figures.rows_seconds * 1e3:.2f} ms, "
        f"{figures.cost:.2f} times one row (goal: at most {MOST_COST})"
    )
    best = 0.0
    for tokens, (seconds, operations) in figures.prefills.items():
        best = max(best, share := operations / seconds / figures.flops)
        print(f"Prefill of {tokens}: {seconds * 1e3:.1f} ms, {share:.0%} of cuBLAS's rate")
    print(f"Best prefill: {best:.0%} (goal: at least {LEAST_OF_CUBLAS:.0%})")
    return figures.share >= LEAST_SHARE and figures.cost <= MOST_COST and best >= LEAST_OF_CUBLAS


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
