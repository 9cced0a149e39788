"""Random walks under a grammar's mask must parse to what the request asked for."""

import json
import random
import re
from dataclasses import replace

import jsonschema
import pytest

from tests.support.chat_models import (
    MARKER_KINDS,
    chat_tokenizer,
    parse_reply,
    shape_of,
    token_pieces,
)
from tests.support.grid import sampled
from tests.support.walks import vocabulary, walk
from truedraft_cluster.protocol.request import JsonObject, JsonSchema, NamedTool, OneOf, Regex, Tool
from truedraft_cluster.structured.grammar import build_grammar
from truedraft_cluster.structured.syntax import (
    GRANITE,
    LLAMA3,
    MISTRAL_ARGS,
    QWEN,
    THINK_END,
    THINK_START,
)
from truedraft_workers.utils.llguidance import new_matcher

SCHEMA = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "n": {"$ref": "#/$defs/digit"},
        "not": {"type": "array", "items": {"type": "string", "maxLength": 14}, "maxItems": 2},
        "tag": {"enum": ["a<think>", "</tool_call>"]},
    },
    "required": ["n"],
    "additionalProperties": False,
    "$defs": {"digit": {"type": "integer", "minimum": 0, "maximum": 9, "title": "Digit"}},
}
STRICT = (Tool("f", parameters=json.dumps(SCHEMA), strict=True), Tool("fg", strict=True))
LOOKALIKE = '{"name": "f", "parameters": {"n": 1}}'
CONSTRAINTS = [
    JsonSchema(json.dumps(SCHEMA)),
    JsonSchema(json.dumps({"const": json.loads(LOOKALIKE)})),
    JsonObject(),
    Regex(r"\s{0,3}(<think>)?\d/[a-zé<]{1,9}"),
    OneOf([" yes", "\n\nno", "", "🎉\x7f", "<think>a</think>b", LOOKALIKE]),
]
GENERIC = ("generic", "bytes", None)
MODELS = [
    *(("qwen", markers, None) for markers in MARKER_KINDS),
    *(("qwen", markers, True) for markers in ("bytes", "added")),
    ("qwen", "special", False),
    *(("llama3", markers, None) for markers in MARKER_KINDS),
    GENERIC,
    *((name, markers, None) for name in ("granite", "mistral") for markers in MARKER_KINDS),
    *(("mistral-args", markers, None) for markers in MARKER_KINDS),
]
SAMPLE = [("qwen", "added", True), ("qwen", "bytes", None), ("llama3", "special", None)]
SAMPLE += [("granite", "special", None), ("mistral-args", "special", None)]
# What a walk tries to write, since chance alone would never spell a marker or leave free text.
PHRASES = [
    *(THINK_START, THINK_END, *QWEN.markers, *LLAMA3.markers),
    *MISTRAL_ARGS.markers,
    *(GRANITE.start, f"[{GRANITE.head('f')}", f"<tool_call>[{GRANITE.head('f')}", ", "),
    *(syntax.head("f") for syntax in (QWEN, LLAMA3)),
    *(
        LOOKALIKE,
        '{"name":"f","parameters":{"n":"x"}}',
        '"',
        "}",
        "]",
        '": 1}',
        "\n",
        "; ",
        "<|end|>",
    ),
]
WALKS = 8
CALL = '<tool_call>\n{"name": "fg", "arguments": {}}\n</tool_call>'


def replies(model, constraint=None, walks=WALKS, given=None, **request):
    tool_format, markers, thinking = model
    tokenizer = chat_tokenizer(tool_format, markers)
    constrained = constraint is not None
    served = given or tool_format
    shape = shape_of(tokenizer, served, constrained=constrained, thinking=thinking, **request)
    matcher = new_matcher(vocabulary(tokenizer), build_grammar(constraint, shape).lark)
    rng = random.Random(0)
    for _ in range(walks):
        ids = walk(tokenizer, matcher.deep_copy(), rng, PHRASES)
        yield parse_reply(shape, ids, token_pieces(tokenizer, ids))[0]


def allowed_reply(tokenizer, shape, text, constraint=None):
    matcher = new_matcher(vocabulary(tokenizer), build_grammar(constraint, shape).lark)
    ids = tokenizer.encode(text)
    for id_ in ids:
        assert matcher.compute_logit_bias()[id_] and matcher.consume_token(id_)
    assert matcher.is_accepting()
    return parse_reply(shape, ids, token_pieces(tokenizer, ids))[0]


def check_answer(constraint, reply):
    match constraint:
        case JsonSchema(schema):
            jsonschema.Draft202012Validator(json.loads(schema)).validate(json.loads(reply.content))
        case JsonObject():
            assert isinstance(json.loads(reply.content), dict)
        case Regex(pattern):
            assert re.fullmatch(pattern, reply.content), reply
        case OneOf(choices):
            assert reply.content in choices, reply


def check_calls(reply):
    for name, arguments in reply.calls:
        schema = {"f": SCHEMA, "fg": {"const": {}}}[name]
        jsonschema.Draft202012Validator(schema).validate(json.loads(arguments))


@pytest.mark.parametrize("model", sampled(MODELS, *SAMPLE), ids=str)
def test_the_content_fits_the_constraint(model):
    for constraint in CONSTRAINTS:
        for reply in replies(model, constraint):
            check_answer(constraint, reply)


@pytest.mark.parametrize("model", sampled(MODELS, *SAMPLE), ids=str)
def test_beside_a_constraint_a_reply_is_calls_or_the_answer(model):
    kinds = set()
    for constraint in CONSTRAINTS:
        for reply in replies(model, constraint, tools=STRICT):
            kinds.add(bool(reply.calls))
            if reply.calls:
                check_calls(reply)
                assert reply.content == ""
            else:
                check_answer(constraint, reply)
    assert kinds == {True, False}


@pytest.mark.parametrize("model", [*sampled(MODELS, *SAMPLE), ("none", "bytes", None)], ids=str)
def test_a_required_or_named_call_is_made(model):
    counts = set()
    for reply in replies(model, tools=STRICT, tool_choice="required"):
        check_calls(reply)
        assert reply.content == ""
        counts.add(min(len(reply.calls), 2))
    assert counts == {1, 2}
    for reply in replies(model, JsonObject(), tools=STRICT, tool_choice=NamedTool("f")):
        check_calls(reply)
        assert ([name for name, _ in reply.calls], reply.content) == (["f"], "")


@pytest.mark.parametrize("model", sampled(MODELS, *SAMPLE), ids=str)
@pytest.mark.parametrize("parallel", [True, False])
def test_calls_among_free_text_are_strict(model, parallel):
    counts = set()
    for reply in replies(model, walks=30, tools=STRICT, parallel_tool_calls=parallel):
        check_calls(reply)
        counts.add(min(len(reply.calls), 2))
    assert counts == ({0, 1, 2} if parallel else {0, 1})


def test_generic_calls_always_fit_their_schemas_and_end_the_reply():
    counts = set()
    for reply in replies(GENERIC, walks=30, tools=[replace(t, strict=False) for t in STRICT]):
        check_calls(reply)
        counts.add(min(len(reply.calls), 2))
        assert not reply.calls or reply.text.endswith((QWEN.end, "}"))
    assert counts == {0, 1, 2}


@pytest.mark.parametrize("markers", MARKER_KINDS)
@pytest.mark.parametrize(
    ("tool_format", "choice", "constraint", "answer"),
    [
        ("generic", "auto", None, "Yes."),
        ("qwen", "auto", None, "Yes."),
        ("qwen", "required", None, CALL),
        ("qwen", "auto", JsonObject(), CALL),
        ("qwen", "none", JsonObject(), "{}"),
        ("qwen", "none", Regex(r"\s*\w+"), "\nYes"),
    ],
)
def test_reasoning_may_follow_a_newline_as_it_may_without_a_grammar(
    markers, tool_format, choice, constraint, answer
):
    tokenizer = chat_tokenizer("qwen", markers)
    request = {"tools": STRICT, "tool_choice": choice, "constrained": constraint is not None}
    shape = shape_of(tokenizer, tool_format, **request)
    for start in ("<think>So.</think>\n\n", "\n<think>So.</think>\n\n", ""):
        reply = allowed_reply(tokenizer, shape, start + answer, constraint)
        assert reply.reasoning == ("So." if start else "")
        assert reply.calls == [("fg", "{}")] if answer == CALL else reply.content == answer


@pytest.mark.parametrize("markers", MARKER_KINDS)
def test_generic_calls_may_follow_reasoning(markers):
    for reply in replies(("qwen", markers, None), walks=30, given="generic", tools=STRICT):
        check_calls(reply)


@pytest.mark.parametrize("markers", MARKER_KINDS)
@pytest.mark.parametrize("text", ['{"name": "Ann', '{"arguments": {"s": "a', '{"name": "Ann",'])
def test_a_generic_call_may_follow_text_that_began_as_one(markers, text):
    tokenizer = chat_tokenizer("qwen", markers)
    shape = shape_of(tokenizer, "generic", tools=STRICT)
    reply = allowed_reply(tokenizer, shape, text + CALL)
    assert (reply.content, reply.calls) == (text, [("fg", "{}")])


@pytest.mark.parametrize("markers", MARKER_KINDS)
@pytest.mark.parametrize("answer", ["<think>a</think>b", "<think>"])
def test_an_answer_that_can_only_look_like_reasoning_is_content(markers, answer):
    for reply in replies(("qwen", markers, None), OneOf([answer])):
        assert reply.content == answer


def test_all_but_the_values_is_forced():
    tokenizer = chat_tokenizer("none")
    tool = Tool("f", parameters='{"properties": {"n": {"type": "integer"}}, "required": ["n"]}')
    shape = shape_of(tokenizer, "none", tools=[tool], tool_choice=NamedTool("f"))
    matcher = new_matcher(vocabulary(tokenizer), build_grammar(None, shape).lark)
    assert matcher.compute_ff_bytes() == b'{"name": "f", "parameters": {"n": '


def test_free_calls_need_no_grammar():
    assert build_grammar(None, shape_of(chat_tokenizer(), tools=[Tool("f")])) is None
