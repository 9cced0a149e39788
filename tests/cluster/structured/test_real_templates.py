"""The published chat templates that llama.cpp keeps are the oracle for each format."""

import json
import os
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path

import pytest

from benchmarks.peers.common import Folder
from tests.support.chat_models import EOS_ID, parse_reply, token_pieces
from tests.support.family_replies import family_tokenizer
from tests.support.prompts import Prompter, agent_turns, assistant, processed, result, system, user
from tests.support.walks import vocabulary
from truedraft_cluster.protocol.request import Chat, Tool
from truedraft_cluster.structured.detect import detect_formats
from truedraft_cluster.structured.grammar import build_grammar
from truedraft_cluster.structured.reply_parser import reply_shape
from truedraft_workers.utils.llguidance import new_matcher

pytestmark = pytest.mark.full

# The tokens, the tool and reasoning formats, and what ends a reply that has calls.
MODELS = {
    "openai-gpt-oss-120b": ("harmony", "harmony", "harmony", "<|call|>"),
    "google-gemma-4-31B-it": ("gemma4", "gemma4", "gemma4", "<|tool_response>"),
    "google-gemma-2-2b-it": ("none", "generic", "none", "<end_of_turn>"),
    "GLM-4.6": ("glm4.5", "glm4.5", "think", "<|observation|>"),
    "GLM-4.7-Flash": ("glm4.7", "glm4.7", "think", "<|observation|>"),
    "LFM2-8B-A1B": ("lfm2", "lfm2", "none", "<|im_end|>"),
    "LFM2.5-Instruct": ("lfm2", "lfm2", "think", "<|im_end|>"),
    "LFM2.5-8B-A1B": ("lfm2", "lfm2", "think", "<|im_end|>"),
    "LFM2.5-VL": ("lfm2", "lfm2", "think", "<|im_end|>"),
    "LFM3": ("none", "qwen-xml", "think", "<|im_end|>"),
    "Qwen-Qwen3-0.6B": ("none", "qwen", "think", "<|im_end|>"),
    "Qwen3-Coder": ("none", "qwen-xml", "none", "<|im_end|>"),
    "Qwen3.5-4B": ("none", "qwen-xml", "think", "<|im_end|>"),
    "ibm-granite-granite-3.3-2B-Instruct": ("granite", "granite", "granite", "<|end_of_text|>"),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("mistral", "mistral-args", "mistral", "<|eos|>"),
}
ARGUMENTS = {"city": "7 Oslo", "days": 2, "hot": True, "more": {"at": [1.5, "é"], "by": "car"}}
PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "integer", "enum": [1, 2], "default": 1},
    "hot": {"type": "boolean"},
    "more": {"type": "object"},
}
TOOL = Tool("weather", None, json.dumps({"type": "object", "properties": PROPERTIES}))
HERMES = "NousResearch-Hermes-3-Llama-3.1-8B-tool_use"
CALL = json.dumps(ARGUMENTS)

each_model = pytest.mark.parametrize("name", MODELS)


@cache
def model_of(name):
    if "TRUEDRAFT_PEERS" not in os.environ:
        pytest.skip("TRUEDRAFT_PEERS names no folder with llama.cpp")
    sources = Folder(Path(os.environ["TRUEDRAFT_PEERS"])).llama
    [path] = sources.glob(f"*/vendor/llama.cpp/models/templates/{name}.jinja")
    return Prompter(family_tokenizer(MODELS.get(name, ["none"])[0], "special", path.read_text()))


@each_model
def test_the_formats_are_detected(name):
    formats = detect_formats(model_of(name).tokenizer, "auto", "auto")
    assert (formats.tool, formats.reasoning) == MODELS[name][1:3]


@each_model
@pytest.mark.parametrize("strict", [False, True])
def test_what_the_template_writes_of_a_call_is_parsed_and_allowed(name, strict):
    model, (_, tool_format, reasoning_format, end) = model_of(name), MODELS[name]
    tokenizer = model.tokenizer
    chat = Chat(
        [user("Hi")], [replace(TOOL, strict=strict)], template_kwargs={"enable_thinking": True}
    )
    fields = {"tools": chat.tools, "template_kwargs": chat.template_kwargs}
    prompt = model.encoder.encode(chat)
    shows_thought = reasoning_format not in ("none", "granite") and name != "LFM2.5-Instruct"
    thought = "So." * shows_thought
    later = model.text(user("Hi"), assistant("", CALL, reasoning=thought), result("Sun"), **fields)
    assert later.startswith(prompt.rendered)
    ids = [*tokenizer.encode(later[len(prompt.rendered) :].partition(end)[0]), EOS_ID]

    formats = detect_formats(tokenizer, "auto", "auto")
    shape = reply_shape(formats, chat, prompt.rendered, prompt.ids, False)
    reply, _ = parse_reply(shape, ids, token_pieces(tokenizer, ids))

    assert [(name, json.loads(text)) for name, text in reply.calls] == [("weather", ARGUMENTS)]
    assert (reply.reasoning, reply.content) == (thought, "")
    # A grammar has only double quotes, and the newer templates of LFM2 write single ones.
    if strict and not (tool_format == "lfm2" and "city='" in later):
        matcher = new_matcher(vocabulary(tokenizer), build_grammar(None, shape).lark)
        assert matcher.validate_tokens(ids) == len(ids), tokenizer.decode(ids)


@each_model
def test_all_of_a_turn_is_shown_and_the_model_speaks_next(name):
    model = model_of(name)
    calls = assistant("w4", '{"city": "w5"}', '{"city": "w6"}', reasoning="So.")
    turns = [system("w0"), user("w1"), assistant("w2"), user("w3"), calls]
    text = model.text(*turns, result("w7"), result("w8", "call_1x"), tools=[TOOL])

    assert all(text.count(f"w{n}") == 1 for n in range(9)), text
    assert ("Tool result" in text) == (MODELS[name][1] == "generic")
    ending = model.text(user("Hi"), assistant("", CALL), result("w8"), tools=[TOOL])
    assert text.partition("w8")[2] == ending.partition("w8")[2]


@pytest.mark.parametrize("name", [*MODELS, "muse-glimmer", HERMES])
def test_a_tool_needs_only_a_name(name):
    assert "weather" in model_of(name).text(user("Hi"), tools=[Tool("weather")])


@each_model
def test_an_agents_next_prompt_departs_just_after_a_branch_point(name):
    tokenizer = model_of(name).tokenizer
    requests = [processed(tokenizer, Chat(messages, [TOOL])) for messages in agent_turns()]
    for earlier, later in pairwise(requests):
        pairs = enumerate(zip(earlier.prompt_ids, later.prompt_ids, strict=False))
        shared = next((at for at, (a, b) in pairs if a != b), len(earlier.prompt_ids))
        assert any(0 <= shared - point <= 8 for point in earlier.branch_points)


@each_model
def test_reasoning_can_be_turned_off(name):
    off, on = (
        processed(model_of(name).tokenizer, Chat([user("Hi")], reasoning_effort=effort))
        for effort in ("none", "low")
    )
    assert off.prompt_ids != on.prompt_ids or off.budget or not on.reasoning


@each_model
def test_a_message_is_continued_as_transformers_does_it(name):
    model = model_of(name)
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well, "}]
    text = model.tokenizer.apply_chat_template(turns, tokenize=False, continue_final_message=True)
    assert model.text(user("Hi"), assistant("Well, "), continue_final_message=True) == text
