"""Every spelling of the reasoning controls, as the template and the replica get it."""

import pytest

from tests.support.chat_models import chat_tokenizer
from tests.support.family_replies import family_tokenizer
from tests.support.prompts import processed
from tests.support.web import CHAT, HI
from truedraft_cluster.api.http.body import read_fields
from truedraft_cluster.api.http.openai_chat import ChatBody

EFFORT, SWITCH, OTHER_SWITCH = "{{ reasoning_effort }}", "{{ enable_thinking }}", "{{ thinking }}"


def kwargs(**variables):
    return {"chat_template_kwargs": variables}


def request_for(tokenizer, body):
    chat, _ = read_fields({"messages": HI, **body}, ChatBody, ChatBody.to_chat)
    return processed(tokenizer, chat, max_tokens=100)


@pytest.mark.parametrize(
    ("template", "body", "prompt", "budget"),
    [
        (EFFORT, {"reasoning_effort": "low"}, "low", None),
        (EFFORT, {"reasoning": {"effort": "high", "summary": "auto"}}, "high", None),
        (EFFORT + SWITCH, {"reasoning": {"summary": "auto"}}, "", None),
        (EFFORT, {"reasoning_effort": "low"} | kwargs(reasoning_effort="high"), "high", None),
        (SWITCH, {"reasoning_effort": "low"}, "True", None),
        (SWITCH, {"reasoning_effort": "none"}, "False", None),
        (SWITCH, {"enable_thinking": False}, "False", None),
        (SWITCH, {"thinking": "off"}, "False", None),
        (SWITCH, {"thinking": {"type": "disabled"}}, "False", None),
        (SWITCH, {"thinking": {"type": "adaptive"}}, "True", None),
        (SWITCH, kwargs(thinking=False), "False", None),
        (SWITCH, kwargs(reasoning_effort="none"), "False", None),
        (OTHER_SWITCH, kwargs(enable_thinking=True), "True", None),
        (SWITCH, {"thinking": {"type": "enabled", "budget_tokens": 9}}, "True", 9),
        (SWITCH, {"reasoning": {"max_tokens": 9}}, "", 9),
        (SWITCH, {"thinking_token_budget": 9, "thinking_budget": 7}, "", 7),
        (SWITCH, kwargs(thinking_budget=9), "", 9),
        (SWITCH, {"reasoning_budget": -1}, "", None),
        (SWITCH, {"reasoning_budget": 100}, "", None),
        ("", {"reasoning_effort": "low"}, "", None),
        ("", {"reasoning_effort": "none"}, "", 0),
        ("", kwargs(enable_thinking=False), "", 0),
    ],
)
def test_a_model_that_reasons_follows_the_request(template, body, prompt, budget):
    source = "{{ messages[0].content }}{# </think> #}" + template
    request = request_for(family_tokenizer("none", template=source), body)
    assert bytes(request.prompt_ids).decode() == "hi" + prompt
    assert (request.budget and request.budget.tokens) == budget


def test_harmony_is_turned_off_by_its_lowest_effort_and_no_budget():
    request = request_for(family_tokenizer("harmony"), {"reasoning_effort": "none"})
    assert b"low" in bytes(id_ for id_ in request.prompt_ids if id_ < 256)
    assert request.budget.tokens == 0


def test_a_model_that_does_not_reason_ignores_a_budget():
    tokenizer, body = (
        chat_tokenizer("llama3"),
        {"thinking": {"type": "enabled", "budget_tokens": 9}},
    )
    assert request_for(tokenizer, body) == request_for(tokenizer, {})


def test_controls_that_disagree_are_refused(web):
    error = web.refusal(CHAT, messages=HI, enable_thinking=False, reasoning_effort="high")
    assert "both on and off" in error["message"]
