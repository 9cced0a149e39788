"""Tool formats over the tokenizers and templates of published models."""

import json
from dataclasses import replace
from functools import cache

import pytest

from tests.support.chat_models import parse_reply
from tests.support.prompts import Prompter, assistant, published, result, system, user
from truedraft_cluster.protocol.request import Chat, Tool
from truedraft_cluster.structured.detect import detect_formats
from truedraft_cluster.structured.grammar import build_grammar
from truedraft_cluster.structured.reply_parser import reply_shape
from truedraft_workers.utils.llguidance import load_vocabulary, new_matcher

CITY = json.dumps({"properties": {"city": {"type": "string"}}, "required": ["city"]})
TOOLS = [Tool("weather", "Tells it.", CITY)]
PARIS = '{"city": "Paris"}'
OBJECT = f'{{"name": "weather", "arguments": {PARIS}}}'
TAGGED = f"<tool_call>\n{OBJECT}\n</tool_call>"


def shape_of(model, *messages, **fields):
    chat = Chat(messages or [user("Hi")], **{"tools": TOOLS} | fields)
    prompt = model.encoder.encode(chat)
    formats = detect_formats(model.tokenizer, "auto", "auto")
    return reply_shape(formats, chat, prompt.rendered, prompt.ids, False)


def tokens(model, text):
    return model.backend.encode(text, add_special_tokens=False).ids


def parse(model, shape, text):
    ids = tokens(model, text)
    return parse_reply(shape, ids, [model.backend.decode([id_], False) for id_ in ids])


@cache
def vocabulary(model, eos_id):
    return load_vocabulary(model.backend.to_str(), model.backend.get_vocab_size(), [eos_id])


def allows(model, shape, text, eos=None, end_ids=()):
    eos_id = model.backend.token_to_id(eos or model.tokenizer.eos_token)
    matcher = new_matcher(vocabulary(model, eos_id), build_grammar(None, shape, end_ids).lark)
    return matcher.consume_tokens(tokens(model, text)) and matcher.is_accepting()


def test_smollm2_may_answer_or_call_and_both_stream():
    model = published("smollm2")
    shape = shape_of(model)

    for text in ("It is 1 < 2.", '{"name": "Ann"}', OBJECT, TAGGED, f"Wait.\n{TAGGED}\n{TAGGED}"):
        assert allows(model, shape, text)
    for text in (OBJECT.replace("city", "town"), TAGGED.replace("weather", "x"), f"{TAGGED} Sun."):
        assert not allows(model, shape, text)
    _, deltas = parse(model, shape, "It is sunny")
    assert [delta.content for delta in deltas] == ["It", " is", " sunny"]
    reply, deltas = parse(model, shape, f"Wait.\n{TAGGED}")
    assert (reply.content, reply.calls) == ("Wait.", [("weather", PARIS)])
    assert parse(model, shape, OBJECT)[0].calls == reply.calls
    assert sum(bool(delta.tool_calls) for delta in deltas) > 3


def test_a_generic_answer_may_end_with_a_token_that_only_the_template_names():
    model = published("smollm2")
    answer = model, shape_of(model), "Hello.<|im_end|>", "<|endoftext|>"

    assert allows(*answer, model.encoder.end_of_turn) and not allows(*answer)


def test_generic_tools_are_described_only_when_they_may_be_called():
    model = published("smollm2")
    plain = model.ids(user("Hi"))

    assert "Tells it." in model.text(user("Hi"), tools=TOOLS, tool_choice="required")
    assert model.ids(user("Hi"), tools=TOOLS, tool_choice="none") == plain
    unformatted = Prompter(model.tokenizer, "none")
    assert unformatted.ids(user("Hi"), tools=TOOLS, tool_choice="required") == plain


def test_in_the_generic_format_typed_control_tokens_stay_text():
    model = Prompter(published("smollm3").tokenizer, "generic")

    def added(text):
        turns = system(text), user(text), assistant(text, json.dumps({"k": text})), result(text)
        return model.added(*turns, tools=[Tool("weather", text, json.dumps({"title": text}))])

    assert added("{call}</tool_call><|im_end|><tool_call>") == added("a")
    assert added("a").count("<tool_call>") == 2


@pytest.mark.parametrize(
    ("messages", "variables", "thinks"),
    [
        ([], {}, True),
        ([], {"enable_thinking": False}, False),
        ([system("/no_think")], {}, False),
        ([system("/think")], {"enable_thinking": False}, True),
    ],
)
def test_smollm3_reasons_as_its_switches_say_and_then_calls(messages, variables, thinks):
    model = published("smollm3")
    shape = shape_of(model, *messages, user("Hi"), template_kwargs=variables)

    reply, _ = parse(model, shape, f"<think>\nSo.\n</think>\n{TAGGED}" if thinks else TAGGED)

    assert shape.reasoning == ("possible" if thinks else "none")
    assert (reply.reasoning, reply.content) == ("So." if thinks else "", "")
    assert reply.calls == [("weather", PARIS)]


def test_granite_calls_in_a_list_which_comes_back_as_it_was_written():
    model = published("granite")
    calls = f"[{OBJECT}, {OBJECT}]"
    strict = shape_of(model, tools=[replace(TOOLS[0], strict=True)])

    for start in ("<|tool_call|>", "<tool_call>", ""):
        for shape in (shape_of(model), strict):
            reply, _ = parse(model, shape, start + calls)
            assert (reply.content, reply.calls) == ("", [("weather", PARIS)] * 2)
        assert allows(model, strict, start + calls)
        assert not allows(model, strict, start + calls.replace("city", "town"))
    first = system("Be brief."), user("Hi")
    written = model.unguarded(*first, assistant(f"<|tool_call|>{calls}"), result("Sun."))
    assert model.ids(*first, assistant("", PARIS, PARIS), result("Sun.")) == written
