import json
from types import SimpleNamespace

import pytest

from tests.support.chat_models import chat_tokenizer
from tests.support.prompts import Prompter
from tests.support.tag_calls import turn
from tests.support.tiny import save_byte_tokenizer
from truedraft_cluster.frontend.chat_template import built_in_template, load_chat_tokenizer
from truedraft_cluster.protocol.request import Message, Tool, ToolCall
from truedraft_workers.loader.tokenizer import load_tokenizer

BEGIN, END, USER, ASSISTANT = (
    f"<\uff5c{name}\uff5c>"
    for name in ("begin▁of▁sentence", "end▁of▁sentence", "User", "Assistant")
)


def render(*messages, **chat):
    return Prompter(chat_tokenizer("deepseek-v4")).text(*messages, **chat)


def test_it_is_used_only_for_its_family_and_where_there_is_no_other(tmp_path):
    def chosen(folder, model_type, given=None):
        target = SimpleNamespace(folder=folder, config=SimpleNamespace(model_type=model_type))
        return load_chat_tokenizer(target, given).chat_template

    own, bare = save_byte_tokenizer(tmp_path), tmp_path / "bare"
    tokenizer = load_tokenizer(own)
    template, tokenizer.chat_template = tokenizer.chat_template, None
    tokenizer.save_pretrained(bare)

    assert chosen(bare, "deepseek_v4") == built_in_template("deepseek_v4") is not None
    assert chosen(bare, "llama") is None
    assert chosen(own, "deepseek_v4") == template
    assert chosen(bare, "deepseek_v4", "given") == "given"


@pytest.mark.parametrize(
    ("variables", "last"),
    [({}, "<think>"), ({"enable_thinking": False}, "</think>"), ({"thinking": False}, "</think>")],
)
def test_a_plain_chat_drops_earlier_reasoning(variables, last):
    prompt = render(
        Message("system", "Be brief."),
        Message("user", "Hi"),
        Message("assistant", "Yes?", reasoning="So."),
        Message("user", "One"),
        Message("user", "Two"),
        template_kwargs=variables,
    )
    first = f"{BEGIN}Be brief.{USER}Hi{ASSISTANT}</think>Yes?{END}"
    assert prompt == f"{first}{USER}One\n\nTwo{ASSISTANT}{last}"


def test_beside_tools_reasoning_stays_and_results_come_in_the_order_of_their_calls():
    calls = [("f", {"s": "é <b>", "items": [1, "é"]}), ("g", {"b": True})]
    made = [ToolCall(name, name, json.dumps(arguments)) for name, arguments in calls]
    prompt = render(
        Message("user", "Hi"),
        Message("assistant", "Look.", reasoning="So.", tool_calls=made),
        Message("tool", "G", tool_call_id="g"),
        Message("tool", "F", tool_call_id="f"),
        tools=[Tool("f", "Finds.", "{}"), Tool("g")],
    )
    system, turns = prompt.split(USER, 1)
    assert '\n{"name": "f", "description": "Finds.", "parameters": {}}\n{"name": "g"}\n\n' in system
    assert turns == (
        f"Hi{ASSISTANT}<think>So.</think>Look.\n\n{turn('deepseek-v4', *calls)}{END}"
        f"{USER}<tool_result>F</tool_result>\n\n<tool_result>G</tool_result>{ASSISTANT}<think>"
    )
