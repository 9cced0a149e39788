"""Times the first token after a long prefix: cold, and from --cache-dir after a restart.

Run `python -m benchmarks.disk_cache -h`. Other options go to the server.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from random import Random
from time import perf_counter

from benchmarks.local import MODEL
from truedraft_cli.bench.servers import child_server

_QUESTION_TOKENS = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--prefix-tokens", type=int, default=4000)
    parser.add_argument("--under", type=Path, help="a folder on the disk to measure")
    options, flags = parser.parse_known_args()
    ids = Random(0).choices(range(100, 10000), k=options.prefix_tokens + _QUESTION_TOKENS)
    seconds, digests = [], set()
    with tempfile.TemporaryDirectory(dir=options.under) as folder:
        flags = [f"--model={options.model}", f"--cache-dir={folder}", *flags]
        for name in ("cold", "from the disk", "from the page cache"):
            with child_server(name, flags) as server, server.client() as client:
                if name == "from the disk":
                    _leave_the_page_cache(Path(folder))
                started = perf_counter()
                answer = client.generate(token_ids=ids, max_tokens=1, temperature=0, trace=True)
                seconds.append(perf_counter() - started)
            digests.add(answer.logits_digest)
            print(
                f"{name}: {seconds[-1]:.2f} s, {seconds[0] / seconds[-1]:.1f}x, "
                f"{answer.cached_tokens} of {len(ids)} tokens cached",
                flush=True,
            )
    if len(digests) > 1 or None in digests:
        sys.exit("The logits differ")
    print("The logits are equal")


def _leave_the_page_cache(folder: Path) -> None:
    for path in folder.glob("*/*"):
        with path.open("rb") as file:
            os.fsync(file)  # The kernel drops only clean pages.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


if __name__ == "__main__":
    main()
