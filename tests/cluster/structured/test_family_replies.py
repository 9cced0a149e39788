"""The replies of gpt-oss, Gemma 4, GLM, LFM2, Mistral and Granite, without a grammar."""

import ast
import json
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.chat_models import EOS_ID, MARKER_KINDS, parse_reply, shape_of, token_pieces
from tests.support.family_replies import CALL_FORMATS, NEXT, Q, family_tokenizer, scraps, turn
from tests.support.grid import examples, sampled
from truedraft_cluster.protocol.errors import InvalidRequestError
from truedraft_cluster.protocol.request import Tool
from truedraft_cluster.structured.detect import detect_formats

TYPES = {"s": "string", "n": "integer", "x": "number", "b": "boolean", "a": "array", "o": "object"}
SCHEMA = {"properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TOOLS = (Tool("f", "", json.dumps(SCHEMA)), Tool("f.g", ""))
SEVEN = ("f", {"n": 7})
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
THOUGHT = "<|channel>thought\n"

each_format = pytest.mark.parametrize("family", CALL_FORMATS)


def prepare(text, family, markers="special", tools=TOOLS, **request):
    tokenizer = family_tokenizer(family, markers)
    ids = [*tokenizer.encode(text), EOS_ID]
    return shape_of(tokenizer, family, tools=tools, **request), ids, token_pieces(tokenizer, ids)


def parse(*arguments, **request):
    """The reasoning, the content and the calls, which no chunking changes."""
    shape, ids, pieces = prepare(*arguments, **request)
    whole, _ = parse_reply(shape, ids, pieces, ())
    for size in (1, 3):
        assert parse_reply(shape, ids, pieces, range(size, len(ids), size))[0] == whole
    return whole.reasoning, whole.content, [(name, json.loads(text)) for name, text in whole.calls]


@pytest.mark.parametrize(
    ("family", "tool", "reasoning"),
    [
        ("harmony", "harmony", "harmony"),
        ("gemma4", "gemma4", "gemma4"),
        ("glm4", "glm4", "none"),
        ("glm4.5", "glm4.5", "think"),
        ("glm4.7", "glm4.7", "think"),
        ("lfm2", "lfm2", "none"),
        ("mistral", "mistral-args", "mistral"),
        ("granite", "granite", "granite"),
    ],
)
def test_formats_are_detected(family, tool, reasoning):
    formats = detect_formats(family_tokenizer(family), "auto", "auto")
    assert (formats.tool, formats.reasoning) == (tool, reasoning)


@each_format
@pytest.mark.parametrize("markers", MARKER_KINDS)
def test_text_and_calls_come_back_with_typed_arguments(family, markers):
    first = {"s": "42", "n": 42, "x": -0.5, "b": True, "a": ["é", {}], "o": {"k": None, "a b": []}}
    second = {
        "s": '\n  if a < b:\n\tprint("</b>\\🎉\')]}")\n<tool_call><|tool_call_start|> </arg\n'
    }
    calls = [("f", first), ("f.g", {}), ("f", second), ("f", {"s": ""})]
    for text in ("", "Look."):
        assert parse(turn(family, *calls, text=text), family, markers) == ("", text, calls)


@each_format
def test_a_call_to_an_unknown_tool_is_content_and_spoils_no_later_call(family):
    unknown, good = turn(family, ("h", {"n": 7})), turn(family, SEVEN)
    shown = 'to=h<|message|>{"n": 7}' if family == "harmony" else unknown
    between = {"harmony": NEXT, "glm4": "<|assistant|>"}.get(family, "")

    assert parse(unknown, family) == ("", shown, [])
    assert parse(unknown + between + good, family) == ("", shown, [SEVEN])


@pytest.mark.parametrize("family", CALL_FORMATS[1:])
def test_a_call_that_is_cut_is_content_until_its_arguments_have_ended(family):
    text = turn(family, SEVEN)
    whole_from = {"gemma4": text.find("}") + 1, "lfm2": text.find(")") + 1}.get(family, len(text))
    for cut in range(len(text) + 1):
        _, content, calls = parse(text[:cut], family, "bytes")
        assert (content, calls) == (("", [SEVEN]) if cut >= whole_from else (text[:cut], []))


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.f<|channel|>commentary json",
        " to=functions.f<|channel|>analysis <|constrain|>json",
        "<|channel|>commentary to=functions.f",
        "<|channel|>commentary to=functions.f<|constrain|>json",
        "<|channel|>analysis to=f code",
        "<|channel|>commentary to=functions.f<|channel|>commentary",
    ],
)
def test_harmony_has_a_recipient_on_either_side_of_the_channel(header):
    call = header + '<|message|>{"n": 7}'
    assert parse(call, "harmony") == ("", "", [SEVEN])
    assert parse(f"{ANALYSIS}So.{NEXT}{call}", "harmony") == ("So.", "", [SEVEN])


@pytest.mark.parametrize(
    ("family", "text", "reasoning", "content"),
    [
        ("harmony", f"{ANALYSIS}a\n{NEXT}{ANALYSIS}b{NEXT}{FINAL} c\n", "a\n\nb", " c\n"),
        ("harmony", f"<|channel|>commentary<|message|>a{NEXT}{FINAL}b", "", "a\n\nb"),
        ("harmony", f"<|channel|>commentary to=assistant{ANALYSIS}a", "a", ""),
        ("harmony", "<|channel|>final <|constrain|>json<|message|>{}", "", "{}"),
        ("harmony", f"{ANALYSIS}a{NEXT}<|channel|>fin", "a", ""),
        ("harmony", "<|channel|>analysis", "", ""),
        ("harmony", "<|channel|>final Hello", "", "<|channel|>final Hello"),
        ("harmony", "code of law", "", "code of law"),
        ("harmony", "<|channel|>analysis to=python<|message|>1", "", "to=python<|message|>1"),
        ("gemma4", f"{THOUGHT}So.\n<channel|>Hi", "So.", "Hi"),
        ("gemma4", "<|channel>thought<channel|>thought", "", "thought"),
        ("gemma4", f"{THOUGHT}thought a", "thought a", ""),
        ("gemma4", "<|channel>though<channel|>", "though", ""),
        ("gemma4", f"<|channel>{THOUGHT}a<channel|>b{THOUGHT}c<channel|> d", "a\n\nc", "b d"),
        ("gemma4", "Hi<channel|>", "", "Hi"),
        ("glm4.5", "\n<think>So.</think>\nHi", "So.", "Hi"),
        ("glm4", "f is a letter.\n{}", "", "f is a letter.\n{}"),
        ("glm4", "f\nis {}", "", "f\nis {}"),
        ("lfm2", "[f(n=7)] and [a](b)", "", "[f(n=7)] and [a](b)"),
        ("mistral", "[THINK]So.[/THINK]Hi [THINK]", "So.", "Hi [THINK]"),
        ("granite", "<think>So.</think>\n<response>Hi</response>\n", "So.", "Hi"),
        ("granite", "<think></think><response>a</response> b</response>", "", "a</response> b"),
        ("granite", "<think>So.</think>a</response>", "So.", "a</response>"),
        ("granite", "<response>a</response>", "", "<response>a</response>"),
    ],
)
@pytest.mark.parametrize("markers", ["bytes", "special"])
def test_reasoning_is_split_from_the_answer(family, text, reasoning, content, markers):
    tokenizer = family_tokenizer(family, markers)
    ids = [*tokenizer.encode(text), EOS_ID]
    for tools in ((), TOOLS):
        reply, _ = parse_reply(shape_of(tokenizer, tools=tools), ids, token_pieces(tokenizer, ids))
        assert (reply.reasoning, reply.content, reply.calls) == (reasoning, content, [])


def test_gemma_may_call_within_a_thought_and_think_after_its_prompt_has_closed_one():
    assert parse(f"{THOUGHT}So.{turn('gemma4', SEVEN)}", "gemma4") == ("So.", "", [SEVEN])
    assert parse(f"Hi{THOUGHT}<channel|>", "gemma4", thinking=False, tools=()) == ("", "Hi", [])


@pytest.mark.parametrize(
    ("family", "before", "spelled", "after"),
    [
        ("harmony", FINAL, f"{NEXT}{ANALYSIS}", ""),
        ("gemma4", f"<|tool_call>call:f{{s:{Q}", f"{Q}{THOUGHT}", f"{Q}}}"),
    ],
)
def test_a_marker_that_is_spelled_out_beside_its_token_is_text(family, before, spelled, after):
    tokenizer = family_tokenizer(family)
    ids = [*tokenizer.encode(before), *spelled.encode(), *tokenizer.encode(after), EOS_ID]
    reply, _ = parse_reply(shape_of(tokenizer, tools=TOOLS), ids, token_pieces(tokenizer, ids))
    assert (reply.content or json.loads(reply.calls[0][1])["s"]) == spelled


def test_glm4_holds_back_no_more_of_an_answer_than_may_be_a_name():
    _, deltas = parse_reply(*prepare("fun", "glm4"))
    assert [delta.content for delta in deltas] == ["", "fu", "n", ""]


def test_harmony_calls_need_its_messages():
    tokenizer = family_tokenizer("lfm2")
    with pytest.raises(InvalidRequestError, match="--reasoning-format none"):
        shape_of(tokenizer, "harmony", tools=TOOLS)


def in_python(arguments):
    return f"<|tool_call_start|>[f({arguments})]<|tool_call_end|>"


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@examples(90)
@given(VALUES, st.sampled_from([repr, ascii, json.dumps]))
def test_values_are_read_as_python_and_json_write_them(value, write):
    assert parse(in_python(f"v={write(value)}"), "lfm2") == ("", "", [("f", {"v": value})])


@pytest.mark.parametrize(
    "text", [" ( 1, [2,], ) ,", r"'\a\0\x41\U0001F389'", "'a\\\nb'", "-1.5E+3"]
)
def test_python_reads_the_same(text):
    value = json.loads(json.dumps(ast.literal_eval(text.strip(" ,"))))
    assert parse(in_python(f"v = {text}"), "lfm2")[2] == [("f", {"v": value})]


@pytest.mark.parametrize(
    "arguments",
    [
        *("7", "v", "v=", "v=1+1", "v=open('x')", "v=x", "v=1e999", "v=007", "**{}", ",", "v=1 2"),
        *(r"v='\xg0'", r"v='\ud800'", r"v='\U00110000'", "v=[1}", "v={1}", "v='a''b'"),
        "v=" + "[" * 100 + "]" * 100,
    ],
)
def test_what_is_not_a_literal_is_content(arguments):
    assert parse(in_python(arguments), "lfm2") == ("", in_python(arguments), [])


def test_text_may_follow_a_list_of_calls():
    assert parse(in_python("n=7") + "Wait.", "lfm2") == ("", "Wait.", [SEVEN])


@pytest.mark.parametrize("family", sampled(CALL_FORMATS, "harmony", "gemma4", "lfm2"))
def test_no_chunking_changes_a_reply_and_no_text_is_lost(family):
    rng, calls = random.Random(0), 0
    good = turn(family, ("f", {"s": "Z"}))
    parts = [*scraps(good), good, good, turn(family, ("h", {"s": "Z"})), *'Z\n <"é']
    parts += {"harmony": [NEXT, NEXT + good, ANALYSIS], "gemma4": [THOUGHT, "<channel|>"]}.get(
        family, ["<think>", "</think>", "<|assistant|>"]
    )
    for _ in range(150):
        text = "".join(rng.choices(parts, k=rng.randrange(8)))
        shape, ids, pieces = prepare(text, family, rng.choice(MARKER_KINDS))
        reply, _ = parse_reply(shape, ids, pieces)
        ends = sorted(rng.sample(range(len(ids)), rng.randrange(len(ids))))
        assert parse_reply(shape, ids, pieces, ends)[0] == reply
        kept = reply.reasoning + reply.content + str([json.loads(a) for _, a in reply.calls])
        assert sorted(re.findall("[Zé]", kept)) == sorted(re.findall("[Zé]", text)), text
        if family not in ("harmony", "gemma4") and not (reply.calls or reply.reasoning_tokens):
            assert reply.content == text
        calls += len(reply.calls)
    assert calls > 10


def test_response_tags_alone_are_no_sign_of_granite():
    """MiniMax puts them around a tool's result."""
    tokenizer = family_tokenizer("none", template="{# </think> <response></response> #}")
    assert detect_formats(tokenizer, "auto", "auto").reasoning == "think"
