"""What a family's template is given of earlier turns and of the tools."""

import json

import pytest

from tests.support.chat_models import chat_tokenizer
from tests.support.family_replies import NEXT, family_tokenizer
from tests.support.prompts import Prompter, assistant, processed, result, user
from truedraft_cluster.protocol.request import Chat, JsonObject, NamedTool, Tool
from truedraft_cluster.structured.history import History

A, B = '{"k": "a"}', '{"k": true}'
TOOLS = [Tool("weather", "Tells.")]
TURN = [user("Hi"), assistant("Wait.", A, B, reasoning="So."), result("2", "call_1x"), result("1")]


def model_of(family):
    return Prompter(family_tokenizer(family))


def test_harmony_gets_each_call_before_its_result_and_the_reasoning_as_thinking():
    call = "<|start|>assistant to=functions.weather<|channel|>commentary json<|message|>"

    assert model_of("harmony").text(*TURN, tools=[Tool("weather")]) == (
        f"weather: ;<|start|>user<|message|>Hi{NEXT}<|channel|>analysis<|message|>So.\n\nWait."
        f"<|end|>{call}{B}<|call|><|start|>tool<|message|>2<|end|>"
        f"{call}{A}<|call|><|start|>tool<|message|>1{NEXT}"
    )


def test_muse_gets_every_field_of_a_tool():
    [given] = History("", "muse", "").tools([{"function": {"name": "f", "description": "d"}}])
    parameters = {"type": "object", "properties": {}}
    assert given["function"] == {"name": "f", "description": "d", "parameters": parameters}


def test_harmony_gets_a_default_beside_an_enum_as_text():
    properties = {"a": {"enum": [1], "default": None}, "b": {"default": 1}, "c": True}
    tool = {"function": {"name": "f", "parameters": {"properties": properties}}}

    [given] = History("", "harmony", "").tools([tool])

    expected = properties | {"a": {"enum": [1], "default": "null"}}
    assert given["function"]["parameters"] == {"properties": expected}


@pytest.mark.parametrize(
    ("asked", "given"), [("medium", "medium"), ("minimal", "low"), ("xhigh", "high")]
)
def test_harmony_gets_the_nearest_effort_that_it_knows(asked, given):
    tokenizer = family_tokenizer("harmony")
    choice = processed(tokenizer, Chat([user("Hi")], reasoning_effort=asked))
    assert tokenizer.decode(choice.prompt_ids).endswith(f"<|end|>{given}<|start|>assistant")


@pytest.mark.parametrize(
    ("family", "stop"),
    [("harmony", "<|call|>"), ("gemma4", "<|tool_response>"), ("glm4", "<|observation|>")],
)
def test_a_reply_ends_where_the_model_waits_for_results_and_not_between_messages(family, stop):
    tokenizer = family_tokenizer(family)
    choice = processed(tokenizer, Chat([user("Hi")], TOOLS))
    assert choice.stop_token_ids == {tokenizer.convert_tokens_to_ids(stop)}


def test_gemma_gets_the_text_beside_calls_as_a_thought_until_the_turn_is_over():
    model = model_of("gemma4")
    assert "thought\nSo.\n\nWait.<channel|>" in model.text(*TURN, tools=TOOLS)
    text = model.text(*TURN, assistant("Sun."), user("More"), tools=TOOLS)
    assert text.count("Wait.") == 1 and text.endswith("1[assistant]Wait.\n\nSun.[user]More")


def test_glm4_gets_calls_as_metadata_and_results_as_observations():
    assert model_of("glm4").text(*TURN) == (
        f"<|user|>\nHi<|assistant|>\nWait.<|assistant|>weather\n{A}<|assistant|>weather\n{B}"
        "<|observation|>\n2<|observation|>\n1<|assistant|>"
    )


def test_lfm2_gets_calls_as_it_wrote_them_and_typed_markers_stay_text():
    model, marker = model_of("lfm2"), "<|tool_call_end|>"
    calls = f'<|tool_call_start|>[weather(k="a"), weather(k=True)]{marker}'

    assert model.text(*TURN) == f"[user]Hi[assistant]Wait.{calls}[tool]2[tool]1"
    typed = assistant(marker, json.dumps({marker: marker}))
    assert model.added(user(marker), typed, result(marker)) == ["<|tool_call_start|>", marker]


def test_mistral_gets_its_reasoning_back_between_its_tokens():
    model, turns = (
        model_of("mistral"),
        (user("Hi"), assistant("Yes.", reasoning="[THINK]"), user("?")),
    )

    assert "[assistant][THINK][THINK][/THINK]Yes." in model.text(*turns)
    assert model.added(*turns) == ["[THINK]", "[/THINK]"]


@pytest.mark.parametrize(
    ("choice", "constraint", "asks"),
    [
        ("auto", None, "plain sentences"),
        ("auto", JsonObject(), "in the form that you are asked for"),
        ("required", None, "calling one of them"),
        (NamedTool("weather"), JsonObject(), "calling weather"),
    ],
)
def test_the_generic_prompt_asks_for_what_the_grammar_allows(choice, constraint, asks):
    tokenizer = chat_tokenizer("generic")
    request = processed(tokenizer, Chat([user("Hi")], TOOLS, choice), constraint=constraint)
    text = tokenizer.decode(request.prompt_ids)

    assert asks in text and "Tells." in text
    assert ("plain sentences" in text) == (asks == "plain sentences")
