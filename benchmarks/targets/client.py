"""The one client of every engine. It sends token ids, so that all of them do the same work."""

import json
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import httpx2

from truedraft_workers.utils.startup import SetupError

_TIMEOUT_SECONDS = 600
_EXCERPT_CHARACTERS = 200


@dataclass(frozen=True)
class Endpoint:
    http: httpx2.Client
    body: Mapping[str, object] = field(default_factory=dict)

    def post(self, path: str, body: Mapping[str, object]) -> Any:
        return _checked(self.http.post(path, json=body)).json()

    def chunks(self, prompt: Sequence[int], tokens: int, cached: int = 0) -> Generator[float]:
        """Yields the time of each chunk of a greedy answer, and then checks the engine's counts."""
        body = {
            "prompt": prompt,
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            **self.body,
        }
        usage: dict[str, Any] = {}
        with self.http.stream("POST", "/v1/completions", json=body) as response:
            for event in httpx2.EventSource(_checked(response)):
                now = time.perf_counter()
                chunk = json.loads(event.data) if event.data.startswith("{") else {}
                if chunk.get("error"):
                    raise SetupError(f"it answered {event.data[:_EXCERPT_CHARACTERS]}")
                usage = chunk.get("usage") or usage
                choice = (chunk.get("choices") or [{}])[0]
                if choice.get("text") or choice.get("token_ids"):
                    yield now
        reused = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        counts = usage.get("prompt_tokens"), reused, usage.get("completion_tokens")
        if counts != (wanted := (len(prompt), cached, tokens)):
            raise SetupError(f"it counted {counts} prompt, cached and new tokens, and not {wanted}")

    def prefill_speed(self, prompt: Sequence[int], cached: int = 0) -> float:
        started = time.perf_counter()
        list(self.chunks(prompt, 1, cached))
        return (len(prompt) - cached) / (time.perf_counter() - started)

    def decode_speed(self, prompt: Sequence[int], tokens: int) -> float:
        """Tokens without text make no chunk, so the time runs to the end of the answer."""
        times = list(self.chunks(prompt, tokens + 1))
        if len(times) < 2:
            raise SetupError("its answer came in one piece")
        return tokens / (time.perf_counter() - times[0])

    def throughput(self, prompts: Sequence[Sequence[int]], tokens: int) -> float:
        """All new tokens over all the time, with the prompts sent at once."""
        with ThreadPoolExecutor(len(prompts)) as threads:
            started = time.perf_counter()
            list(threads.map(lambda prompt: list(self.chunks(prompt, tokens)), prompts))
            return len(prompts) * tokens / (time.perf_counter() - started)


def connect(url: str, key: str) -> httpx2.Client:
    return httpx2.Client(
        base_url=url,
        headers={"Authorization": f"Bearer {key}", "Accept-Encoding": "identity"},
        timeout=_TIMEOUT_SECONDS,
        # A server may close an idle connection just as it is used again.
        limits=httpx2.Limits(max_keepalive_connections=0),
        trust_env=False,
    )


def gaps_beside(chunks: Iterator[float], work: Callable[[], float]) -> tuple[list[float], float]:
    """The gaps in a stream from before `work` starts until after it ends, and what it returned."""
    times = [next(chunks)]
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(work)
        for now in chunks:
            times.append(now)
            if result.done():
                return [later - earlier for earlier, later in pairwise(times)], result.result()
    raise SetupError("the stream ended before the work beside it")


def _checked(response: httpx2.Response) -> httpx2.Response:
    if not response.is_success:
        cause = " ".join(response.read().decode(errors="replace").split())
        raise SetupError(f"it answered {response.status_code}: {cause[:_EXCERPT_CHARACTERS]}")
    return response
