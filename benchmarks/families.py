"""Times a pass of each family against the memory bandwidth, on a few random layers at real width.

The largest needs 14 GB of memory.
"""

import argparse
import statistics
import tempfile
import timeit
from functools import partial
from pathlib import Path
from random import Random

from benchmarks.family_shapes import SHAPES, random_checkpoint, save_source
from truedraft_cluster.placement.machine import inspect_machine
from truedraft_workers.config.checkpoint import Checkpoint
from truedraft_workers.config.model import MoeConfig
from truedraft_workers.layers.batch import Feed
from truedraft_workers.loader.shapes import EMBEDDING
from truedraft_workers.loader.weight_files import total_bytes
from truedraft_workers.ops.cpu.probes import bandwidth_meter
from truedraft_workers.protocol.plan import PAGE_TOKENS, Recurrence, State, pages_for
from truedraft_workers.protocol.rank_config import Cores, Limits, RankSpec
from truedraft_workers.protocol.sampling_params import SamplingParams
from truedraft_workers.worker.rank import Rank

_CHUNK = 128


def bytes_to_read(model: Checkpoint, context: int) -> float:
    """For one row: stored weights but for the embedding and idle experts, and the state."""
    mixtures = [each.mlp for each in model.stack.layers if isinstance(each.mlp, MoeConfig)]
    share = mixtures[0].router.chosen / mixtures[0].router.experts if mixtures else 0
    weights = sum(
        total_bytes({name: tensor}) * (share if ".experts." in name else 1)
        for name, tensor in model.tensors.items()
        if name != EMBEDDING
    )
    footprint = model.stack.footprint("bf16")
    return weights + footprint.state + footprint.page * context / PAGE_TOKENS


def measure(model: Checkpoint, cores: Cores, rows: list[int], context: int, repeats: int) -> str:
    pages = pages_for(context + max(rows))
    limits = Limits(pages * PAGE_TOKENS, 1, 0, max(_CHUNK, *rows), pages)
    target = Rank(RankSpec(model, None, limits, cores)).target
    state, generator = State(tuple(range(pages)), 0, recurrence=Recurrence(0, 0)), Random(0)

    def run(start: int, count: int) -> None:
        feed, tokens = Feed(), generator.choices(range(model.config.vocab_size), k=count)
        for row in feed.resume(state, start, tokens):
            feed.add_output(row, SamplingParams(), 0)
        target.run(feed)

    for start in range(0, context, _CHUNK):
        run(start, min(_CHUNK, context - start))
    seconds: dict[int, list[float]] = {count: [] for count in rows}
    woken: dict[int, list[int]] = {count: [] for count in rows}
    probe, bandwidths = bandwidth_meter(cores.ids), []
    for _ in range(repeats):
        bandwidths.append(probe())
        for count in rows:
            seconds[count].append(timeit.timeit(partial(run, context, count), number=1))
            woken[count] += target.model.count_woken_experts()
    size, step = bytes_to_read(model, context), statistics.median(seconds[rows[0]])
    shares = [size / each / limit for each, limit in zip(seconds[rows[0]], bandwidths, strict=True)]
    low, share, high = statistics.quantiles(shares)
    cells = [
        f"{size / 1e9:.2f} GB",
        f"{step * 1e3:.1f} ms",
        f"{share:.0%} ({low:.0%} to {high:.0%}) of {statistics.median(bandwidths) / 1e9:.1f} GB/s",
        f"{size / step / max(bandwidths):.0%} of the best probe",
    ]
    for count in rows[1:]:
        experts = f" ({statistics.fmean(woken[count]):.0f} experts)" if woken[count] else ""
        cells.append(f"{count} rows {statistics.median(seconds[count]) / step:.2f}x{experts}")
    return ", ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    parser.add_argument("--rows", type=int, nargs="+", default=[4, 9], help="beside one row")
    parser.add_argument("--context", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    machine = inspect_machine()
    cores = Cores(machine.physical_cores)
    with tempfile.TemporaryDirectory() as folder:
        source = save_source(Path(folder) / "source.safetensors")
        for name in options.shapes:
            model = random_checkpoint(name, SHAPES[name], source)
            result = measure(model, cores, [1, *options.rows], options.context, options.repeats)
            print(f"{name}: {result}", flush=True)


if __name__ == "__main__":
    main()
