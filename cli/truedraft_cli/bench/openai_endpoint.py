"""Any server with OpenAI's streaming API."""

import json
from collections.abc import Iterable
from typing import Any

from truedraft_cli import output
from truedraft_cli.bench import web
from truedraft_cli.bench.dialects import levelling_fields, openai_fields
from truedraft_cli.bench.endpoint import Clock
from truedraft_cli.bench.results import Sample
from truedraft_cli.errors import CommandError
from truedraft_cli.prompts import Messages
from truedraft_cli.settings import Settings


class OpenAiEndpoint:
    def __init__(
        self, url: str, model: str | None, extra_body: dict[str, Any], api_key: str | None
    ) -> None:
        self._base = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._extra_body = extra_body
        self._api_key = api_key
        self._model, self._owner = self._identify(model or extra_body.get("model"))

    def info(self) -> dict[str, Any]:
        return {"model": self._model, "owned_by": self._owner, "extra_body": self._extra_body}

    def ask(self, content: str | Messages, settings: Settings, elapsed: Clock) -> Sample:
        url = f"{self._base}/{'' if settings.raw else 'chat/'}completions"
        with web.post_for_events(url, self._body(content, settings), self._api_key) as events:
            arrivals = [(elapsed(), data) for data in events]  # Parsing waits until the end.
        return read_answer(url, arrivals)

    def counters(self) -> None:
        return None

    def _body(self, content: str | Messages, settings: Settings) -> dict[str, Any]:
        request = settings.request(content)
        body = {
            "model": self._model,
            **{key: request.get(key) for key in ("prompt", "messages")},
            "max_tokens": settings.max_tokens,
            "temperature": settings.temperature,
            "seed": settings.seed,
            "stream": True,
            "stream_options": {"include_usage": True},
            "ignore_eos": settings.ignore_eos or None,  # An extension, which some refuse.
            **levelling_fields(self._owner, settings),
            **openai_fields(settings),
            **self._extra_body,
        }
        return {key: value for key, value in body.items() if value is not None}

    def _identify(self, model: str | None) -> tuple[str, str | None]:
        """The model to ask for, and the engine if it names itself."""
        url = f"{self._base}/models"
        try:
            owners = _list_models(url, self._api_key)
        except CommandError:
            if not model:
                raise
            return model, None  # A server need not list its models.
        if not model and len(owners) != 1:
            raise CommandError(f"{url} lists {len(owners)} models: choose one with --url-model")
        model = model or next(iter(owners))
        # An engine with one model may answer to any name.
        return model, next(iter(owners.values())) if len(owners) == 1 else owners.get(str(model))


def _list_models(url: str, api_key: str | None) -> dict[str, str | None]:
    """Each model's `owned_by`."""
    try:
        listed = json.loads(web.get(url, api_key))["data"]
        return {str(model["id"]): model.get("owned_by") for model in listed}
    except (ValueError, LookupError, TypeError) as error:
        raise CommandError(f"{url} is not a list of models: give --url-model") from error


def read_answer(url: str, arrivals: Iterable[tuple[float, bytes]]) -> Sample:
    answer = _Answer()
    for seconds, data in arrivals:
        if data == b"[DONE]":
            break
        try:
            event = json.loads(data)
            if event.get("error"):
                raise CommandError(f"{url} failed: {web.excerpt(data)}")
            answer.add(seconds, event)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise CommandError(f"{url} sent a malformed chunk: {web.excerpt(data)}") from error
    if answer.finish_reason is None:
        raise CommandError(f"{url} did not stream an answer to its end")
    if answer.tokens is None:
        raise CommandError(f"{url} did not report usage, so its tokens cannot be counted")
    return Sample(
        chunk_seconds=answer.chunk_seconds(),
        tokens=answer.tokens,
        first_chunk_tokens=min(answer.first_chunk_tokens, answer.tokens),
        prompt_tokens=answer.prompt_tokens,
        cached_tokens=answer.cached_tokens,
        text=answer.text,
        finish_reason=answer.finish_reason,
    )


class _Answer:
    def __init__(self) -> None:
        self.text = ""
        self.tokens: int | None = None
        self.first_chunk_tokens = 1
        self.prompt_tokens = self.cached_tokens = 0
        self.finish_reason: str | None = None
        self._text_seconds: list[float] = []
        self._silent_finish_seconds: float | None = None

    def add(self, seconds: float, event: Any) -> None:
        output.warn_once(map(str, event.get("warnings") or ()))
        if usage := event.get("usage"):
            self.tokens = int(usage["completion_tokens"])
            self.prompt_tokens = int(usage.get("prompt_tokens") or 0)
            details = usage.get("prompt_tokens_details") or {}
            self.cached_tokens = int(details.get("cached_tokens") or 0)
        if not event.get("choices"):
            return
        choice = event["choices"][0]
        delta = choice.get("delta") or {}
        text = choice.get("text") or delta.get("content") or ""
        self.text += text
        has_tokens = text or any(map(delta.get, ("reasoning_content", "reasoning", "tool_calls")))
        if has_tokens:
            if usage and self.tokens and not self._text_seconds:
                self.first_chunk_tokens = self.tokens
            self._text_seconds.append(seconds)
        if choice.get("finish_reason") and self.finish_reason is None:
            self.finish_reason = str(choice["finish_reason"])
            self._silent_finish_seconds = None if has_tokens else seconds

    def chunk_seconds(self) -> tuple[float, ...]:
        """Tokens without text, such as end-of-sequence, count in usage, so their time must too."""
        times, finish = self._text_seconds, self._silent_finish_seconds
        if finish is None or len(times) == 1:  # One chunk may have held the whole answer.
            return tuple(times)
        # At the limit, the finish is most often no chunk of its own, but the last one's tail.
        return (*(times[:-1] if self.finish_reason == "length" else times), finish)
