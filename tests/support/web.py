"""Clients of the HTTP port, which use no proxy and check every answer's shape."""

import json
from contextlib import contextmanager
from functools import cached_property

import httpx2
import openai
import pydantic
from openai.types import Completion, ErrorObject
from openai.types.chat import ChatCompletion, ChatCompletionChunk

PATIENCE_SECONDS = 120
CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/generate"
MESSAGES = "/v1/messages"
HI = [{"role": "user", "content": "hi"}]


def strict_json(text):
    def refuse(literal):
        raise AssertionError(f"{literal} is not JSON")

    return json.loads(text, parse_constant=refuse)


def conforms(body, kind):
    pydantic.TypeAdapter(kind).validate_json(json.dumps(body), strict=True)
    return body


def error_of(response, status):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/json"
    error = conforms(response.json()["error"], ErrorObject)
    assert set(error) == {"message", "type", "param", "code"}
    assert "\n" not in error["message"]
    return error


def events_of(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    events = [event for event in events if event != ": keep-alive"]
    assert all(event.startswith("data: ") for event in events)
    return [strict_json(event.removeprefix("data: ")) for event in events]


def named_events_of(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *frames, rest = response.text.split("\n\n")
    assert rest == ""
    events = [strict_json(frame.partition("\ndata: ")[2]) for frame in frames]
    assert [frame.partition("\n")[0] for frame in frames] == [f"event: {e['type']}" for e in events]
    return events


def _as_typed(completion):
    """The package's type lacks two nulls that OpenAI sends: in mid-stream, and for an echo."""
    typed = json.loads(json.dumps(completion))
    for choice in typed["choices"]:
        choice["finish_reason"] = choice["finish_reason"] or "stop"
        for name in ("token_logprobs", "top_logprobs"):
            if choice["logprobs"] and choice["logprobs"][name][:1] == [None]:
                del choice["logprobs"][name][0]
    return typed


class Web:
    def __init__(self, http):
        self.http = http
        self.openai = openai.OpenAI(
            base_url=http.base_url.join("/v1"), api_key="unused", http_client=http, max_retries=0
        )

    @cached_property
    def anthropic(self):
        import anthropic  # It is slow to import, and few tests need it.

        url = self.http.base_url
        return anthropic.Anthropic(
            base_url=url, api_key="unused", http_client=self.http, max_retries=0
        )

    def post(self, path, **body):
        return self.http.post(path, json=body)

    def answer(self, path, **body):
        response = self.post(path, **body)
        assert response.status_code == 200, response.text
        return strict_json(response.text)

    def events(self, path, **body):
        return events_of(self.post(path, stream=True, **body))

    def refusal(self, path, status=400, **body):
        return error_of(self.post(path, **body), status)

    def chat(self, messages=HI, **body):
        return conforms(self.answer(CHAT, messages=messages, **body), ChatCompletion)

    def chat_chunks(self, messages=HI, **body):
        return conforms(self.events(CHAT, messages=messages, **body), list[ChatCompletionChunk])

    def complete(self, prompt="hi", **body):
        completion = self.answer(COMPLETIONS, prompt=prompt, **body)
        assert all(choice["finish_reason"] for choice in completion["choices"])
        conforms(_as_typed(completion), Completion)
        return completion

    def completion_chunks(self, prompt="hi", **body):
        chunks = self.events(COMPLETIONS, prompt=prompt, **body)
        conforms([_as_typed(chunk) for chunk in chunks], list[Completion])
        return chunks


@contextmanager
def web_client(address, scheme="http", **options):
    url = f"{scheme}://{address}"
    with httpx2.Client(base_url=url, trust_env=False, timeout=PATIENCE_SECONDS, **options) as http:
        yield Web(http)


def join_chunks(chunks):
    """The choices that a stream adds up to: texts and lists grow, and other values stand."""
    choices = {}
    for chunk in chunks:
        for choice in chunk["choices"]:
            so_far = choices.get(choice["index"], {})
            assert not so_far.get("finish_reason"), "a choice went on after its end"
            choices[choice["index"]] = _add(so_far, choice)
    return [choices[index] for index in sorted(choices)]


def _add(old, new):
    if old is None or new is None:
        return new if old is None else old
    if isinstance(new, dict):
        return old | {name: _add(old.get(name), value) for name, value in new.items()}
    return old + new if isinstance(new, str | list) else new


def join_chat_chunks(chunks):
    """As `join_chunks`, with each delta turned into the message of a unary answer."""
    choices = join_chunks(chunks)
    for choice in choices:
        message, calls = choice.pop("delta"), {}
        for call in message.pop("tool_calls", ()):
            call = dict(call)
            index = call.pop("index")
            calls[index] = _add(calls.get(index), call)
        choice["message"] = message | ({"tool_calls": list(calls.values())} if calls else {})
    return choices


def without_nulls(value):
    if isinstance(value, dict):
        return {name: without_nulls(each) for name, each in value.items() if each is not None}
    return [without_nulls(each) for each in value] if isinstance(value, list) else value
