"""What request options cost, and what the prefix cache saves: `python -m benchmarks.options -h`.

Other options go to `truedraft serve`. Give a fixed --width, so that rounds can be compared.
"""

import argparse
import random
import statistics
import uuid
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

import truedraft
from benchmarks.local import MODEL, read_texts
from truedraft_cli.bench.servers import child_server

_SCHEMA = {
    "type": "object",
    "properties": {
        "topic": {"type": "string", "maxLength": 40},
        "difficulty": {"enum": ["easy", "medium", "hard"]},
        "steps": {"type": "array", "items": {"type": "string"}, "minItems": 12},
        "answer": {"type": "number"},
    },
    "required": ["topic", "difficulty", "steps", "answer"],
    "additionalProperties": False,
}
_SAMPLED = {"temperature": 0.8, "seed": 0, "ignore_eos": True}
_PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.3, "frequency_penalty": 0.3}
_CASES: dict[str, dict[str, Any]] = {
    "temperature alone": _SAMPLED,
    "the same again": _SAMPLED,
    "top-p and penalties": _SAMPLED | _PENALTIES | {"top_p": 0.9},
    "JSON schema": _SAMPLED | {"ignore_eos": False, "json_schema": _SCHEMA},
    "20 logprobs": _SAMPLED | {"logprobs": 20},
}
_PREFIX_TOKENS = 2000
_SUFFIX_TOKENS = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("prompts", type=Path, help="a prompts file, of raw text")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--limit", type=int, default=20, help="prompts to time rounds on")
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument("--prefix-repeats", type=int, default=3)
    options, flags = parser.parse_known_args()
    texts = read_texts(options.prompts)
    with (
        child_server("server", ["--model", options.model, *flags]) as server,
        server.client() as client,
    ):
        _report_rounds(client, texts[: options.limit], options.max_tokens)
        tokens = client.tokenize("\n".join(texts))
        if options.prefix_repeats and len(tokens) < _PREFIX_TOKENS + 2 * _SUFFIX_TOKENS:
            parser.error(f"{options.prompts} is too short for a prefix of {_PREFIX_TOKENS} tokens")
        for _repeat in range(options.prefix_repeats):
            _report_prefix(client, tokens)


def _report_rounds(client: truedraft.Client, texts: list[str], max_tokens: int) -> None:
    """The cases take turns in a new order on each prompt, because a shared host changes pace."""
    rng = random.Random(0)
    seconds: dict[str, list[float]] = {name: [] for name in _CASES}
    tokens: dict[str, list[float]] = {name: [] for name in _CASES}
    for text in texts:
        for name in rng.sample(list(_CASES), len(_CASES)):
            messages = [{"role": "user", "content": text}]
            answer = client.generate(messages=messages, max_tokens=max_tokens, **_CASES[name])
            seconds[name].append(answer.decode_seconds / answer.spec_verify_ct)
            tokens[name].append(answer.spec_accept_length)
    print("case                  ms a round  over the first (median, quartiles)  tokens a round")
    first = next(iter(seconds.values()))
    for name, times in seconds.items():
        ratios = [own / base - 1 for own, base in zip(times, first, strict=True)]
        low, middle, high = statistics.quantiles(ratios, method="inclusive")
        print(
            f"{name:20} {statistics.median(times) * 1e3:11.1f}  {middle:+7.1%} "
            f"({low:+6.1%} to {high:+6.1%}) {statistics.mean(tokens[name]):23.2f}"
        )


def _report_prefix(client: truedraft.Client, tokens: tuple[int, ...]) -> None:
    (cold, _), (warm, cached) = _first_token_seconds(client, tokens)
    print(f"first token: {cold:.2f} s, then {warm:.3f} s with {cached} cached, {cold / warm:.0f}x")


def _first_token_seconds(
    client: truedraft.Client, tokens: tuple[int, ...]
) -> Iterator[tuple[float, int]]:
    """As the client sees them, for two prompts that share only the prefix."""
    salt = uuid.uuid4().hex
    for start in (_PREFIX_TOKENS, _PREFIX_TOKENS + _SUFFIX_TOKENS):
        prompt = tokens[:_PREFIX_TOKENS] + tokens[start : start + _SUFFIX_TOKENS]
        started = perf_counter()
        stream = client.stream(token_ids=prompt, max_tokens=8, cache_salt=salt)
        first = next(stream)
        seconds = perf_counter() - started
        *_, last = first, *stream
        yield seconds, last.completion.cached_tokens if last.completion else 0


if __name__ == "__main__":
    main()
