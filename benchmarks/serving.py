"""A server's speed beside the memory bandwidth, and its memory: `python -m benchmarks.serving -h`.

Other options go to `truedraft serve`. A bandwidth probe runs before each request, because on a
shared host the bandwidth changes from minute to minute.
"""

import argparse
import statistics
from pathlib import Path

import psutil

from benchmarks.local import MODEL, multiplied_weights, read_texts
from truedraft_cli.bench.servers import child_server
from truedraft_cluster.placement.machine import inspect_machine
from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.ops.cpu.probes import measure_bandwidth

_TOKENS = 128
_WARMUPS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("prompts", type=Path, help="a prompts file, of raw text")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--limit", type=int, help="use only so many prompts")
    options, flags = parser.parse_known_args()
    texts = read_texts(options.prompts)[: options.limit]
    cores = inspect_machine().physical_cores
    speeds, bandwidths = [], []
    flags = ["--model", options.model, "--no-prefix-cache", *flags]
    with child_server("server", flags) as server, server.client() as client:
        for _ in range(_WARMUPS):
            client.generate("Once upon a time", max_tokens=16, ignore_eos=True)
        for text in texts:
            bandwidths.append(measure_bandwidth(cores, repeats=1))
            answer = client.generate(text, max_tokens=_TOKENS, temperature=0, ignore_eos=True)
            speeds.append((_TOKENS - 1) / answer.decode_seconds)
            print(f"{speeds[-1]:.2f} tokens/s, probe {bandwidths[-1] / 1e9:.1f} GB/s", flush=True)
        # Proportional set sizes count a page that processes share only once.
        held = sum(p.memory_full_info().pss for p in psutil.Process().children(recursive=True))

    checkpoint = open_checkpoint(options.model)
    weights = checkpoint.weight_bytes * multiplied_weights(checkpoint)[1]
    shares = [weights * s / b for s, b in zip(speeds, bandwidths, strict=True)]
    rate = weights * statistics.median(speeds)
    print(f"{weights / 1e9:.2f} GB of stored weights a token is {rate / 1e9:.1f} GB/s:")
    print(f"  {statistics.median(shares):.0%} of the probe before each request (median)")
    print(f"  {rate / max(bandwidths):.0%} of the best probe, {max(bandwidths) / 1e9:.1f} GB/s")
    print(f"the server's processes hold {held / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
