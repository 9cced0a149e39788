"""Times the target's pass against the machine's limit: `python -m benchmarks.passes --help`."""

import argparse
import statistics
import timeit
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from functools import partial

from benchmarks.limits import Probe, Speeds, Timing, needed_work
from benchmarks.local import MODEL, start_rank
from benchmarks.random_formats import Layout, RandomReader, layouts, random_layers
from truedraft_cluster.config import EngineOptions
from truedraft_cluster.placement.machine import inspect_machine
from truedraft_workers.config.checkpoint import Checkpoint
from truedraft_workers.config.kv_cache import PAGE_TOKENS
from truedraft_workers.config.model import Quantization
from truedraft_workers.distributed.communicator import SingleRank
from truedraft_workers.executor.model_runner import ModelRunner
from truedraft_workers.layers.batch import Feed, varied_tokens
from truedraft_workers.layers.decoder import Decoder
from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.ops import kernel_sets
from truedraft_workers.ops.cpu.ops import CpuOps
from truedraft_workers.protocol.plan import CacheState, Recurrence, pages_for
from truedraft_workers.protocol.rank_config import Cores, Limits
from truedraft_workers.protocol.sampling_params import SamplingParams

SHORT_CONTEXT = 200
SEED_TOKENS = 4 * PAGE_TOKENS
"""A long context repeats their keys and values, but for the first page's attention sink."""
RANDOM_MEGABYTES = 400


@dataclass(frozen=True)
class Target:
    """A model in this process, with one sequence that has every page."""

    runner: ModelRunner
    checkpoint: Checkpoint
    quantize: Quantization | None = None

    def run(self, start: int, tokens: Sequence[int], outputs: int) -> None:
        """One pass, with logits for the last `outputs` rows."""
        feed, pages = Feed(), tuple(range(pages_for(start + len(tokens))))
        rows = feed.resume(CacheState(pages, start, recurrence=Recurrence(0, 0)), start, tokens)
        for row in rows[len(rows) - outputs :]:
            feed.add_output(row, SamplingParams(), 0)
        self.runner.run(feed)

    def prefill(self, start: int, tokens: Sequence[int]) -> None:
        """In the chunks of a server that has nothing else to do."""
        chunk = self.runner.limits.prefill_tokens
        for done in range(0, len(tokens), chunk):
            self.run(start + done, tokens[done : done + chunk], int(done + chunk >= len(tokens)))

    def fill(self, seed: Sequence[int], context: int) -> None:
        """Computes whole pages of keys and values for `seed`, and copies them up to `context`."""
        self.prefill(0, seed)
        computed = len(seed) // PAGE_TOKENS
        for pool in self.runner.cache.pools:
            for page in range(computed, min(pages_for(context), pool.shape[1])):
                pool[:, page] = pool[:, page - (computed - 1)]

    def time_passes(
        self,
        text: Sequence[int],
        context: int,
        row_counts: Sequence[int],
        repeats: int,
        probe: Callable[[], Speeds],
    ) -> dict[int, list[Timing]]:
        """Passes with logits for every row, over the `text` that follows the filled `context`.

        A mixture of experts moves on through the text, since its tokens decide what it reads.
        """
        timings: dict[int, list[Timing]] = {rows: [] for rows in sorted(row_counts)}
        self.run(context, text[: max(row_counts)], max(row_counts))  # It touches every buffer.
        stride = max(row_counts) if self.runner.model.count_active_experts() else 0
        for skipped in (repeat * stride for repeat in range(repeats)):
            speeds, start = probe(), context + skipped
            for rows, each in timings.items():
                run = partial(self.run, start, text[skipped : skipped + rows], rows)
                seconds = timeit.timeit(run, number=1)
                active = self.runner.model.count_active_experts()
                work = needed_work(
                    self.checkpoint, rows, start, active_experts=active, quantize=self.quantize
                )
                each.append(Timing(seconds, work, speeds))
        return timings


def load_target(model: str, tokens: int, rows: int, quantize: Quantization | None = None) -> Target:
    """Loads it as a server would, with room for a context of `tokens` and passes of `rows`."""
    options = EngineOptions(
        model,
        quantize=quantize,
        max_running_requests=rows,
        kv_cache_tokens=pages_for(tokens) * PAGE_TOKENS,
    )
    rank, spec = start_rank(options)
    return Target(rank.target, spec.target, quantize)


def random_target(like: str, layout: Layout, least_bytes: int, tokens: int, rows: int) -> Target:
    checkpoint = random_layers(open_checkpoint(like), layout, least_bytes)
    cores = Cores(inspect_machine().physical_cores)
    ops = CpuOps(cores, kernel_sets.choose(None), "auto", SingleRank())
    limits = Limits(tokens, 1, 0, max(rows, SEED_TOKENS), pages_for(tokens))
    return Target(ModelRunner(ops, Decoder(RandomReader(checkpoint, layout)), limits), checkpoint)


def time_varied_tokens(
    target: Target, context: int, rows: Sequence[int], repeats: int, probe: Callable[[], Speeds]
) -> dict[int, list[Timing]]:
    text = varied_tokens(SEED_TOKENS + repeats * max(rows), target.checkpoint.config.vocab_size)
    target.fill(text[:SEED_TOKENS], context)
    return target.time_passes(text[SEED_TOKENS:], context, rows, repeats, probe)


def main() -> None:
    by_format = {name: each for each in layouts() for name in each.name.split(", ")}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    weights = parser.add_mutually_exclusive_group()
    weights.add_argument("--quantize", choices=["int8", "int4"])
    weights.add_argument(
        "--formats", nargs="+", choices=by_format, help="random layers in the model's shapes"
    )
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4, 9, 16, 64])
    parser.add_argument("--context", type=int, default=SHORT_CONTEXT)
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    widest, probe = max(options.rows), Probe(inspect_machine().physical_cores)
    room = max(options.context, SEED_TOKENS) + options.repeats * widest
    for name in options.formats or [options.model]:
        if options.formats:
            size = RANDOM_MEGABYTES * 10**6
            target = random_target(options.model, by_format[name], size, room, widest)
        else:
            target = load_target(name, room, widest, options.quantize)
        timings = time_varied_tokens(target, options.context, options.rows, options.repeats, probe)
        probes = zip(*(astuple(each.speeds) for each in timings[widest]), strict=True)
        bandwidth, peak, integer_peak = (statistics.median(each) / 1e9 for each in probes)
        speeds = f"{bandwidth:.1f} GB/s, {peak:.0f} GFLOP/s, {integer_peak:.0f} int8 GOP/s"
        print(f"{name} on {target.runner.ops.kernel_set}: {speeds}")
        print("rows  median ms  least ms  limit ms  time/limit")
        for rows, passes in timings.items():
            seconds = [each.seconds for each in passes]
            limit = statistics.median(each.work.least_seconds(each.speeds) for each in passes)
            times = (
                f"{each * 1e3:9.1f}" for each in (statistics.median(seconds), min(seconds), limit)
            )
            ratio = statistics.median(each.over_limit for each in passes)
            print(f"{rows:4}  {' '.join(times)} {ratio:11.2f}", flush=True)


if __name__ == "__main__":
    main()
