"""Replies from a real coordinator and rank, with markers inside accepted blocks."""

import json
import logging
from collections import defaultdict

import pytest

from tests.support.chat_models import EOS_ID, chat_tokenizer, save_chat_model
from tests.support.grid import sampled
from tests.support.inprocess import inprocess_server
from tests.support.oracle import OracleDrafter

WIDTH = 16
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
THINK_END = chat_tokenizer().convert_tokens_to_ids("</think>")
SEVEN = {"type": "object", "properties": {"n": {"const": 7}}, "required": ["n"]}
SEVEN["additionalProperties"] = False


class FenceDrafter(OracleDrafter):
    def mistakes(self, token):
        return [ord("`")]


@pytest.fixture(scope="module", params=sampled(["added", "special"], "special"))
def served(request, tmp_path_factory):
    folder = save_chat_model(tmp_path_factory.mktemp("chat"), "qwen", request.param)
    with inprocess_server(folder, folder, width=WIDTH) as served:
        yield served


def ask(served, **options):
    messages = [{"role": "user", "content": "Hi"}]
    return list(served.client.stream(messages=messages, **{"seed": 0, "max_tokens": 60} | options))


def essence(chunks):
    reply = chunks[-1].completion
    fields = ("token_ids", "text", "content", "reasoning", "reasoning_tokens", "tool_calls")
    return [getattr(reply, name) for name in (*fields, "finish_reason")]


def speculate(served, drafter=OracleDrafter, is_wrong=lambda _: False, width=WIDTH, **options):
    """The chunks of a speculated reply, which must equal the plain one."""
    plain = ask(served, width=0, **options)
    reply = plain[-1].completion
    sequences = defaultdict(lambda: (*reply.prompt_token_ids, *reply.token_ids))
    served.ranks.use_drafter(lambda: drafter(sequences, is_wrong))
    chunks = ask(served, width=width, **options)
    assert essence(chunks) == essence(plain)
    return chunks


def brief_thought(served, **options):
    """Options under which the model thinks for a few tokens."""
    bias = dict.fromkeys([*b"so.", THINK_END], 100)
    for seed in range(50):
        tried = {"seed": seed, "temperature": 2, "logit_bias": bias, **THINKING, **options}
        if 3 <= ask(served, width=0, **tried)[-1].completion.reasoning_tokens <= 8:
            return tried
    pytest.fail("no seed gives a brief thought")


def test_an_end_inside_open_reasoning_counts_only_returned_tokens(served):
    bias = {EOS_ID: 100, ord("a"): 50}
    chunks = speculate(served, width=7, min_tokens=2, logit_bias=bias, **THINKING)
    reply = chunks[-1].completion
    assert [len(chunk.token_ids) for chunk in chunks] == [1, 2]
    assert (reply.reasoning, reply.content, reply.reasoning_tokens) == ("aa", "", 3)


def test_a_block_that_crosses_the_end_of_reasoning_keeps_both_sides(served):
    _, block = speculate(served, **brief_thought(served, regex="Hi"))
    assert block.reasoning and set(block.reasoning) <= set("so.")
    assert block.content == "Hi"


def test_the_schema_starts_in_the_block_in_which_reasoning_ends(served):
    chunks = speculate(served, **brief_thought(served, json_schema=SEVEN))
    assert chunks[1].reasoning and chunks[1].content.startswith('{"n"')
    assert chunks[-1].completion.content == '{"n": 7}'


def test_two_calls_are_the_same_at_every_width(served):
    call = '<tool_call>\n{"name": "f", "arguments": {"n": 7}}\n</tool_call>'
    options = {
        "tools": [{"type": "function", "function": {"name": "f", "parameters": SEVEN}}],
        "tool_choice": "required",
        "chat_template_kwargs": {"enable_thinking": False},
        "logit_bias": {EOS_ID: -100},
        "max_tokens": len(chat_tokenizer().encode(f"{call}\n{call}")),
    }
    plain = ask(served, width=0, **options)
    assert [json.loads(c.arguments) for c in plain[-1].completion.tool_calls] == [{"n": 7}] * 2
    for width in (1, 2, 3, 7, WIDTH):
        assert essence(speculate(served, width=width, **options)) == essence(plain)


def test_a_forbidden_draft_is_an_ordinary_rejection(served, caplog):
    options = {"json_object": True, "chat_template_kwargs": {"enable_thinking": False}}
    bias = {ord("`"): -100, ord("}"): 100, ord('"'): -100}
    chunks = speculate(served, FenceDrafter, lambda _: True, logit_bias=bias, **options)
    assert chunks[-1].completion.content == "{}"
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
