"""Every ordinary conversation is served, whatever the template's rules, and none of it is lost."""

import json
import re
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from tests.support.chat_models import TEMPLATES, chat_tokenizer
from tests.support.prompts import Prompter, assistant, published, result, system, user
from tests.support.vocabularies import PUBLISHED
from truedraft_cluster.protocol.request import Message, Tool

PARIS = '{"city": "Paris"}'
TOOLS = {"tools": [Tool("weather")], "tool_choice": "required"}
CALLS = (
    "{% for c in m.tool_calls %}({{ c.function.name }}"
    "{% for k, v in c.function.arguments | items %} {{ k }}={{ v }}{% endfor %}){% endfor %}"
)
NO_USER = "not messages | selectattr('role', 'eq', 'user') | list"
LATE_SYSTEM = "m.role == 'system' and not loop.first"


def template(*refusals, turn="{{ m.content }}" + CALLS, shown="true"):
    checks = "".join(
        f"{{% if {refusal} %}}{{{{ raise_exception('refused') }}}}{{% endif %}}"
        for refusal in refusals
    )
    body = f"{{% if {shown} %}}[{{{{ m.role }}}}]{turn};{{% endif %}}"
    return f"{{% for m in messages %}}{checks}{body}{{% endfor %}}[assistant]"


RULES = {
    "anything": template(),
    # As Qwen3.5's.
    "system first": template(LATE_SYSTEM, NO_USER),
    # As Gemma 2's.
    "no system": template(
        "m.role != ['user', 'assistant'][loop.index0 % 2]", turn="{{ m.content }}"
    ),
    # As Llama 2's.
    "alternating": template(
        LATE_SYSTEM,
        "m.role != 'system' and m.role != "
        "['user', 'assistant'][(loop.index0 - (messages[0].role == 'system')) % 2]",
        turn="{{ m.content }}",
        shown="m.role != 'system' or not loop.last",
    ),
    # As Llama 3's.
    "one call": template(
        "m.tool_calls | length > 1", turn="{{ m.content if not m.tool_calls }}" + CALLS
    ),
    # As Mistral's.
    "short ids": template(
        LATE_SYSTEM,
        "m.tool_calls and m.tool_calls[0].id | length != 9",
        "m.role == 'user' and not loop.first and loop.previtem.role in ['user', 'tool']",
        "m.role == 'assistant' and not (m.content or m.tool_calls)",
    ),
    "text arguments": template(
        turn="{{ m.content }}"
        "{% for c in m.tool_calls %}({{ '' + c.function.arguments }}){% endfor %}"
    ),
    "parts": template(turn="{% for part in m.content %}{{ part.text }}{% endfor %}"),
    "results follow calls": template(
        shown="m.role != 'tool' or m.tool_call_id in "
        "messages | map(attribute='tool_calls', default=[]) | sum(start=[]) | map(attribute='id')"
    ),
    "ends with user": template("loop.last and m.role != 'user'"),
    "named results": template(turn="{{ m.content + m.name if m.role == 'tool' else m.content }}"),
    "silent": template(turn="{{ m.content }}", shown="m.role in ['user', 'assistant']"),
}


@cache
def model_of(name, tool_format="none"):
    if name in PUBLISHED:
        return published(name)
    if name in TEMPLATES:
        return Prompter(chat_tokenizer(name))
    backend = Tokenizer.from_str(chat_tokenizer("none").backend_tokenizer.to_str())
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=RULES[name])
    return Prompter(tokenizer, tool_format)


@pytest.mark.parametrize(
    ("rules", "messages", "text"),
    [
        (
            "system first",
            [system("a"), Message("developer", "b"), user("c")],
            "[system]a\n\nb;[user]c;",
        ),
        (
            "system first",
            [system("a"), user("b"), assistant("c"), system("d"), user("e")],
            "[system]a;[user]b;[assistant]c;[user]d;[user]e;",
        ),
        ("system first", [system("a")], "[system]a;[user];"),
        ("system first", [assistant("a"), user("b")], "[assistant]a;[user]b;"),
        ("no system", [system("a"), user("b"), user("c")], "[user]a\n\nb\n\nc;"),
        ("alternating", [assistant("a"), user("b")], "[user];[assistant]a;[user]b;"),
        (
            "alternating",
            [system("s"), user("a"), assistant("", PARIS), result("b")],
            f'[system]s;[user]a;[assistant]{{"name": "weather", "parameters": {PARIS}}};'
            "[user]Tool result:\nb;",
        ),
        (
            "one call",
            [user("a"), assistant("", PARIS), result("b")],
            "[user]a;[assistant](weather city=Paris);[tool]b;",
        ),
        (
            "short ids",
            [user("a"), assistant("", PARIS), result("b"), user("c")],
            "[user]a;[assistant](weather city=Paris);[tool]b;[assistant] ;[user]c;",
        ),
        ("text arguments", [user("a"), assistant("", PARIS)], f"[user]a;[assistant]({PARIS});"),
        (
            "anything",
            [assistant(""), system("a"), system("b"), result("c"), user(""), user("d")],
            "[assistant];[system]a;[system]b;[tool]c;[user];[user]d;",
        ),
        ("anything", [user("")], "[user];"),
    ],
)
def test_a_conversation_is_folded_no_more_than_its_template_needs(rules, messages, text):
    assert model_of(rules).text(*messages) == text + "[assistant]"


KINDS = {
    "system": lambda word: system(word),
    "user": lambda word: user(word),
    "assistant": lambda word: assistant(word),
    "nothing": lambda word: assistant(""),
    "call": lambda word: assistant("", json.dumps({"city": word})),
    "calls": lambda word: assistant(f"{word}a", *(json.dumps({"k": word + x}) for x in "bc")),
    "result": lambda word: result(word),
    "stray result": lambda word: result(word, "other"),
}


@pytest.mark.parametrize("name", [*RULES, *PUBLISHED])
@given(kinds=st.lists(st.sampled_from(list(KINDS)), min_size=1, max_size=7))
def test_nothing_is_lost_and_a_new_message_leaves_the_earlier_ones_as_they_were(name, kinds):
    model, messages, earlier = model_of(name), [], ""
    for index, kind in enumerate(kinds):
        messages.append(KINDS[kind](f"word{index}"))

        text = model.text(*messages, **TOOLS)

        words = list(re.finditer(r"word\d\w?", text))
        assert [word[0] for word in words] == re.findall(r"word\d\w?", repr(messages))
        assert text.startswith(earlier)
        earlier = text[: words[-1].end()] if words else ""


@pytest.mark.parametrize("name", RULES)
def test_the_generic_format_shows_tools_calls_and_results_under_any_rules(name):
    turns = system("Be brief."), user("Hi"), assistant("", PARIS), result("Sun.")

    text = model_of(name, "generic").text(*turns, tools=[Tool("weather", "Tells it.")])

    call = f'<tool_call>\n{{"name": "weather", "arguments": {PARIS}}}\n</tool_call>'
    parts = "Be brief.", '{"name": "weather", "description": "Tells it."}', "Hi", call, "Sun."
    assert re.search(".*".join(map(re.escape, parts)), text, re.DOTALL)


def test_a_system_message_in_mid_conversation_keeps_the_earlier_tokens():
    for name in ("system first", "alternating", "smollm3"):
        model, start = model_of(name), [system("Be brief."), user("Hi")]
        first = model.ids(*start)

        later = *start, assistant("Yes?"), system("Speak French."), user("Go on.")

        assert model.ids(*later)[: len(first)] == first
        assert "Speak French." in model.text(*later)


def test_calls_that_the_template_leaves_out_are_written_as_the_model_writes_them():
    model = published("smollm3")
    written = f'Wait.\n<tool_call>\n{{"name": "weather", "arguments": {PARIS}}}\n</tool_call>'

    ids = model.ids(user("Hi"), assistant("Wait.", PARIS), result("Sun."))

    assert ids == model.unguarded(user("Hi"), assistant(written), result("Sun."))


@pytest.mark.parametrize("name", [*TEMPLATES, *PUBLISHED, "short ids", "text arguments"])
def test_whatever_the_server_has_emitted_is_history(name):
    model = model_of(name)
    broken = '{"city": "Pari', '["Pari"]', '"Pari"', "Pari", '{"Pari": NaN}', "[" * 99 + "Pari"
    for arguments in (*broken, "", " \n", "{", "null"):
        for id_ in ("call_1", "", "é \n"):
            turn = assistant("", arguments, id_=id_), result("Sun.", id_)

            text = model.text(user("Hi"), *turn, **TOOLS)

            assert "Sun." in text and ("Pari" in text) == (arguments in broken)
    for empty in (assistant(""), assistant("", reasoning="So"), assistant("<think>So")):
        assert "Go on." in model.text(user("Hi"), empty, user("Go on."))
