"""Reads a batch's input, a line at a time, as HTTP requests.

A line in OpenAI's batch format has its body, which only the server interprets. A line of a prompts
file gets one from its options and the flags. Any other line becomes a request with a `problem`.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from truedraft_cli import prompts
from truedraft_cli.flags.sampling import Settings
from truedraft_cli.output import CommandError
from truedraft_cli.prompt_options import read_record
from truedraft_cluster.protocol.limits import MAX_BODY_BYTES

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
DIGEST_BYTES = 8

_ROUTES = {"messages": CHAT, "input": RESPONSES, "prompt": COMPLETIONS}
_HTTP_NAMES = {"choices": "guided_choice", "reasoning_budget": "thinking_token_budget"}
# These cannot change the answer. An id that is still in use would be refused, but only at times.
_LEFT_OUT = ("stream", "stream_options", "request_id", "rid")
_ENVELOPE = ("method", "url", "body")
# Azure leaves out the version, and some people write the host.
_BEFORE_ROUTE = re.compile(r"^(https?://[^/]+)?/?(v1/)?")
# Results must not depend on what the file is called.
_NAME = "input"
_PROBED_LINES = 1000
_PROBED_BYTES = 4096
_CUSTOM_ID = re.compile(rb'"custom_id"\s*:\s*"([^"\\]*)"')
# JavaScript and data frames would round a longer seed.
_SEED_BYTES = 6


@dataclass(frozen=True)
class Request:
    number: int
    """Its place among the requests, from 1."""
    origin: str
    ids: dict[str, Any] = field(default_factory=dict)
    route: str = ""
    body: dict[str, Any] = field(default_factory=dict)
    problem: str = ""
    """Why it cannot be sent, if it cannot."""
    data_keys: Sequence[str] = ()

    @property
    def custom_id(self) -> object:
        given = self.ids.get("custom_id", self.ids.get("id"))
        return next(iter(self.ids.values()), f"request-{self.number}") if given is None else given

    @cached_property
    def content(self) -> bytes:
        """The body as it is sent. A lone surrogate stays one, for the server to refuse."""
        body = dict(sorted(self.body.items()))
        text = json.dumps(body, ensure_ascii=False, separators=(",", ":"), default=prompts.data_url)
        return text.encode(errors="backslashreplace")

    @cached_property
    def digest(self) -> bytes:
        """Covers all that the line puts into its result."""
        head = json.dumps([self.custom_id, self.ids, self.route, self.problem], sort_keys=True)
        return hashlib.sha256(head.encode() + self.content).digest()[:DIGEST_BYTES]


@dataclass(frozen=True)
class _BadLine:
    problem: str
    content: bytes

    @property
    def ids(self) -> dict[str, Any]:
        """Without its id, its error might get the name of another line, such as `request-2`."""
        found = _CUSTOM_ID.search(self.content)
        return {"custom_id": found[1].decode(errors="replace")} if found else {}


class _Misuse(CommandError):
    """The fault is the command line's, so it is no line's error."""


@dataclass(frozen=True)
class Requests:
    """Can be iterated again and again, though by one reader at a time."""

    copy: BinaryIO
    """Of the input, which may be a pipe or change during a long run."""
    path: Path
    settings: Settings
    prompt_flags: Sequence[str]
    """The flags that were given and apply only to prompts."""

    def __iter__(self) -> Iterator[Request]:
        for number, (origin, value) in enumerate(self._values(), start=1):
            blank = Request(number, origin)
            if isinstance(value, _BadLine):
                yield replace(blank, ids=value.ids, problem=value.problem)
                continue
            try:
                request = self._request(blank, value)
            except _Misuse:
                raise
            except (CommandError, RecursionError) as error:
                cause = "JSON with nesting too deep" if isinstance(error, RecursionError) else error
                request = replace(blank, ids=_plain_ids(value), problem=f"{origin}: {cause}")
            yield request

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        """Latin-1 finds every kind of line end, and leaves each line's bytes as they are."""
        with open(os.dup(self.copy.fileno()), encoding="latin-1") as file:
            file.seek(0)
            for number, line in enumerate(file, start=1):
                yield number, line.encode("latin-1")

    def _texts(self) -> Iterator[str]:
        """The lines that are not blank, good enough to tell the file's format."""
        texts = (line.decode("utf-8-sig", "replace").rstrip() for _, line in self._lines())
        return filter(None, texts)

    @cached_property
    def _format(self) -> str:
        if b"\0" in os.pread(self.copy.fileno(), _PROBED_BYTES, 0):
            # Refuses a compressed or binary file, of which some bytes would pass for prompts.
            prompts.decode(_NAME, next(self._lines())[1])
        if not prompts.is_json(self.path, self._texts()):
            prompts.refuse_quoted(_NAME, self._texts())
            return "text"
        first = next(self._texts(), "")
        if first.lstrip().startswith("[") or first.strip() == "{":
            return "document"
        with suppress(ValueError, RecursionError):
            json.JSONDecoder().raw_decode(first.lstrip())
            return "lines"
        with suppress(ValueError, RecursionError):  # The first value may go on in the next lines.
            json.JSONDecoder().raw_decode("\n".join(islice(self._texts(), _PROBED_LINES)).lstrip())
            return "document"
        return "lines"

    def _values(self) -> Iterator[tuple[str, object]]:
        """Yields each value after its origin, or a `_BadLine` for a line with a mistake."""
        if self._format == "document":  # After a mistake, nobody can tell where a value starts.
            text = prompts.decode(_NAME, b"".join(line for _, line in self._lines()))
            yield from (each[1:] for each in prompts.json_values(_NAME, text))
            return
        for number, line in self._lines():
            origin = f"{_NAME} line {number}"
            try:
                text = prompts.decode(_NAME, line, number).rstrip()
                if text and self._format == "text":
                    yield origin, text
                elif text.lstrip().startswith("[") or re.match(r'\s+"', text):
                    raise CommandError(f"{origin}: expected one JSON object on each line")
                else:  # The list keeps what comes before a mistake from being sent.
                    yield from [each[1:] for each in prompts.json_values(_NAME, text, number)]
            except CommandError as error:
                yield origin, _BadLine(str(error), line)

    def _request(self, blank: Request, value: object) -> Request:
        keys = {key.strip().lower() for key in value} if isinstance(value, dict) else set()
        is_openai = len(keys & {"custom_id", *_ENVELOPE}) > 1 and keys & {"body", "method"}
        if isinstance(value, dict) and is_openai and not keys & {"prompt", "messages"}:
            if self.prompt_flags:
                raise _Misuse(
                    f"{self.prompt_flags[0]} is for prompts, and {blank.origin} is in OpenAI's "
                    "batch format: put the option in each body"
                )
            request = _as_written(blank, value)
        else:
            request = self._from_prompt(blank, value)
        try:
            json.dumps(request.ids, allow_nan=False)
            request = self._seeded(request)
            size = len(request.content)
        except ValueError as error:
            raise CommandError("an id is not a finite number") from error
        except OSError as error:
            raise CommandError(f"cannot read {error.filename}: {error.strerror}") from error
        if size > MAX_BODY_BYTES:  # The server would hang up, which looks like its loss.
            raise CommandError(f"the body has {size} bytes, over the limit of {MAX_BODY_BYTES}")
        return request

    def _from_prompt(self, blank: Request, value: object) -> Request:
        record = prompts.to_record(value)
        prompt = prompts.to_prompt(record, "", None, self.path.parent)
        self.settings.check_options([prompt])
        settings = self.settings.of(prompt)
        if settings.raw and settings.max_tokens is None:
            raise CommandError('a raw prompt needs --max-tokens, or a "max_tokens" of its own')
        body = _body(settings.request(prompt.content) | {"model": prompt.model})
        route = COMPLETIONS if settings.raw else CHAT
        return replace(blank, ids=prompt.ids, route=route, body=body, data_keys=record.data_keys)

    def _seeded(self, request: Request) -> Request:
        """The server would draw another seed in each run."""
        if any(request.body.get(name) is not None for name in ("seed", "random_seed")):
            return request
        seed = self.settings.seed
        if seed is None:  # The number tells apart the samples of one task, which may share an id.
            name = json.dumps([request.number, request.custom_id]).encode()
            seed = int.from_bytes(hashlib.sha256(name).digest()[:_SEED_BYTES])
        return replace(request, body=request.body | {"seed": seed})


def _as_written(blank: Request, line: dict[str, Any]) -> Request:
    folded = {key: key.strip().lower() for key in line}
    envelope = {folded[key]: line[key] for key in line if folded[key] in _ENVELOPE}
    record = read_record({key: line[key] for key in line if folded[key] not in _ENVELOPE})
    if record.values:
        raise CommandError(f'"{next(iter(record.values))}" belongs in "body"')
    method, url, body = map(envelope.get, _ENVELOPE)
    if not isinstance(body, dict):
        raise CommandError('"body" must be an object')
    if str(method or "POST").strip().upper() != "POST":
        raise CommandError(f'"method" must be POST, not {json.dumps(method)}')
    if url is None:
        url = next((route for key, route in _ROUTES.items() if key in body), "")
    route = _BEFORE_ROUTE.sub("/v1/", str(url).strip().rstrip("/"))
    if route not in _ROUTES.values():
        raise CommandError(f'"url" must be {CHAT}, {COMPLETIONS} or {RESPONSES}')
    body = {key: value for key, value in body.items() if key not in _LEFT_OUT}
    if route == RESPONSES:  # Nobody learns its id, and it would push out other people's.
        body["store"] = False
    return replace(blank, ids=record.ids, route=route, body=body, data_keys=record.data_keys)


def _body(keywords: dict[str, Any]) -> dict[str, Any]:
    """Most of the SDK's keywords have the same names over HTTP."""
    body = {name: value for name, value in keywords.items() if value is not None}
    del body["trace"]
    for ours, theirs in _HTTP_NAMES.items():
        if ours in body:
            body[theirs] = body.pop(ours)
    schema, strict = body.pop("json_schema", None), body.pop("strict", False)
    if body.pop("json_object", False):
        body["response_format"] = {"type": "json_object"}
    if schema is not None:
        named = {"schema": json.loads(schema) if isinstance(schema, str) else schema}
        body["response_format"] = {"type": "json_schema", "json_schema": named | {"strict": strict}}
    return body


def _plain_ids(value: object) -> dict[str, Any]:
    """What names a line that could not be read."""
    items = value.items() if isinstance(value, dict) else ()
    return {
        key: each for key, each in items if key in ("custom_id", "id") and type(each) in (str, int)
    }
