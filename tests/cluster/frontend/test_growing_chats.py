"""An agent's prompt extends the one before it, or else departs from it where the cache expects."""

import json
from dataclasses import replace
from itertools import pairwise

import pytest

from tests.support.chat_models import TEMPLATES, chat_tokenizer, parse_reply
from tests.support.family_replies import CALL_FORMATS, family_tokenizer
from tests.support.prompts import (
    FORGETFUL,
    Prompter,
    agent_turns,
    assistant,
    prepared,
    processed,
    published,
    result,
    system,
    user,
)
from truedraft_cluster.protocol.request import Chat, Message, Tool

TOOLS = [Tool("weather", "Tells.")]
HEADER = "x-anthropic-billing-header: cc_version=2.1.37.a3f; cc_entrypoint=cli; cch=1a2b3;"


def model_of(name):
    if name.startswith("smollm"):
        return published(name)
    return Prompter(family_tokenizer(name) if name in CALL_FORMATS else chat_tokenizer(name))


@pytest.mark.parametrize(
    "name", ["smollm2", "smollm3", *sorted({*TEMPLATES} - {"muse"}), "harmony", "glm4", "lfm2"]
)
def test_each_prompt_of_an_agent_starts_with_the_one_before(name):
    prompts = [model_of(name).ids(*messages, tools=TOOLS) for messages in agent_turns()]
    for earlier, later in pairwise(prompts):
        assert later[: len(earlier)] == earlier


@pytest.mark.parametrize("name", ["smollm2", "smollm3"])
@pytest.mark.parametrize(
    "text",
    ["It rains.", 'Wait.\n<tool_call>\n{"name": "weather", "arguments": {"é": 1.5}}\n</tool_call>'],
)
def test_an_answer_that_comes_back_is_cached_too(name, text):
    model = published(name)
    chat = Chat([user("Hi")], TOOLS, reasoning_effort="none")
    first = prepared(model.tokenizer, chat)
    ids = model.backend.encode(text).ids
    pieces = [model.backend.decode([id_], skip_special_tokens=False) for id_ in ids]
    reply, _ = parse_reply(first.shape, ids, pieces)
    answer = assistant(reply.content, *(arguments for _, arguments in reply.calls))
    messages = [user("Hi"), answer, result("Sun") if reply.calls else user("More")]
    later = processed(model.tokenizer, replace(chat, messages=messages)).prompt_ids
    cached = (*first.choices[0].prompt_ids, *ids)
    assert later[: len(cached)] == cached


def test_an_agents_request_is_within_the_limits():
    described = {"type": "string", "description": "The path of a file. " * 10}
    schema = json.dumps({"type": "object", "properties": dict.fromkeys("abcdefghij", described)})
    tools = [Tool(f"tool{n}", "Does a thing. " * 100, schema) for n in range(60)]
    turn = [user("Go on."), assistant("", "{}"), result("Done."), assistant("Done.")]
    messages = [system("Be brief. " * 4000), *turn * 150, user("More")]
    assert len(Prompter(chat_tokenizer()).ids(*messages, tools=tools)) > 250_000


def test_the_branch_points_are_where_later_prompts_depart():
    tokenizer = family_tokenizer("none", template=FORGETFUL)
    thought = Message("assistant", "Wait.", reasoning="So.")
    messages = [system("Be brief."), user("Hi"), thought, Message("tool", "A long result.")]
    request = processed(tokenizer, Chat(messages))
    head = "[system]Be brief.[user]"
    assert [bytes(request.prompt_ids[:point]).decode() for point in request.branch_points] == [
        head,
        f"{head}Hi[assistant]",
        f"{head}Hi[assistant]So.Wait.[tool]A long result.[as",
    ]


@pytest.mark.parametrize(
    "leading",
    [
        [system(f"{HEADER}Be brief.")],
        [system(f"{HEADER}\n\nBe brief.")],
        [system(f"{HEADER[:-1]}\nBe brief.")],
        [system(HEADER), system("Be brief.")],
    ],
)
def test_a_billing_header_is_left_out(leading):
    model = Prompter(chat_tokenizer())
    assert model.ids(*leading, user("Hi")) == model.ids(system("Be brief."), user("Hi"))


def test_the_same_words_elsewhere_are_kept():
    text = Prompter(chat_tokenizer()).text(system(f"Explain {HEADER}"), user(HEADER))
    assert text.count(HEADER) == 2
