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
from tests.support.grid import sampled
from truedraft_cluster.protocol.request import NamedTool, Tool

TOOLS = (Tool("f", parameters="{}"), Tool("g"))
SEVEN = '{"n": 7}'

each_marker_kind = pytest.mark.parametrize("markers", MARKER_KINDS)


def qwen(name="f", arguments=SEVEN):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def llama(name="f", arguments=SEVEN, key="parameters"):
    return f'{{"name": "{name}", "{key}": {arguments}}}'


def listed(name="f"):
    return llama(name, key="arguments")


def prepare(text, tool_format="qwen", markers="added", **request):
    tokenizer = chat_tokenizer(tool_format, markers)
    ids = [*tokenizer.encode(text), EOS_ID]
    return shape_of(tokenizer, **request), ids, token_pieces(tokenizer, ids)


def parse(text, *model, **request):
    """The reply, which must be the same whole and in chunks of 1 to 16 tokens."""
    shape, ids, pieces = prepare(text, *model, **request)
    whole, _ = parse_reply(shape, ids, pieces, ())
    for size in range(1, 17):
        assert parse_reply(shape, ids, pieces, range(size, len(ids), size))[0] == whole
    return whole


@each_marker_kind
@pytest.mark.parametrize(
    ("thinking", "text", "reasoning", "content"),
    [
        (True, "so.</think>Hi", "so.", "Hi"),
        (None, "\n<think>\n世 a\n\nb\n</think>\n\n Hi \n", "世 a\n\nb", "Hi \n"),
        (None, "<think></think>", "", ""),
        (None, "<think>a </thi", "a </thi", ""),
        (None, " <thin", "", " <thin"),
        (None, " \n", "", " \n"),
        (None, "Use <think>a</think>", "", "Use <think>a</think>"),
        (True, "a</think>b</think>", "a", "b</think>"),
        (False, "<think>a</think>b", "", "<think>a</think>b"),
    ],
)
def test_reasoning_is_split_from_the_answer(markers, thinking, text, reasoning, content):
    reply = parse(text, "qwen", markers, thinking=thinking)
    assert (reply.reasoning, reply.content) == (reasoning, content)


def test_reasoning_tokens_include_the_markers_and_never_exceed_the_tokens():
    assert parse("<think>abc</think>Hi").reasoning_tokens == 5
    assert parse("a", thinking=True).reasoning_tokens == 2
    assert parse("Hi").reasoning_tokens == 0


@each_marker_kind
def test_the_raw_text_is_what_decoding_gives(markers):
    shape, ids, pieces = prepare("<think>a</think>b", "qwen", markers)
    for skip in (True, False):
        reply, _ = parse_reply(shape, ids, pieces, skip_special_tokens=skip)
        expected = chat_tokenizer("qwen", markers).decode(ids[:-1], skip_special_tokens=skip)
        assert (reply.text, reply.reasoning, reply.content) == (expected, "a", "b")


@pytest.mark.parametrize("constrained", [False, True])
def test_text_that_a_stop_string_holds_back_stays_on_its_side_of_a_marker(constrained):
    shape, ids, _ = prepare(
        "so.</think>Hi", "qwen", "special", thinking=True, constrained=constrained
    )
    reply, _ = parse_reply(shape, ids, ["s", "", "", "o.</think", ">H", "i", ""])
    assert (reply.text, reply.reasoning, reply.content) == ("so.Hi", "so.", "Hi")


@each_marker_kind
@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(
    ("tool_format", "text"),
    [
        ("qwen", f"{qwen()}\n{qwen('g')}"),
        ("qwen", f"<think>\n\n</think>\n\n{qwen()}{qwen('g')}\n"),
        ("qwen", qwen() + qwen("g").removesuffix("</tool_call>")),
        ("llama3", f"{llama()}; {llama('g')}"),
        ("llama3", f"<|python_tag|>{llama()};{llama('g', key='arguments')};"),
        ("llama3", f' {llama()}\n{{"type": "function", "parameters": {SEVEN}, "name": "g"}}'),
        ("granite", f"<|tool_call|>[{listed()}, {listed('g')}]"),
        ("granite", f"<tool_call> [\n{listed()},\n{listed('g')}\n]\n"),
        ("granite", f"[{listed()},{listed('g')}"),
        ("mistral", f'[TOOL_CALLS] [{listed()[:-1]}, "id": "a1"}}, {listed("g")}]'),
        ("mistral-args", f"[TOOL_CALLS]f[ARGS]{SEVEN}[TOOL_CALLS]g[CALL_ID]a1[ARGS]{SEVEN}"),
    ],
)
def test_two_calls_keep_their_last_brace(markers, choice, tool_format, text):
    reply = parse(text, tool_format, markers, tools=TOOLS, tool_choice=choice)
    assert (reply.calls, reply.content) == ([("f", SEVEN), ("g", SEVEN)], "")


@each_marker_kind
def test_text_around_calls_is_content_and_a_tag_in_a_string_is_not_a_tag(markers):
    arguments = r'{"s": "\\\"}</tool_call><tool_call>🎉\\", "t": [{}]}'
    reply = parse(f"Look.\n{qwen('f', arguments)}\nAnd:{qwen()}", "qwen", markers, tools=TOOLS)
    assert (reply.calls, reply.content) == ([("f", arguments), ("f", SEVEN)], "Look.And:")
    reply = parse(f"Look. <|python_tag|>{llama()} done", "llama3", markers, tools=TOOLS)
    assert (reply.calls, reply.content) == ([("f", SEVEN)], "Look.done")


@each_marker_kind
@pytest.mark.parametrize(
    ("tool_format", "text"),
    [
        ("qwen", f"a \n{qwen('unknown')} b "),
        *(("qwen", qwen("f", bad)) for bad in ("7", "[]", '{"n": NaN}', '{"n": 7', "{}}", "{,}")),
        ("qwen", qwen("f", "[" * 100 + "]" * 100)),
        ("qwen", qwen("f", '{}, "more": 1')),
        ("qwen", qwen()[:-20]),
        ("qwen", "Write <tool_call> and </tool_call>, or <tool_"),
        ("qwen", llama(key="arguments")),
        ("llama3", '{"name": "f"}'),
        ("llama3", '{"name": ["f"]}'),
        ("llama3", ' {"city": "Oslo"} '),
        ("llama3", f"Like {llama()}"),
        ("llama3", "<|python_tag|>print(1)"),
        ("llama3", llama()[:-1]),
        ("llama3", "; "),
        *(("mistral-args", f"[TOOL_CALLS]{text}") for text in ("h[ARGS]{}", "f{}", "f[ARGS]7")),
        *(("mistral-args", text) for text in ("f[ARGS]{}", '[TOOL_CALLS]f[ARGS]{"n"}', "[TOOL_")),
        *(("granite", text) for text in ("[1] Oslo", "<|tool_call|>[]", "<tool_call> is a tag")),
        *(("granite", text) for text in (f"[[{listed()}]]", f"[{listed('unknown')}]", ", ]")),
    ],
)
def test_what_is_not_a_call_comes_back_whole(markers, tool_format, text):
    reply = parse(text, tool_format, markers, tools=TOOLS)
    assert (reply.calls, reply.content) == ([], text)


@each_marker_kind
@pytest.mark.parametrize("bad", [qwen("f", '{"n": "7}'), "<tool_call>", '<tool_call>{"name": "f"'])
def test_a_bad_call_does_not_spoil_the_next(markers, bad):
    reply = parse(bad + qwen(), "qwen", markers, tools=TOOLS)
    assert (reply.calls, reply.content) == ([("f", SEVEN)], bad)


def test_arguments_stream_under_a_grammar_and_a_cut_call_keeps_them():
    _, deltas = parse_reply(*prepare(qwen(), tools=TOOLS, tool_choice="required"))
    assert [call.arguments for delta in deltas for call in delta.tool_calls] == list(SEVEN)
    reply = parse(qwen().split("7")[0], tools=TOOLS, tool_choice="required")
    assert (reply.calls, reply.content) == ([("f", '{"n": ')], "")


def test_an_answer_that_is_other_json_is_not_held_to_its_end():
    _, deltas = parse_reply(*prepare('{"city": "Oslo"}', "llama3", tools=TOOLS))
    assert "".join(delta.content for delta in deltas[:7]) == '{"city"'


@pytest.mark.parametrize(
    "request_", [{"parallel_tool_calls": False}, {"tool_choice": NamedTool("f")}]
)
def test_a_second_call_is_content_where_one_is_allowed(request_):
    reply = parse(qwen() * 2, tools=TOOLS, **request_)
    assert (reply.calls, reply.content) == ([("f", SEVEN)], qwen())


def test_a_call_cut_inside_its_end_marker_is_whole():
    reply = parse(qwen()[:-5], "qwen", "bytes", tools=TOOLS)
    assert (reply.calls, reply.content) == ([("f", SEVEN)], "")


def test_calls_are_not_parsed_if_none_is_wanted():
    assert parse(qwen(), tools=TOOLS, tool_choice="none").content == qwen()


def test_call_ids_repeat_only_for_the_same_call():
    def ids(question="Hi", **options):
        return parse_reply(*prepare(qwen() * 2, tools=TOOLS, question=question), **options)[
            0
        ].call_ids

    assert ids() == ids()
    assert len({*ids(), *ids(choice=1), *ids(seed="8"), *ids("Next turn")}) == 8


@pytest.mark.parametrize("tool_format", ["qwen", "llama3"])
@pytest.mark.parametrize("texts", sampled([200, 500], 200))
def test_no_chunking_changes_a_reply_and_no_text_is_lost(tool_format, texts):
    rng = random.Random(0)
    scraps = [
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        "<|python_tag|>",
        *' \n;{}"\\<é',
    ]
    scraps += ["word", qwen(), llama(), qwen("h"), llama("h"), qwen()[:30], llama()[:20]]
    syntax = re.compile(r'\s|;|</?(think|tool_call)>|<\|python_tag\|>|"(parameters|arguments)"')
    calls = 0
    for _ in range(texts):
        text = "".join(rng.choices(scraps, k=rng.randrange(8)))
        shape, ids, pieces = prepare(
            text,
            tool_format,
            rng.choice(MARKER_KINDS),
            tools=TOOLS,
            thinking=rng.choice([None, True, False]),
            constrained=rng.random() < 0.2,
        )
        reply, _ = parse_reply(shape, ids, pieces)
        ends = sorted(rng.sample(range(len(ids)), rng.randrange(len(ids))))
        assert parse_reply(shape, ids, pieces, ends)[0] == reply
        kept = reply.reasoning + reply.content + "".join(llama(*call) for call in reply.calls)
        assert sorted(syntax.sub("", kept)) == sorted(syntax.sub("", text)), text
        if not reply.calls and not reply.reasoning_tokens:
            assert reply.content == text
        calls += len(reply.calls)
    assert calls > 10
