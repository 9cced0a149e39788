import copy
import json
from types import SimpleNamespace

import pytest

from tests.support.chat_models import chat_tokenizer
from tests.support.prompts import Prompter
from tests.support.tag_calls import turn
from tests.support.tiny import save_byte_tokenizer
from truedraft_cluster.frontend.chat_template import load_chat_tokenizer
from truedraft_cluster.frontend.deepseek_v4 import ENCODER_FILE, deepseek_v4_template
from truedraft_cluster.protocol.request import Message, Tool, ToolCall
from truedraft_cluster.structured.syntax import DSML
from truedraft_workers.loader.tokenizer import load_tokenizer
from truedraft_workers.utils.startup import SetupError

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

    assert chosen(bare, "deepseek_v4") == deepseek_v4_template()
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


TOOLS_SOURCE = r"""
raise SystemExit("This file must not run.")
TOOLS_TEMPLATE = "It's <{dsml_token}x> {thinking_end_token} %}} {{{{ 1 }}}}\n{tool_schemas}\nEnd.\n"
"""


def with_encoder(folder, source):
    (folder / ENCODER_FILE).parent.mkdir()
    (folder / ENCODER_FILE).write_text(source, encoding="utf-8")
    tokenizer = copy.deepcopy(chat_tokenizer("deepseek-v4"))
    tokenizer.chat_template = deepseek_v4_template(folder)
    return Prompter(tokenizer)


def test_the_wording_for_tools_is_that_of_the_checkpoints_encoder(tmp_path):
    model = with_encoder(tmp_path, TOOLS_SOURCE)
    chat = {"tools": [Tool("f"), Tool("g")]}

    section = f'It\'s <{DSML}x> </think> %}} {{{{ 1 }}}}\n{{"name": "f"}}\n{{"name": "g"}}\nEnd.\n'
    prompt = model.text(Message("system", "S"), Message("user", "Hi"), **chat)
    assert prompt == f"{BEGIN}S\n\n{section}{USER}Hi{ASSISTANT}<think>"
    assert model.added(Message("user", DSML), **chat) == [DSML, "</think>", "<think>"]


@pytest.mark.parametrize(
    ("source", "high"),
    [
        ('REASONING_EFFORT_MAX = ("Most" "—")', ""),
        ('REASONING_EFFORT_PROMPTS: dict = {"low": "", "high": "Much", "max": "Most—"}', "Much"),
    ],
)
def test_each_release_has_its_own_reasoning_efforts(tmp_path, source, high):
    model = with_encoder(tmp_path, TOOLS_SOURCE + source)

    def start(**variables):
        prompt = model.text(Message("user", "Hi"), template_kwargs=variables)
        return prompt.removeprefix(BEGIN).partition(USER)[0]

    starts = [start(reasoning_effort=effort) for effort in ("medium", "high", "xhigh", "max")]
    assert starts == ["", high, "Most—", "Most—"]
    assert start() == start(reasoning_effort="max", thinking=False) == ""


BAD_ENCODERS = {
    "never closed": "(",
    "not those": "",
    "malformed": "TOOLS_TEMPLATE = f()",
    "are not those": TOOLS_SOURCE + "REASONING_EFFORT_MAX = 1",
    "they are not those": TOOLS_SOURCE.replace("End.", "{tool_schemas}"),
    "unknown field 'date'": TOOLS_SOURCE.replace("End.", "{date}"),
    "surrogates": TOOLS_SOURCE.replace("End.", r"\udc00"),
    "too large": f"TOOLS_TEMPLATE = {10**400} + 1j",
    "nested too deep": "-" * 10_000 + "1",
    "more than 262144 bytes": TOOLS_SOURCE + "#" * 2**18,
}


@pytest.mark.parametrize("cause", BAD_ENCODERS)
def test_an_encoder_without_such_prompts_is_refused(tmp_path, cause):
    with pytest.raises(SetupError, match=rf"encoding_dsv4\.py.*{cause}.*--chat-template"):
        with_encoder(tmp_path, BAD_ENCODERS[cause])
