"""The servers that a benchmark times: ours through the SDK, and any with OpenAI's streaming API.

Engines differ in which of a checkpoint's sampling defaults they apply, and some add their own. So
each request turns every sampling option off, in the fields that its engine knows.
"""

import functools
import json
import ssl
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol
from urllib.parse import urlsplit

from truedraft import Client
from truedraft_cli import output
from truedraft_cli.bench.results import Counters, Sample
from truedraft_cli.flags.sampling import Settings, fresh_salt
from truedraft_cli.output import CommandError
from truedraft_cli.prompts import Messages, data_url
from truedraft_workers.protocol.sampling_params import SAMPLING_OPTIONS, SamplingParams

if TYPE_CHECKING:
    import httpx2

Clock = Callable[[], float]


_DEFAULTS = {
    name: getattr(SamplingParams(), name) for name in SAMPLING_OPTIONS if name != "temperature"
}
# SGLang turns top-k off with -1, and not with 0.
NEUTRAL_OPTIONS: dict[str, Any] = _DEFAULTS | {"top_k": -1, "min_tokens": 0}
_LLAMA_CPP_NEUTRAL_OPTIONS = {
    spelling: value
    for name, value in _DEFAULTS.items()
    for spelling in SAMPLING_OPTIONS[name].aliases or [name]
}
# The SDK's keywords that OpenAI's API has under the same name.
_OPENAI_FIELDS = (
    *("top_p", "presence_penalty", "frequency_penalty", "logit_bias", "stop"),
    *("tools", "tool_choice", "parallel_tool_calls"),
)
# The options that a prompt may have of its own when it goes to a URL.
OPENAI_OPTIONS = (
    *("max_tokens", "temperature", "seed", "raw", "ignore_eos"),
    *("json_schema", "json_object", "strict", *_OPENAI_FIELDS),
)
_TIMEOUT_SECONDS = 30
_EXCERPT_CHARACTERS = 300


class Endpoint(Protocol):
    def info(self) -> dict[str, Any]:
        """What the server says about itself."""

    def ask(self, content: str | Messages, settings: Settings, elapsed: Clock) -> Sample:
        """Streams an answer, reading `elapsed` as each chunk arrives. Threads may share this."""

    def counters(self) -> Counters | None:
        """The totals so far, if the server has them."""


class GrpcEndpoint:
    def __init__(self, client: Client, counters: Callable[[], Counters] | None) -> None:
        self._client = client
        self._counters = counters

    def info(self) -> dict[str, Any]:
        return asdict(self._client.info())

    def ask(self, content: str | Messages, settings: Settings, elapsed: Clock) -> Sample:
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
        from httpx2 import EventSource

        url = f"{self._base}/{'' if settings.raw else 'chat/'}completions"
        with _request(url, self._body(content, settings), self._api_key) as response:
            # The JSON is parsed only at the end, so that it delays no reading of the clock.
            events = EventSource(response, max_event_size=None)
            arrivals = [(elapsed(), event.data) for event in events if event.data]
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
            **_neutral_fields(self._owner, settings),
            **_openai_fields(settings),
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


def _neutral_fields(owner: str | None, settings: Settings) -> dict[str, Any]:
    """`owner` is the model's `owned_by`. An unknown engine may refuse any extension."""
    match owner:
        case "truedraft":
            return {**NEUTRAL_OPTIONS, "cache_salt": fresh_salt()}
        case "vllm" | "sglang":
            return NEUTRAL_OPTIONS
        case "llamacpp":
            return _LLAMA_CPP_NEUTRAL_OPTIONS
    return {"top_p": 1.0} if settings.temperature else {}


def _openai_fields(settings: Settings) -> dict[str, Any]:
    """The fields for what a prompt asks beyond the neutral options."""
    own = {k: v for k, v in settings.options.items() if NEUTRAL_OPTIONS.get(k) != v}
    fields = {name: own[name] for name in _OPENAI_FIELDS if name in own}
    if own.get("json_object"):
        fields["response_format"] = {"type": "json_object"}
    if (schema := own.get("json_schema")) is not None:
        named = {"name": "answer", "schema": schema, "strict": bool(own.get("strict"))}
        fields["response_format"] = {"type": "json_schema", "json_schema": named}
    return fields


def _list_models(url: str, api_key: str | None) -> dict[str, str | None]:
    """Each model's `owned_by`."""
    try:
        listed = json.loads(get(url, api_key))["data"]
        return {str(model["id"]): model.get("owned_by") for model in listed}
    except (ValueError, LookupError, TypeError) as error:
        raise CommandError(f"{url} is not a list of models: give --url-model") from error


def read_answer(url: str, arrivals: Iterable[tuple[float, str]]) -> Sample:
    answer = _Answer()
    for seconds, data in arrivals:
        if data.strip() == "[DONE]":
            break
        try:
            event = json.loads(data)
            if event.get("error"):
                raise CommandError(f"{url} failed: {_excerpt(data)}")
            answer.add(seconds, event)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise CommandError(f"{url} sent a malformed chunk: {_excerpt(data)}") from error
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
        # At the length limit, the finishing event usually belongs to the last chunk of text.
        return (*(times[:-1] if self.finish_reason == "length" else times), finish)


def read_counters(url: str, roots: Path | None = None) -> Counters:
    try:
        return parse_counters(get(url, roots=roots))
    except KeyError as error:
        raise CommandError(f"{url} has no metric {error.args[0]}") from error
    except ValueError as error:
        raise CommandError(f"{url} does not serve Prometheus metrics") from error


def parse_counters(text: str) -> Counters:
    # Imported here, so that other commands start without it.
    from prometheus_client.parser import text_string_to_metric_families

    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    # Each replica has its own samples, so they are added up.
    totals: dict[str, float] = {}
    proposed: Counter[int] = Counter()
    for sample in samples:
        totals[sample.name] = totals.get(sample.name, 0.0) + sample.value
        if sample.name == "truedraft_spec_position_proposed_drafts_total":
            proposed[int(sample.labels["position"])] += int(sample.value)
    return Counters(
        rounds=int(totals["truedraft_spec_verify_passes_total"]),
        draft_seconds=totals["truedraft_spec_pass_draft_seconds_total"],
        verify_seconds=totals["truedraft_spec_pass_verify_seconds_total"],
        # Every pass ends in a chunk, so the gaps between chunks add up to the passes' time.
        round_seconds=totals["truedraft_chunk_gap_seconds_sum"],
        proposed_by_position=tuple(count for _, count in sorted(proposed.items())),
    )


def difference(after: Counters, before: Counters) -> Counters:
    positions = zip_longest(after.proposed_by_position, before.proposed_by_position, fillvalue=0)
    return Counters(
        rounds=after.rounds - before.rounds,
        draft_seconds=after.draft_seconds - before.draft_seconds,
        verify_seconds=after.verify_seconds - before.verify_seconds,
        round_seconds=after.round_seconds - before.round_seconds,
        proposed_by_position=tuple(new - old for new, old in positions),
    )


def check_url(flag: str, url: str) -> None:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not url.isascii() or " " in url:
        raise CommandError(f"{flag} must be a URL such as http://127.0.0.1:8000, not {url!r}")
    if parts.username is not None or parts.query or parts.fragment:
        raise CommandError(f"{flag} takes a URL without a user name, query or fragment")


def get(url: str, api_key: str | None = None, roots: Path | None = None) -> str:
    """`roots` holds the certificates to trust, in place of the system's."""
    with _request(url, None, api_key, roots) as response:
        response.read()
        return response.text


@contextmanager
def _request(
    url: str, body: object, api_key: str | None, roots: Path | None = None
) -> Iterator["httpx2.Response"]:
    """Posts `body`, or gets if it is None, and yields the response before it has been read.

    There are no proxies, redirects or compression. They would be timed too, and the first two
    would be shown the API key. Each request has a client of its own, so that none waits for a
    pool's lock or carries another's cookies.
    """
    import httpx2  # Other commands start faster without it.

    headers = {"Accept-Encoding": "identity"}
    if api_key:
        headers["Authorization"] = f"Bearer {api_key}"
    method, content, timeout = "GET", None, httpx2.Timeout(_TIMEOUT_SECONDS)
    if body is not None:
        method, headers["Content-Type"] = "POST", "application/json"
        content = json.dumps(body, default=data_url)
        timeout = httpx2.Timeout(None, connect=_TIMEOUT_SECONDS)  # It may wait long in a queue.
    try:
        with (
            httpx2.Client(verify=_tls(roots), trust_env=False, follow_redirects=False) as client,
            client.stream(method, url, content=content, headers=headers, timeout=timeout) as reply,
        ):
            if reply.status_code != httpx2.codes.OK:
                reply.read()
                cause = _excerpt(reply.text) or reply.reason_phrase
                raise CommandError(f"{url} answered {reply.status_code}: {cause}")
            yield reply
    except (httpx2.NetworkError, httpx2.TimeoutException, httpx2.InvalidURL, OSError) as error:
        raise CommandError(f"no answer from {url}: {error}") from error
    except httpx2.HTTPError as error:
        raise CommandError(f"{url} sent a broken response: {error}") from error


@functools.cache
def _tls(roots: Path | None) -> ssl.SSLContext:
    """Loading certificates is slow, so it happens once, in a request that is not timed."""
    return ssl.create_default_context(cafile=roots)


def _excerpt(text: str) -> str:
    return " ".join(text.split())[:_EXCERPT_CHARACTERS]
