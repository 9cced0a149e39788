"""A truedraft server, through the SDK."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from truedraft import Client
from truedraft_cli import output
from truedraft_cli.bench.dialects import own_options
from truedraft_cli.bench.endpoint import Clock
from truedraft_cli.bench.results import Counters, Sample
from truedraft_cli.prompts import Messages
from truedraft_cli.settings import Settings


class GrpcEndpoint:
    def __init__(self, client: Client, counters: Callable[[], Counters] | None) -> None:
        self._client = client
        self._counters = counters
        # Such a server has no prefix cache and no sampling defaults, nor a way to turn them off.
        self._predates_options = client.info().max_width == 0

    def info(self) -> dict[str, Any]:
        return asdict(self._client.info())

    def ask(self, content: str | Messages, settings: Settings, elapsed: Clock) -> Sample:
        if self._predates_options:
            settings = replace(settings, options=own_options(settings), uncached=False)
        with self._client.stream(**settings.request(content)) as chunks:
            arrivals = [(elapsed(), chunk) for chunk in chunks]
        completion = arrivals[-1][1].completion
        assert completion is not None
        output.warn_once(completion.warnings)
        arrivals = [(seconds, chunk) for seconds, chunk in arrivals if chunk.token_ids]
        return Sample(
            chunk_seconds=tuple(seconds for seconds, _ in arrivals),
            tokens=len(completion.token_ids),
            first_chunk_tokens=len(arrivals[0][1].token_ids),
            prompt_tokens=len(completion.prompt_token_ids),
            cached_tokens=completion.cached_tokens,
            text=completion.text,
            finish_reason=completion.finish_reason,
            token_ids=completion.token_ids,
            accepted_histogram=completion.spec_correct_drafts_histogram,
            content=None if completion.content == completion.text else completion.content,
        )

    def counters(self) -> Counters | None:
        return self._counters() if self._counters else None
