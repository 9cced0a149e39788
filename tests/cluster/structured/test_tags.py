import json
import random
import re

import pytest

from tests.support.chat_models import (
    EOS_ID,
    MARKER_KINDS,
    chat_tokenizer,
    parse_reply,
    shape_of,
    token_pieces,
)
from tests.support.tag_calls import DSML, NEXT, TAG_FORMATS, block, turn
from truedraft_cluster.protocol.errors import InvalidRequestError
from truedraft_cluster.protocol.request import Tool

TYPES = {"s": "string", "n": "integer", "x": "number", "b": "boolean", "a": "array", "o": "object"}
SCHEMA = {"properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TOOLS = (Tool("f", parameters=json.dumps(SCHEMA)), Tool("g"))
SEVEN = ("f", '{"n": 7}')

each_format = pytest.mark.parametrize("tool_format", TAG_FORMATS)
each_marker_kind = pytest.mark.parametrize("markers", MARKER_KINDS)


def prepare(text, tool_format, markers="added", thinking=False, tools=TOOLS, **request):
    tokenizer = chat_tokenizer(tool_format, markers)
    ids = [*tokenizer.encode(text), EOS_ID]
    shape = shape_of(tokenizer, thinking=thinking, tools=tools, **request)
    return shape, ids, token_pieces(tokenizer, ids)


def parse(*arguments, **request):
    shape, ids, pieces = prepare(*arguments, **request)
    whole, _ = parse_reply(shape, ids, pieces, ())
    for size in (1, 3, 16):
        assert parse_reply(shape, ids, pieces, range(size, len(ids), size))[0] == whole
    return whole


@each_format
@each_marker_kind
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_calls_come_back_with_typed_arguments(tool_format, markers, choice):
    first = {"s": "42", "n": 42, "x": -0.5, "b": True, "a": ["é", {}], "o": {"k": None}}
    second = {"s": '\n  if a < b:\n\tprint("</b>\\🎉")\n<tool_call></tool_call> </par\n'}
    calls = [("f", first), ("g", {}), ("f", second), ("f", {"s": ""})]
    reply = parse(turn(tool_format, *calls), tool_format, markers, tool_choice=choice)
    assert [(name, json.loads(arguments)) for name, arguments in reply.calls] == calls
    assert reply.content == ""


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, " 12345678901234567890 ", 12345678901234567890),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "array"}, "[1,\n 2]", [1, 2]),
        ({"type": "array"}, '["open', '["open'),
        ({"type": "array"}, "\ufeff[]", "\ufeff[]"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": "string", "nullable": True}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"$ref": "#/$defs/text"}, "7", "7"),
        ({"allOf": [{"$ref": "#/$defs/text"}], "minLength": 1}, "7", "7"),
        ({"$ref": "#/$defs/loop"}, "7", 7),
        ({"$ref": "#/missing"}, "7", 7),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, "all"]}, "1", 1),
        ({"type": [[]], "enum": 3, "anyOf": 1}, "x", "x"),
        ({}, '{"k": 1}', {"k": 1}),
        ({}, '[5" nail', '[5" nail'),
        ({}, "007", "007"),
    ],
)
def test_the_schema_says_what_a_bare_value_is(schema, text, value):
    definitions = {"text": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}}
    tool = Tool("f", parameters=json.dumps({"properties": {"v": schema}, "$defs": definitions}))
    [(_, arguments)] = parse(block("qwen-xml", v=text), "qwen-xml", tools=[tool]).calls
    assert json.dumps(json.loads(arguments)) == json.dumps({"v": value})


def test_deepseek_says_itself_what_is_a_string():
    reply = parse(block("deepseek-v4", n="7", s=7), "deepseek-v4")
    assert reply.calls == [("f", '{"n": "7", "s": 7}')]


@each_format
def test_whitespace_between_tags_is_free_and_calls_may_share_their_markers(tool_format):
    start, *inner, end = block(tool_format, n=7).split("\n")
    reply = parse(f"{start}{''.join(inner)} \n {''.join(inner)}{end}", tool_format)
    assert (reply.calls, reply.content) == ([SEVEN] * 2, "")


@each_format
@each_marker_kind
def test_what_is_not_a_call_comes_back_whole_and_spoils_no_later_call(tool_format, markers):
    good = block(tool_format, n=7)
    start, head, *_, end = good.split("\n")
    for bad in (
        block(tool_format, "unknown", n=7),
        block(tool_format, **{"a\nb": 7}),
        f'{start}{{"name": "f", "arguments": {{}}}}{end}',
        f"{start}{head}words",
        f"{start}{head}{end}",
        f"{start}{head}",
        f"{start}{end}",
        f"Write {start}",
    ):
        reply = parse(bad, tool_format, markers)
        assert (reply.calls, reply.content) == ([], bad)
        reply = parse(bad + good, tool_format, markers)
        assert (reply.calls, reply.content) == ([SEVEN], bad)


@each_format
def test_a_free_call_that_is_cut_is_content_until_its_function_has_ended(tool_format):
    text = block(tool_format, n=7)
    whole_from = text.rindex("\n")
    for cut in range(len(text)):
        reply, _ = parse_reply(*prepare(text[:cut], tool_format, "bytes"))
        expected = ([SEVEN], "") if cut >= whole_from else ([], text[:cut])
        assert (reply.calls, reply.content) == expected


@each_format
def test_a_string_streams_under_a_grammar_and_a_cut_call_keeps_it(tool_format):
    text = turn(tool_format, ("f", {"s": "a\nZ", "n": 77}))
    _, deltas = parse_reply(*prepare(text, tool_format, tool_choice="required"))
    pieces = [call.arguments for delta in deltas for call in delta.tool_calls]
    assert pieces[:3] == ["{", '"s": "', "a"] and pieces[-2:] == ["77", "}"]
    reply = parse(text.split("Z")[0] + "Z", tool_format, tool_choice="required")
    assert (reply.calls, reply.content) == ([("f", '{"s": "a\\nZ')], "")


@pytest.mark.parametrize("tool_format", ["qwen-xml", "dots", "deepseek-v4"])
@each_marker_kind
def test_reasoning_that_the_prompt_opened_comes_before_text_and_calls(tool_format, markers):
    text = f"So.\n</think>\n\nLook.\n\n{block(tool_format, n=7)}"
    reply = parse(text, tool_format, markers, thinking=True)
    assert (reply.reasoning, reply.content, reply.calls) == ("So.", "Look.", [SEVEN])


def test_a_special_token_inside_the_tags_is_shown_only_while_tools_are_in_use():
    tokenizer = chat_tokenizer("deepseek-v4", "special")
    token = tokenizer.convert_tokens_to_ids(DSML)
    assert token in shape_of(tokenizer, tools=TOOLS).shown_special_ids
    assert token not in shape_of(tokenizer).shown_special_ids


@each_marker_kind
@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        (f" to=self<|message|>So.\n{NEXT} to=user<|message|> Hi\n", "So.", " Hi\n"),
        (f" to=self<|message|>a{NEXT} to=self<|message|>b{NEXT}<|message|>c", "a\n\nb", "c"),
        (
            f" to=user<|message|>a{NEXT} to=self<|message|>b{NEXT} to=user<|message|>c",
            "b",
            "a\n\nc",
        ),
        (f" to=self<|message|>{block('muse')}", block("muse"), ""),
        (" to=self<|message|>a<|eom|>b", "a", "b"),
        (f" to=self<|message|>a{NEXT} to=us", "a", ""),
        (" to=self<|message|>a <|eo", "a <|eo", ""),
        (" to=user<|message|>say to=self<|message|>", "", "say to=self<|message|>"),
        (f" to=h<|message|>{block('muse', 'h')}", "", block("muse", "h")),
        (" today, with no header", "", " today, with no header"),
        (" to", "", " to"),
    ],
)
def test_muse_reasons_in_messages_to_itself(markers, text, reasoning, content):
    reply = parse(text, "muse", markers)
    assert (reply.reasoning, reply.content, reply.calls) == (reasoning, content, [])


def test_muse_counts_reasoning_tokens_and_hides_its_special_tokens_from_the_raw_text():
    reply = parse(f" to=self<|message|>abc{NEXT} to=user<|message|>Hi", "muse", "special", tools=())
    assert (reply.reasoning_tokens, reply.text) == (5, " to=selfabcassistant to=userHi")


def test_muse_may_say_a_name_twice_and_has_two_that_no_tool_can_have():
    assert parse(turn("muse", ("f.f", {"n": 7})), "muse").calls == [SEVEN]
    for name in ("self", "user"):
        with pytest.raises(InvalidRequestError, match=f"cannot be named {name}"):
            prepare("", "muse", tools=[Tool(name)])


@each_format
def test_no_chunking_changes_a_reply_and_no_text_is_lost(tool_format):
    rng, calls = random.Random(0), 0
    good = block(tool_format, s="Z")
    scraps = [*good.split("\n"), good, good, block(tool_format, "h", s="Z"), *'Z\n <"é']
    scraps += [f"{NEXT} to=self<|message|>", f"{NEXT} to=f<|message|>", "<think>", "</think>"]
    for _ in range(150):
        text = "".join(rng.choices(scraps, k=rng.randrange(8)))
        shape, ids, pieces = prepare(
            text, tool_format, rng.choice(MARKER_KINDS), rng.choice([None, True, False])
        )
        reply, _ = parse_reply(shape, ids, pieces)
        ends = sorted(rng.sample(range(len(ids)), rng.randrange(len(ids))))
        assert parse_reply(shape, ids, pieces, ends)[0] == reply
        kept = reply.reasoning + reply.content + str([json.loads(a) for _, a in reply.calls])
        assert sorted(re.findall("[Zé]", kept)) == sorted(re.findall("[Zé]", text)), text
        if not reply.calls and not reply.reasoning_tokens and NEXT not in text:
            assert reply.content == text
        calls += len(reply.calls)
    assert calls > 10
