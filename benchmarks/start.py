"""The time from launching a server to its first answer: `python -m benchmarks.start -h`.

Other options go to `truedraft serve`. The first start may download and hash, and it times the
passes. A virtual machine may take free memory back, which makes it slow to touch, so that is timed.
"""

import argparse
import mmap
import statistics
import time

import psutil

from benchmarks.local import MODEL
from truedraft_cli.bench.servers import child_server

_PROBE_BYTES = 2**30
_CHAT = [{"role": "user", "content": "Name three rivers."}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--starts", type=int, default=3, help="how many follow the first")
    options, flags = parser.parse_known_args()
    answers = []
    for number in range(1 + options.starts):
        launched = time.monotonic()
        with child_server("server", ["--model", options.model, *flags]) as server:
            ready = time.monotonic() - launched
            with server.client() as client:
                client.generate(messages=_CHAT, max_tokens=1)
            answers.append(time.monotonic() - launched)
            used = sum(sum(each.cpu_times()[:2]) for each in psutil.Process().children(True))
            print(
                f"start {number + 1}: ready in {ready:.1f} s, first token at {answers[-1]:.1f} s, "
                f"{used:.1f} s of CPU",
                flush=True,
            )
            if number == options.starts:
                # Earlier, the probe would leave memory that is quick to touch for the next start.
                print(f"touching new memory takes {_touch_seconds():.2f} s of CPU for each GiB")
    if later := answers[1:]:
        print(f"a later start answers in {statistics.median(later):.1f} s (median)")


def _touch_seconds() -> float:
    with mmap.mmap(-1, _PROBE_BYTES, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        started = time.process_time()
        memory[:: mmap.PAGESIZE] = bytes(_PROBE_BYTES // mmap.PAGESIZE)
        return time.process_time() - started


if __name__ == "__main__":
    main()
