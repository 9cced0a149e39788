import copy

import pytest

from tests.support.chat_models import MARKER_KINDS, chat_tokenizer, shape_of
from truedraft_cluster.protocol.errors import InvalidRequestError
from truedraft_cluster.protocol.limits import MAX_GRAMMAR_CHARACTERS, MAX_TOOLS
from truedraft_cluster.protocol.request import NamedTool, Tool
from truedraft_cluster.structured.detect import detect_formats


@pytest.mark.parametrize("markers", MARKER_KINDS)
@pytest.mark.parametrize(
    ("tool", "reasoning"),
    [
        *((tool, "think") for tool in ("qwen", "qwen-xml", "deepseek-v4", "dots")),
        ("muse", "muse"),
        ("llama3", "none"),
        *((tool, "none") for tool in ("granite", "mistral", "mistral-args")),
        ("generic", "none"),
    ],
)
def test_formats_are_detected_unless_they_are_given(markers, tool, reasoning):
    tokenizer = chat_tokenizer(tool, markers)
    formats = detect_formats(tokenizer, "auto", "auto")
    assert (formats.tool, formats.reasoning) == (tool, reasoning)
    formats = detect_formats(tokenizer, "llama3", "think")
    assert (formats.tool, formats.reasoning) == ("llama3", "think")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (None, "none"),
        ("{{ tools }} ipython", "llama3"),
        ("<tool_call>", "generic"),
        ("{{ tools }}<tool_call><function=", "generic"),
        ("{{ tools }}<tool_call><arg_key>", "generic"),
        ("<\uff5cDSML\uff5cfunction_calls> {{ message.tool_calls }}", "generic"),
        ({"default": "", "tool_use": "{{ tools }}<tool_call>"}, "qwen"),
    ],
)
def test_other_templates(template, expected):
    tokenizer = copy.deepcopy(chat_tokenizer("none"))
    tokenizer.chat_template = template
    assert detect_formats(tokenizer, "auto", "auto").tool == expected


def test_a_special_call_marker_is_shown_only_while_tools_are_in_use():
    tokenizer = chat_tokenizer("llama3", "special")
    tag = tokenizer.convert_tokens_to_ids("<|python_tag|>")
    assert shape_of(tokenizer, tools=[Tool("f")]).shown_special_ids == {tag}
    for shape in shape_of(tokenizer), shape_of(tokenizer, tools=[Tool("f")], tool_choice="none"):
        assert not shape.shown_special_ids and not shape.parsed


@pytest.mark.parametrize(
    ("tools", "choice", "cause"),
    [
        ([], "required", "no tools"),
        ([Tool("f")], NamedTool("g"), "'g', which is not one of the tools"),
        ([Tool("f")], "auto", "--tool-format none"),
        ([Tool("f"), Tool("f")], "none", r"tools\[1\] repeats"),
        ([Tool("")], "required", "a name is"),
        ([Tool('a"b')], "required", "a name is"),
        ([Tool("f", parameters="{")], "required", "tool f is not valid JSON"),
        ([Tool("f", parameters="[]")], "required", "must be a JSON object"),
        ([Tool("f", parameters='{"type": "string"}')], "required", "type must be object"),
        ([Tool("f")] * (MAX_TOOLS + 1), "required", f"limit is {MAX_TOOLS}"),
        ([Tool("f", "a" * MAX_GRAMMAR_CHARACTERS)], "required", "characters, and the limit"),
    ],
)
def test_bad_tools_are_refused(tools, choice, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        shape_of(chat_tokenizer("none"), "none", tools=tools, tool_choice=choice)
