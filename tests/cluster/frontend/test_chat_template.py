import json

import pytest

from tests.support.prompts import Prompter
from tests.support.tiny import save_byte_tokenizer
from truedraft_cluster.protocol.errors import InvalidRequestError
from truedraft_cluster.protocol.request import Message, NamedTool, Tool, ToolCall
from truedraft_workers.loader.tokenizer import load_tokenizer

HI = [Message("user", "hi")]
PLAIN = "{{ messages[0].content }}"
TOOLS = [Tool("add", "Adds.", '{"type": "object"}', strict=True), Tool("now")]


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    tokenizer = load_tokenizer(save_byte_tokenizer(tmp_path_factory.mktemp("tokenizer")))

    def render(template, messages=HI, tool_format="qwen", **chat):
        tokenizer.chat_template = template
        return Prompter(tokenizer, tool_format).text(*messages, **chat)

    return render


def calling(arguments, role="assistant"):
    return [Message(role, "", tool_calls=[ToolCall("c1", "add", arguments)])]


def test_messages_have_the_keys_that_templates_read_and_no_unset_ones(render):
    messages = [
        Message("developer", "be brief"),
        Message("user", "hi", name="ann"),
        *calling('{"n": 7}'),
        Message("tool", "8", tool_call_id="c1"),
    ]
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": {"n": 7}}}

    assert json.loads(render("{{ messages | tojson }}", messages)) == [
        {"role": "system", "content": "be brief"},
        {"role": "user", "content": "hi", "name": "ann"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "8", "tool_call_id": "c1"},
    ]
    thought = [Message("assistant", "8", reasoning="so.")]
    assert render("{{ messages[0].reasoning_content }}", thought) == "so."
    assert render("{{ messages[0].tool_calls[0].function.arguments }}", calling("")) == "{}"


def test_tools_have_openais_shape_and_are_hidden_if_none_may_be_called(render):
    add = {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}

    assert json.loads(render("{{ tools | tojson }}", tools=TOOLS)) == [
        {"type": "function", "function": add},
        {"type": "function", "function": {"name": "now"}},
    ]
    assert render("{{ tools }}", tools=TOOLS, tool_choice="none") == render("{{ tools }}") == "None"


def test_tools_that_the_model_would_never_see_need_a_forced_call(render):
    for template in ("You cannot add. " + PLAIN, "{{ tools if false }}" + PLAIN):
        with pytest.raises(InvalidRequestError, match=r"never reads tools.*--chat-template"):
            render(template, tools=TOOLS)
    for choice in ("required", "none", NamedTool("add")):
        assert render(PLAIN, tools=TOOLS, tool_choice=choice) == "hi"


def test_of_named_templates_the_one_for_tools_is_judged_and_used(render):
    templates = {"default": PLAIN, "tool_use": "{{ tools | length }}"}
    assert (render(templates), render(templates, tools=TOOLS)) == ("hi", "2")


@pytest.mark.parametrize(
    "template",
    [
        "{{ date }}",
        "{% if date is not defined %}{% set date = 'then' %}{% endif %}{{ date }}",
        "{% macro show() %}{{ date }}{% endmacro %}{{ show() }}",
        "{% for m in messages %}{%- generation %}{{ date }}{% endgeneration -%}{% break %}"
        "{% endfor %}",
    ],
)
def test_a_variable_reaches_a_template_that_reads_it(render, template):
    assert render(template, template_kwargs={"date": "now"}) == "now"


@pytest.mark.parametrize(
    ("kwargs", "cause"),
    [
        ({"chat_template": "{{ 1 }}"}, "cannot set chat_template"),
        ({"messages": []}, "cannot set messages"),
        ({"continue_final_message": True}, "cannot set continue_final_message"),
        ({"add_generation_prompt": False}, "cannot set add_generation_prompt"),
    ],
)
def test_a_variable_that_would_take_the_servers_part_is_refused(render, kwargs, cause):
    template = "{% for m in messages %}{{ m.content }}{% endfor %}{{ add_generation_prompt }}"
    with pytest.raises(InvalidRequestError, match=f"^chat_template_kwargs .*{cause}"):
        render(template, template_kwargs=kwargs)


def test_a_variable_that_the_template_never_reads_is_ignored(render):
    unread = {"enable_thinking": True, "tokenize": True, "self": 1}
    neutral = {"add_generation_prompt": True, "continue_final_message": False}

    assert render(PLAIN, template_kwargs=unread | neutral) == "hi"


def test_documents_reach_a_template_that_reads_them(render):
    assert render("{{ documents[0].text }}", template_kwargs={"documents": [{"text": "a"}]}) == "a"


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (calling("{}", role="user"), "tool_calls, which only the role assistant"),
        ([Message("user", "hi", tool_call_id="c1")], "tool_call_id, which only the role tool"),
        (HI * (2**16 + 1), "messages has 65537 entries"),
        (
            [Message("assistant", "", tool_calls=[ToolCall("c1", "add", "")] * (2**16 + 1))],
            "65537 tool_calls",
        ),
    ],
)
def test_a_bad_message_is_named(render, messages, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        render(PLAIN, messages)


@pytest.mark.parametrize(
    "template",
    [
        "{{ ''.__class__.__mro__ }}",
        "{{ raise_exception.__globals__['__name__'] }}",
        "{{ (messages | attr('__class__')).__name__ }}",
        "{% include 'config.json' %}",
    ],
)
def test_a_template_cannot_reach_out_of_its_sandbox(render, template):
    with pytest.raises(InvalidRequestError, match=r"chat template failed: .*(unsafe|no loader)"):
        render(template)
