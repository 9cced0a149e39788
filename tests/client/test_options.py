"""What goes to the server, and what comes back, through both clients."""

import dataclasses
import json
from collections.abc import Callable
from contextlib import contextmanager
from unittest import mock

import pydantic
import pytest

import truedraft
from tests.support.scripted import (
    FINISH,
    ScriptedReplica,
    answer,
    saying,
    scripted_server,
    start_and_stall,
    stay_queued,
)
from truedraft_cluster.config import ServiceOptions
from truedraft_cluster.frontend.service import Service
from truedraft_cluster.protocol import request as protocol
from truedraft_cluster.protocol.engine import Update
from truedraft_cluster.protocol.errors import InvalidRequestError
from truedraft_workers.protocol.sampling_params import SAMPLING_OPTIONS

TEMPLATE = """{{ tools | tojson if tools }}
{%- for m in messages %}[{{ m.role }}] {{ m.content }}
{%- for call in m.tool_calls or [] %}{{ call.function.name }}
{{- call.function.arguments | tojson }}{% endfor %}
{% endfor %}{{ greeting }}"""
HELLO = [{"role": "user", "content": "hello"}]
ADD = {"name": "add", "description": "Adds.", "parameters": {"type": "object"}, "strict": True}
TOOLS = [{"type": "function", "function": {"name": "add"}}]
PLAIN_OPTIONS = {
    "max_tokens": 9,
    "seed": 5,
    "ignore_eos": True,
    "trace": True,
    "logit_bias": {7: -1.5, 0: 2.0},
    "min_tokens": 2,
    "n": 3,
    "stop": ["a", "b"],
    "stop_token_ids": [4, 0],
    "skip_special_tokens": False,
    "logprobs": 0,
    "prompt_logprobs": 6,
    "width": 0,
    "prediction": "so",
    "cache_salt": "salt",
    "request_id": "mine",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text(TEMPLATE)
    service = ServiceOptions("nick", template, "qwen", "think")
    with scripted_server(ScriptedReplica(context_length=4096), service=service) as served:
        yield served


@pytest.fixture
def replica(server):
    replica = server.replica
    replica.script = answer
    for news in (replica.arrivals, replica.cancellations):
        while not news.empty():
            news.get()
    return replica


@pytest.fixture
def client(server, replica, connect):
    return connect(server.address)


@contextmanager
def intercepted():
    """Refuses every request, and yields the list of them."""
    requests = []

    def generate(self, request, *_, **__):
        requests.append(request)
        raise InvalidRequestError("intercepted")

    with mock.patch.object(Service, "generate", generate):
        yield requests


def plain(value):
    """With the transport's containers turned into lists and dicts."""
    if dataclasses.is_dataclass(value):
        return type(value), {
            f.name: plain(getattr(value, f.name)) for f in dataclasses.fields(value)
        }
    if hasattr(value, "keys"):
        return dict(value)
    return [plain(v) for v in value] if hasattr(value, "__len__") and value != str(value) else value


def assert_arrives_as(client, expected, **arguments):
    with intercepted() as requests:
        with pytest.raises(truedraft.InvalidRequestError, match="intercepted"):
            client.generate(**arguments)
        [refusal] = client.generate_batch([arguments])
        stream = client.stream(**arguments)
        with pytest.raises(truedraft.InvalidRequestError, match="intercepted"):
            next(stream)

    assert str(refusal) == "intercepted"
    named = dataclasses.replace(expected, request_id=stream.request_id)
    assert plain(requests) == plain([expected, expected, named])


def test_every_field_of_a_request_has_a_keyword(client):
    fields = {field.name for field in dataclasses.fields(protocol.GenerationRequest)}
    others = {"prompt", "constraint", "default_max_tokens", "resume", "tenant", "user"}
    assert fields - {"sampling", "progress", *PLAIN_OPTIONS} == others

    # Each value is different, so that two options cannot be swapped unnoticed.
    sampling = {
        name: option.low + (0 if option.kind is int else number / 10)
        for number, (name, option) in enumerate(SAMPLING_OPTIONS.items())
    }
    expected = protocol.GenerationRequest("hi", sampling=sampling, **PLAIN_OPTIONS)
    assert_arrives_as(client, expected, prompt="hi", **sampling, **PLAIN_OPTIONS)


def test_none_asks_for_the_default(client):
    unset = dict.fromkeys(truedraft.Options.__annotations__)

    assert_arrives_as(client, protocol.GenerationRequest("hi"), prompt="hi", **unset)


@pytest.mark.parametrize(
    ("arguments", "fields"),
    [
        (
            {"json_schema": {"b": 1, "a": "é"}},
            {"constraint": protocol.JsonSchema('{"b": 1, "a": "é"}')},
        ),
        ({"json_schema": "{ }"}, {"constraint": protocol.JsonSchema("{ }")}),
        ({"json_schema": "{}", "strict": True}, {"constraint": protocol.JsonSchema("{}", True)}),
        ({"json_object": True}, {"constraint": protocol.JsonObject()}),
        ({"json_object": False, "regex": ""}, {"constraint": protocol.Regex("")}),
        ({"choices": ["a", "b"]}, {"constraint": protocol.OneOf(["a", "b"])}),
        ({"stop": "end"}, {"stop": ["end"]}),
        ({"logit_bias": {"12": 3}}, {"logit_bias": {12: 3.0}}),
    ],
)
def test_constraints_and_shorthands(client, arguments, fields):
    assert_arrives_as(client, protocol.GenerationRequest("hi", **fields), prompt="hi", **arguments)


def test_a_keyword_that_cannot_be_enforced_is_a_warning_or_under_strict_a_refusal(client):
    schema = {"type": "array", "uniqueItems": True}
    warning = "the JSON schema has the keyword 'uniqueItems', which cannot be enforced, at #"

    assert client.generate("hi", json_schema=schema).warnings == (warning,)
    assert list(client.stream("hi", json_schema=schema))[-1].completion.warnings == (warning,)
    with pytest.raises(truedraft.InvalidRequestError, match=warning):
        client.generate("hi", json_schema=schema, strict=True)


@pytest.mark.parametrize(
    ("tool_choice", "expected"),
    [
        *((mode, mode) for mode in ("auto", "none", "required")),
        (TOOLS[0], protocol.NamedTool("add")),
    ],
)
def test_a_conversation_is_read_in_openais_shapes(client, tool_choice, expected):
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": {"n": 7}}}
    parts = [{"type": "text", "text": "hel"}, {"type": "text", "text": "lo"}]
    messages = [
        {"role": "user", "content": parts, "name": "Ann"},
        {"role": "assistant", "content": None, "reasoning_content": "so", "tool_calls": [call]},
        {"role": "tool", "content": "8", "tool_call_id": "c1", "refusal": None},
    ]
    turns = [
        protocol.Message("user", "hello", name="Ann"),
        protocol.Message("assistant", "", None, "so", [protocol.ToolCall("c1", "add", '{"n": 7}')]),
        protocol.Message("tool", "8", tool_call_id="c1"),
    ]
    tool = protocol.Tool("add", "Adds.", '{"type": "object"}', strict=True)

    assert_arrives_as(
        client,
        protocol.GenerationRequest(protocol.Chat(turns, [tool], expected, False, {"a": [1]})),
        messages=messages,
        tools=[{"type": "function", "function": ADD}],
        tool_choice=tool_choice,
        parallel_tool_calls=False,
        chat_template_kwargs={"a": [1]},
    )


def test_reasoning_controls_and_the_end_of_the_prompt(client):
    controls = {"reasoning_effort": "low", "reasoning_budget": 0, "add_generation_prompt": False}
    for options in ({}, controls, {"continue_final_message": True}):
        chat = protocol.Chat([protocol.Message("user", "hello")], **options)
        assert_arrives_as(client, protocol.GenerationRequest(chat), messages=HELLO, **options)


class Tree(pydantic.BaseModel):
    """Plants a tree."""

    height: int
    branches: list["Tree"] = []


class Seed(pydantic.BaseModel):
    """Sows a seed."""

    depth: int


@pytest.mark.parametrize("model", [Tree, Seed])
def test_a_pydantic_class_is_a_schema_or_a_tool(client, model):
    schema = json.dumps(model.model_json_schema())
    tools = [protocol.Tool(model.__name__, model.__doc__, schema), protocol.Tool("f", None, schema)]
    chat = protocol.Chat([protocol.Message("user", "hello")], tools)
    given = [model, {"function": {"name": "f", "parameters": model}}]

    expected = protocol.GenerationRequest(chat, constraint=protocol.JsonSchema(schema))
    assert_arrives_as(client, expected, messages=HELLO, tools=given, json_schema=model)
    assert client.generate("hi", json_schema=model, strict=True).warnings == ()
    assert client.generate(messages=HELLO, tools=[model], tool_choice="required").warnings == ()


def test_a_pydantic_object_or_a_class_without_a_schema_is_refused(client):
    with pytest.raises(truedraft.InvalidRequestError, match="or a pydantic class, not Seed"):
        client.generate("hi", json_schema=Seed(depth=1))
    with pytest.raises(truedraft.InvalidRequestError, match=r"no JSON schema: .*Callable"):
        client.generate("hi", json_schema=pydantic.create_model("Hook", run=(Callable, ...)))


def both_ways(client, **arguments):
    """The unary answer and the chunks, having checked that they agree."""
    arguments = {"seed": 1, "request_id": "same", **arguments}
    whole, chunks = client.generate(**arguments), list(client.stream(**arguments))
    streamed = [chunk.completion for chunk in chunks if chunk.completion]
    assert sorted(streamed, key=lambda choice: choice.choice_index) == list(whole.choices)
    return whole, chunks


def test_choices_are_kept_apart(client, replica):
    waiting = []

    def interleave(request):
        waiting.append(saying(f"choice {request.sampling.choice}")(request))
        if len(waiting) < 3:
            return []
        rounds = list(zip(*reversed(waiting), strict=True))
        waiting.clear()
        return [update for updates in rounds for update in updates]

    replica.script = interleave
    whole, chunks = both_ways(client, prompt="hi", n=3, logprobs=1)

    assert [chunk.choice_index for chunk in chunks[:4]] == [2, 1, 0, 2]
    assert [(c.choice_index, c.text) for c in whole.choices] == [
        (i, f"choice {i}") for i in range(3)
    ]
    assert whole.text == "choice 0"


def test_logprobs_have_each_tokens_bytes(client):
    whole, chunks = both_ways(client, prompt="hey", logprobs=2, prompt_logprobs=0)

    def entry(token, logprob, *top):
        return truedraft.TokenLogprob(
            token_id=token, logprob=logprob, token_bytes=bytes([token]), top=top
        )

    assert tuple(logprob.token_id for logprob in whole.logprobs) == whole.token_ids
    assert chunks[1].logprobs == (entry(0xC3, -0.5, entry(0xC3, -0.5), entry(0xC4, -1.5)),)
    assert whole.prompt_logprobs == (entry(ord("e"), -0.5), entry(ord("y"), -0.5))


@pytest.mark.parametrize("stop", ["end", 0, None])
def test_the_matched_stop_and_cached_tokens_are_reported(client, replica, stop):
    finish = dataclasses.replace(FINISH, matched_stop=stop, cached_tokens=16)
    replica.script = lambda request: [Update(request.id, finish=finish)]

    whole, _ = both_ways(client, prompt="hi")

    assert (whole.matched_stop, whole.cached_tokens) == (stop, 16)


def test_an_answer_with_tool_calls_goes_into_the_next_turn(client, replica):
    call = '<tool_call>\n{"name": "add", "arguments": {"n": %d}}\n</tool_call>'
    text = f"<think>so</think>Sure.{call % 7}\n{call % 8}"
    replica.script = saying(text, tokens_per_round=3)

    whole, chunks = both_ways(client, messages=HELLO, tools=TOOLS)

    assert (whole.text, whole.finish_reason) == (text, "stop")
    assert (whole.reasoning, whole.content) == ("so", "Sure.")
    assert 2 <= whole.reasoning_tokens <= len("<think>so</think>")
    assert [(c.name, c.arguments) for c in whole.tool_calls] == [
        ("add", '{"n": 7}'),
        ("add", '{"n": 8}'),
    ]
    named = [(d.index, d.id) for chunk in chunks for d in chunk.tool_calls if d.name is not None]
    assert named == list(enumerate(call.id for call in whole.tool_calls))

    results = [{"role": "tool", "tool_call_id": c.id, "content": "9"} for c in whole.tool_calls]
    ids = client.tokenize(messages=[*HELLO, whole.as_message(), *results])
    assert b'[assistant] Sure.add{"n": 7}add{"n": 8}[tool] 9[tool] 9' in bytes(ids)
    assert whole.as_message()["reasoning_content"] == "so"


def test_a_batch_gives_an_answer_or_an_error_for_each_request(client, replica):
    def echo(request):
        if request.prompt_ids == tuple(b"nan"):
            return [Update(request.id, error="not finite")]
        return saying(f"{bytes(request.prompt_ids).decode()} {request.max_tokens}")(request)

    replica.script = echo
    bad = ["", "nan", {"prompt": "a", "seed": -1}, {"promt": "a"}, 5, {"prompt": "a", "n": 5000}]

    first, *errors, last = client.generate_batch(
        ["a", *bad, {"token_ids": [98], "max_tokens": 3, "n": 2}], max_tokens=9, stop=iter(["x"])
    )

    assert [choice.text for choice in (first, *last.choices)] == ["a 9", "b 3", "b 3"]
    causes = ["empty", "not finite", "negative", "unknown key 'promt'", "a dict", "5000"]
    assert all(cause in str(error) for cause, error in zip(causes, errors, strict=True))
    assert [isinstance(error, truedraft.InternalError) for error in errors].index(True) == 1
    assert {replica.next_arrival().stop for _ in range(4)} == {("x",)}
    assert client.generate_batch([]) == []


def test_a_batch_runs_together_and_is_cancelled_together(server, replica):
    replica.script = stay_queued
    with pytest.raises(truedraft.DeadlineExceededError):
        server.client.generate_batch(["a", "b", "c"], timeout=1)

    arrived = {replica.next_arrival().id for _ in range(3)}
    assert {replica.next_cancellation() for _ in range(3)} == arrived


def test_tokenize_gives_what_generate_uses_and_detokenize_undoes_it(client):
    chat = {"messages": HELLO, "tools": TOOLS, "chat_template_kwargs": {"greeting": "Well,"}}

    assert client.tokenize(**chat) == client.generate(**chat).prompt_token_ids
    assert client.detokenize(client.tokenize(**chat)).endswith("Well,")
    assert client.tokenize("aé") == (97, 0xC3, 0xA9)
    assert client.detokenize([97, 256]) == "a"
    assert len(client.detokenize([97, 256], skip_special_tokens=False)) > 1
    with pytest.raises(truedraft.InvalidRequestError, match="257"):
        client.detokenize([257])


@pytest.mark.parametrize(("script", "text"), [(start_and_stall, "a"), (stay_queued, "")])
def test_an_aborted_stream_ends_with_what_it_has(client, replica, script, text):
    replica.script = script
    stream = client.stream("hi")
    replica.next_arrival()

    assert client.abort(stream.request_id)
    ended = list(stream)[-1].completion
    assert (ended.finish_reason, ended.text, ended.request_id) == ("abort", text, stream.request_id)
    assert not client.abort(stream.request_id)


def test_info_has_the_served_name_and_the_formats(client):
    info = client.info()

    assert (info.model, info.served_model_name) == ("tiny/target", "nick")
    assert (info.tool_format, info.reasoning_format) == ("qwen", "think")
