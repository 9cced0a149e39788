"""What a client sees of a schema's keywords, and of a call that it sends back."""

import json
from dataclasses import replace

import pytest

from tests.support.scripted import FINISH, saying
from tests.support.web import CHAT, HI

TAGS = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
NAMED = "has the keyword 'uniqueItems', which cannot be enforced, at #/properties/tags"


def as_format(**more):
    named = {"name": "answer", "schema": TAGS, **more}
    return {"response_format": {"type": "json_schema", "json_schema": named}}


def as_format_with_strict_beside_it(**more):
    return {"response_format": as_format()["response_format"] | more}


def as_format_with_the_schema_beside_it(**more):
    named = {"name": "answer", **more}
    return {"response_format": {"type": "json_schema", "schema": TAGS, "json_schema": named}}


def as_tool(**more):
    function = {"name": "tag", "parameters": TAGS, **more}
    return {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}


@pytest.mark.parametrize(
    ("ask", "what"),
    [
        (as_format, "the JSON schema"),
        (as_format_with_strict_beside_it, "the JSON schema"),
        (as_format_with_the_schema_beside_it, "the JSON schema"),
        (as_tool, "the parameter schema of tool tag"),
    ],
)
def test_an_unenforced_keyword_is_a_warning_or_under_strict_a_refusal(parsing, ask, what):
    warning = f"{what} {NAMED}"

    assert parsing.chat(**ask())["warnings"] == [warning]
    first, *rest = parsing.chat_chunks(**ask(strict=False))
    assert first["warnings"] == [warning] and not any("warnings" in chunk for chunk in rest)
    assert warning in parsing.refusal(CHAT, messages=HI, **ask(strict=True))["message"]


@pytest.mark.parametrize(
    ("arguments", "seen"), [(None, {"raw_arguments": '{"tags": ["a'}), ("", {}), (" ", {})]
)
def test_a_cut_or_blank_call_is_served_as_history(parsing, arguments, seen):
    say = saying('<tool_call>\n{"name": "tag", "arguments": {"tags": ["a', 999)
    cut = replace(FINISH, reason="length")
    parsing.replica.script = lambda request: [replace(say(request)[0], finish=cut)]
    message = parsing.chat(**as_tool())["choices"][0]["message"]
    [call] = message["tool_calls"]
    if arguments is not None:
        call["function"]["arguments"] = arguments
    parsing.replica.next_arrival()

    parsing.chat([*HI, message, {"role": "tool", "tool_call_id": call["id"], "content": "No."}])

    _, assistant, _ = bytes(parsing.replica.next_arrival().prompt_ids).decode().splitlines()
    assert json.loads(assistant)["tool_calls"][0]["function"]["arguments"] == seen
