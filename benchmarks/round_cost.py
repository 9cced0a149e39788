"""A DFlash round against a decode step, in the shapes of Llama-3.1-8B and with random weights.

`python -m benchmarks.round_cost --help`. One rank runs in this process, so Ray and gRPC are left
out. Random drafts are rejected, so the drafter takes in one row a round, and not up to nine.
"""

import argparse
import math
import shutil
import statistics
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.local import run_pass, start_rank
from benchmarks.random_weights import (
    LLAMA_8B,
    LLAMA_8B_DFLASH,
    Config,
    save_random,
    shapes_of,
    with_layers,
)
from truedraft_cluster.config import EngineOptions
from truedraft_workers.ops.operands import Count, Rows
from truedraft_workers.protocol.plan import CacheState, Plan, Step, pages_for
from truedraft_workers.protocol.sampling_params import SamplingParams
from truedraft_workers.utils.startup import SetupError
from truedraft_workers.worker.rank import Rank

WIDTH = 8
ROWS = WIDTH + 1


class Seconds(NamedTuple):
    step: float
    """The target's pass of one row."""
    rows: float
    """The target's pass of nine rows."""
    round: float
    """Drafting, the pass of nine rows, acceptance, and the update of the drafter's cache."""
    step_head: float
    """The LM head's part of `step`."""
    rows_head: float

    def scaled(self, factor: float) -> "Seconds":
        """The times with `factor` times as many layers, and the same LM head and drafter."""
        step = self.step_head + factor * (self.step - self.step_head)
        rows = self.rows_head + factor * (self.rows - self.rows_head)
        return self._replace(step=step, rows=rows, round=self.round + rows - self.rows)


def main(target: Config = LLAMA_8B, draft: Config = LLAMA_8B_DFLASH) -> None:
    depth = target["num_hidden_layers"]
    fewest = len(draft["dflash_config"]["target_layer_ids"])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=depth, help="the target's, to save memory")
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--draft-quantize", choices=["int8", "int4", "none"], default="int8")
    parser.add_argument("--context", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--folder", type=Path, default=tempfile.gettempdir(), help="for weights")
    options = parser.parse_args()
    if not fewest <= options.layers <= depth:
        parser.error(f"--layers must be from {fewest} to {depth}")
    if options.context < 1 or options.repeats < 2:
        parser.error("--context must be at least 1, and --repeats at least 2")
    configs = with_layers(target, draft, options.layers)
    size = sum(2 * math.prod(shape) for config in configs for shape in shapes_of(config).values())
    if not options.folder.is_dir() or shutil.disk_usage(options.folder).free < size:
        parser.error(f"--folder {options.folder} is not a folder with {size / 1e9:.1f} GB free")

    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        print(f"writing {size / 1e9:.1f} GB of random weights", flush=True)
        engine = EngineOptions(
            model=save_random(Path(folder, "target"), configs[0]),
            draft=save_random(Path(folder, "draft"), configs[1]),
            width=WIDTH,
            quantize=options.quantize,
            draft_quantize=options.draft_quantize,
            max_running_requests=1,
            context_length=options.context + 2 * ROWS,
            kv_cache_tokens=options.context + 4 * ROWS + 32,
        )
        try:
            rank, spec = start_rank(engine)
        except SetupError as error:
            parser.exit(1, f"error: {error}\n")
    drafter = "bf16" if options.draft_quantize == "none" else options.draft_quantize
    print(
        f"{rank.info.kernel_set} on {len(spec.cores.ids)} cores, context {options.context}, "
        f"target in {options.quantize or 'bf16'}, drafter in {drafter}"
    )
    timings = measure(rank, options.context, spec.limits.prefill_tokens, options.repeats)
    print(f"{'target layers':16} step ms  {ROWS} rows ms  round ms  {ROWS} rows/step  round/step")
    _report(f"{options.layers}, measured", timings)
    if options.layers < depth:
        _report(f"{depth}, scaled", [each.scaled(depth / options.layers) for each in timings])


def measure(rank: Rank, context: int, chunk: int, repeats: int) -> list[Seconds]:
    """All take turns, so that a change in the machine's pace cancels in their ratios."""
    pages = tuple(range(pages_for(context + ROWS)))

    def run_step(start: int, end: int, width: int) -> None:
        state, tokens = (
            CacheState(pages, start),
            tuple(position % 200 for position in range(start, end)),
        )
        step = Step(
            tokens, end, state, state, samples=width > 0, width=width, sampling=SamplingParams()
        )
        (result,) = rank.run(Plan((step,))).steps
        if result.proposed != width or result.error:
            raise RuntimeError(f"a round had {result.proposed} of {width} drafts: {result.error}")

    for start in range(0, context, chunk):
        run_step(start, min(start + chunk, context), 0)
    target_pass = partial(run_pass, rank, CacheState(pages, context), context)
    works = (
        partial(target_pass, [1]),
        partial(target_pass, [1] * ROWS),
        partial(run_step, context, context + 1, WIDTH),
        _head_pass(rank, 1),
        _head_pass(rank, ROWS),
    )
    turns = [Seconds(*(timeit.timeit(w, number=1) for w in works)) for _ in range(1 + repeats)]
    return turns[1:]


def _head_pass(rank: Rank, rows: int) -> Callable[[], None]:
    ops, head = rank.target.ops, rank.target.model.lm_head
    x = Rows.allocate(Count(rows), head.weight.depth)
    x.count.set(rows)
    x.tensor.fill_(1)
    with ops.record() as program:
        head.logits(ops, x)
    return program.run


def _report(name: str, timings: list[Seconds]) -> None:
    """Medians, with the quartiles of the last ratio."""
    step, rows, round_, *_ = (1e3 * statistics.median(each) for each in zip(*timings, strict=True))
    rows_cost = statistics.median(each.rows / each.step for each in timings)
    low, cost, high = statistics.quantiles([each.round / each.step for each in timings])
    figures = f"{step:7.1f} {rows:10.1f} {round_:9.1f} {rows_cost:12.2f} {cost:11.2f}"
    print(f"{name:16} {figures} ({low:.2f}-{high:.2f})")


if __name__ == "__main__":
    main()
