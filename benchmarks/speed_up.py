"""The estimated speed-up in /metrics beside the real one: `python -m benchmarks.speed_up -h`.

Other options go to both servers, except --draft and --width. Only one of them works at a time.
"""

import argparse
import uuid
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter

from benchmarks.local import MODEL, read_metric, read_texts
from truedraft_cli.bench.servers import Child, child_server

_WAVES = 4
"""A turn has this many requests for each in flight, so that it is mostly at full concurrency."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("prompts", type=Path, help="a prompts file, of raw text")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--width", default="auto")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--turns", type=int, default=2, help="for each server and concurrency")
    parser.add_argument("--max-tokens", type=int, default=64)
    options, flags = parser.parse_known_args()
    texts = cycle(read_texts(options.prompts))
    # Pools are otherwise sized from free memory, which the first server would take.
    flags = ["--model", options.model, "--kv-cache-tokens=8192", *flags]
    drafting = [f"--draft={options.draft}", f"--width={options.width}"]
    with (
        child_server("plain", [*flags, "--draft=none"]) as plain,
        child_server("drafted", [*flags, *drafting]) as drafted,
    ):
        print("concurrency  estimated  measured")
        for concurrency in options.concurrency:
            before = _totals(drafted)
            seconds = {plain: 0.0, drafted: 0.0}
            # They take turns, because a shared host changes pace.
            for _turn in range(options.turns):
                batch = list(islice(texts, _WAVES * concurrency))
                for server in seconds:
                    seconds[server] += _answer(server, batch, concurrency, options.max_tokens)
            after = _totals(drafted)
            estimated = (after["plain"] - before["plain"]) / (after["spent"] - before["spent"])
            print(f"{concurrency:11} {estimated:10.2f} {seconds[plain] / seconds[drafted]:9.2f}")


def _answer(server: Child, texts: list[str], concurrency: int, max_tokens: int) -> float:
    with server.client() as client, ThreadPoolExecutor(concurrency) as pool:

        def ask(text: str) -> None:
            client.generate(text, max_tokens=max_tokens, temperature=0, cache_salt=uuid.uuid4().hex)

        started = perf_counter()
        list(pool.map(ask, texts))
        return perf_counter() - started


def _totals(server: Child) -> dict[str, float]:
    return {side: read_metric(server, f"spec_{side}_seconds_total") for side in ("plain", "spent")}


if __name__ == "__main__":
    main()
