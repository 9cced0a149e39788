"""Times the target's pass against the machine's limit: `python -m benchmarks.passes --help`."""

import argparse
import statistics
import timeit
from functools import partial

from benchmarks.local import MODEL, multiplied_weights, run_pass, start_rank
from truedraft_cluster.config import EngineOptions
from truedraft_workers.layers.batch import varied_tokens
from truedraft_workers.ops.cpu.probes import measure_bandwidth, measure_peak
from truedraft_workers.protocol.plan import CacheState, Recurrence, pages_for


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4, 9, 16, 64])
    parser.add_argument("--context", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    room = max(options.rows)
    rank, spec = start_rank(
        EngineOptions(options.model, quantize=options.quantize, max_running_requests=room)
    )
    target, config = rank.target, spec.target.config
    pages = range(pages_for(options.context + max(options.rows)))
    # Pages that were never written would all be one page of zeros, which stays in the cache.
    for pool in target.cache.pools:
        pool[:, : len(pages)] = 0.01

    state = CacheState(tuple(pages), options.context, recurrence=Recurrence(0, 0))

    def run(rows: int) -> None:
        run_pass(rank, state, options.context, varied_tokens(rows, config.vocab_size))

    seconds: dict[int, list[float]] = {rows: [] for rows in options.rows}
    bandwidth = peak = 0.0
    for repeat in range(options.repeats):
        if repeat % 4 == 0:
            bandwidth = max(bandwidth, measure_bandwidth(spec.cores.ids, repeats=1))
            peak = max(peak, measure_peak(spec.cores.ids))
        for rows, times in seconds.items():
            times.append(timeit.timeit(partial(run, rows), number=1))

    weights, share = multiplied_weights(spec.target)
    size = rank.packed_bytes * share + options.context * target.cache.bytes_per_token
    attended = config.num_hidden_layers * config.num_attention_heads * config.head_dim
    row_flops = 2 * weights + 4 * attended * options.context
    bandwidth = max(bandwidth, size / min(min(times) for times in seconds.values()))
    if not options.quantize:
        peak = max(peak, *(rows * row_flops / min(times) for rows, times in seconds.items()))
    print(f"{rank.info.kernel_set}: {bandwidth / 1e9:.1f} GB/s, {peak / 1e9:.0f} GFLOP/s")
    print(f"{size / 1e9:.3f} GB a pass, {row_flops / 1e9:.2f} GFLOP a row")
    print("rows  median ms  least ms  limit ms  median/limit")
    for rows, times in seconds.items():
        # Integer products have a higher peak, which is not probed.
        limit = max(size / bandwidth, 0 if options.quantize else rows * row_flops / peak)
        median = statistics.median(times)
        figures = f"{median * 1e3:9.1f} {min(times) * 1e3:9.1f} {limit * 1e3:9.1f}"
        print(f"{rows:4}  {figures} {median / limit:13.2f}")


if __name__ == "__main__":
    main()
