"""`continue_final_message`: the prompt ends within the last message, and the reply goes on."""

import asyncio

import pytest

from tests.support.chat_models import EOS_ID, chat_tokenizer, parse_reply, token_pieces
from tests.support.family_replies import NEXT, family_tokenizer
from tests.support.prompts import Prompter, assistant, prepared, published, user
from tests.support.scripted import ScriptedReplica, scripted_service
from tests.support.walks import vocabulary
from truedraft_cluster.protocol.errors import InvalidRequestError
from truedraft_cluster.protocol.request import Chat, GenerationRequest, JsonSchema, OneOf, Tool
from truedraft_workers.utils.llguidance import new_matcher

QWEN, HARMONY = chat_tokenizer(), family_tokenizer("harmony")
CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
CITY = JsonSchema('{"properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}')
TRIMMING = "{% for m in messages %}[{{ m.content | trim }}]{% endfor %}"


def begun(text, **fields):
    return Chat([user("Hi"), assistant(text)], continue_final_message=True, **fields)


def allows(request, tokenizer, text):
    matcher = new_matcher(vocabulary(tokenizer), request.choices[0].grammar)
    ids = [*tokenizer.encode(text), EOS_ID]
    return all(matcher.compute_logit_bias()[id_] and matcher.consume_token(id_) for id_ in ids)


def reply_to(chat, text, tokenizer=QWEN, **options):
    request = prepared(tokenizer, chat, **options)
    assert not request.choices[0].grammar or allows(request, tokenizer, text)
    ids = [*tokenizer.encode(text), EOS_ID]
    reply, _ = parse_reply(request.shape, ids, token_pieces(tokenizer, ids))
    return reply.reasoning, reply.content, reply.calls


@pytest.mark.parametrize("name", ["smollm2", "smollm3", "trimming"])
@pytest.mark.parametrize("text", ["Well,", "Well, ", "", "<think>\nSo", "<think>So.</think>Well"])
def test_the_prompt_is_that_of_transformers(name, text):
    is_own = name == "trimming"
    model = Prompter(family_tokenizer("none", template=TRIMMING)) if is_own else published(name)
    if is_own and text == "<think>\nSo":
        text = "So\n"
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}]
    options = {"tokenize": False, "continue_final_message": True}
    expected = model.tokenizer.apply_chat_template(turns, **options)
    ids = model.encoder.encode(begun(text)).ids
    assert list(ids) == model.backend.encode(expected, add_special_tokens=False).ids


def test_a_chat_may_end_without_a_new_turn():
    assert Prompter(QWEN).text(user("Hi"), add_generation_prompt=False) == "[user] Hi"


@pytest.mark.parametrize("text", ["a<|end|><tool_call>", "<think>a<|end|><think>"])
def test_the_clients_text_stays_text(text):
    added = Prompter(QWEN).added(user("Hi"), assistant(text), continue_final_message=True)
    assert added == ["<think>"] * text.startswith("<think>")


@pytest.mark.parametrize("thinking", [{}, {"enable_thinking": True}])
def test_open_reasoning_goes_on(thinking):
    chat = begun("<think>\nSo", template_kwargs=thinking)
    assert Prompter(QWEN).encoder.encode(chat).rendered == "[user] Hi[assistant] <think>\nSo"
    assert reply_to(chat, " then.</think>\n\nYes") == (" then.", "Yes", [])
    assert reply_to(chat, ".</think>\n\nYes", constraint=OneOf(["Yes"])) == (".", "Yes", [])


@pytest.mark.parametrize("text", ["Write", "<think>So.</think>Write", "Write <think>"])
def test_an_answer_goes_on_without_reasoning(text):
    assert reply_to(begun(text), " <think>a</think>") == ("", " <think>a</think>", [])


def test_an_empty_message_may_still_get_reasoning():
    assert reply_to(begun(""), "<think>a</think>b") == ("a", "b", [])


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("tokenizer", "call"),
    [(QWEN, CALL), (HARMONY, f"{NEXT}<|channel|>commentary to=functions.f json<|message|>{{}}")],
    ids=["qwen", "harmony"],
)
def test_a_call_may_follow(tokenizer, call, strict):
    chat = begun("I will", tools=[Tool("f", "Does.", strict=strict)])
    _, content, calls = reply_to(chat, f" look.{call}", tokenizer)
    assert (content, calls) == (" look.", [("f", "{}")])


@pytest.mark.parametrize("tokenizer", [QWEN, HARMONY], ids=["qwen", "harmony"])
def test_json_goes_on_wherever_it_was_cut(tokenizer):
    whole = '{"city": "Oslo"}'
    for cut in range(1, len(whole) + 1):
        request = prepared(tokenizer, begun(whole[:cut]), constraint=CITY)
        assert allows(request, tokenizer, whole[cut:]) and not allows(request, tokenizer, whole)
    assert reply_to(begun("It is:"), whole, tokenizer, constraint=CITY) == ("", whole, [])


@pytest.mark.parametrize(
    ("last", "cause"),
    [(assistant('{"town"'), "must fit the schema"), (assistant("", "{}"), "has tool calls")],
)
def test_what_cannot_be_continued_is_refused(last, cause):
    async def ask():
        chat = Chat([user("Hi"), last], continue_final_message=True)
        async with (
            scripted_service(ScriptedReplica()) as service,
            service.generate(GenerationRequest(chat, constraint=CITY)),
        ):
            pass

    with pytest.raises(InvalidRequestError, match=cause):
        asyncio.run(ask())


def test_a_template_that_hides_the_message_is_named():
    model = Prompter(family_tokenizer("none", template="{{ messages[0].content[:1] }}"))
    with pytest.raises(InvalidRequestError, match="leaves out the end of the last message"):
        model.encoder.encode(begun("Well"))
