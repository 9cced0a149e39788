"""The grammars of calls in tags allow what the models write, and only what parses to the schema."""

import json
import random
import re

import jsonschema
import pytest

from tests.support.chat_models import EOS_ID, chat_tokenizer, parse_reply, shape_of, token_pieces
from tests.support.grid import sampled
from tests.support.tag_calls import NEXT, TAG_FORMATS, block, turn
from tests.support.walks import vocabulary, walk
from truedraft_cluster.protocol.errors import InvalidRequestError
from truedraft_cluster.protocol.request import JsonObject, NamedTool, OneOf, Regex, Tool
from truedraft_cluster.structured.grammar import build_grammar
from truedraft_workers.utils.llguidance import new_matcher

SCHEMA = {
    "type": "object",
    "properties": {
        "n": {"$ref": "#/$defs/digit", "description": "A digit"},
        "text": {"type": "string", "minLength": 2, "maxLength": 20},
        "mixed": {"anyOf": [{"type": "string"}, {"$ref": "#/$defs/digit"}, {"type": "null"}]},
        "pick": {"enum": ["a", "a\nb", "", True, [1]]},
        "code": {"type": "string", "pattern": "^[A-Z]{2}$"},
        "list": {"type": "array", "items": {"type": "string", "maxLength": 30}, "maxItems": 2},
        "never": False,
    },
    "required": ["n"],
    "additionalProperties": False,
    "$defs": {"digit": {"type": "integer", "minimum": 5, "maximum": 9}},
}
SCHEMAS = {
    "f": SCHEMA,
    "fg": {"additionalProperties": False},
    "h": {"required": ["k"], "additionalProperties": {"type": "boolean"}},
}
STRICT = [Tool(name, None, json.dumps(schema), strict=True) for name, schema in SCHEMAS.items()]
MODELS = [
    *((name, "added", thinking) for name in TAG_FORMATS[:3] for thinking in (True, False)),
    ("dots", "bytes", None),
    ("deepseek-v4", "special", True),
    ("muse", "special", None),
]
ONE_OF_EACH_FORMAT = [("qwen-xml", "added", False), *MODELS[-3:]]

each_format = pytest.mark.parametrize("tool_format", TAG_FORMATS)
each_model = pytest.mark.parametrize("model", sampled(MODELS, *ONE_OF_EACH_FORMAT), ids=str)


def start(tool_format, markers="added", thinking=False, constraint=None, **request):
    tokenizer = chat_tokenizer(tool_format, markers)
    shape = shape_of(tokenizer, constrained=constraint is not None, thinking=thinking, **request)
    return (
        tokenizer,
        shape,
        new_matcher(vocabulary(tokenizer), build_grammar(constraint, shape).lark),
    )


def written(text, tool_format, **request):
    """The reply, or None if the grammar does not allow it."""
    tokenizer, shape, matcher = start(tool_format, **request)
    assert not matcher.is_error(), matcher.get_error()
    ids = [*tokenizer.encode(text), EOS_ID]
    for id_ in ids:
        if not matcher.compute_logit_bias()[id_]:
            return None
        matcher.consume_token(id_)
    return parse_reply(shape, ids, token_pieces(tokenizer, ids))[0]


def replies(model, walks=8, **request):
    tokenizer, shape, matcher = start(*model, **request)
    lines = block(model[0], n=7, mixed=None, text="ab").split("\n")
    ends = re.findall("</[^>]*>", "".join(lines))
    phrases = [*lines, *ends, *(f"\n{tag}" for tag in (*lines, *ends)), lines[0], lines[0]]
    phrases += ["</think>", "<think>", NEXT, " to=user", " to=f", "<|end|>", "null", *'1"[]}>']
    rng = random.Random(0)
    for _ in range(walks):
        ids = walk(tokenizer, matcher.deep_copy(), rng, phrases)
        yield parse_reply(shape, ids, token_pieces(tokenizer, ids))[0]


def check_calls(reply):
    for name, arguments in reply.calls:
        jsonschema.Draft202012Validator(SCHEMAS[name]).validate(json.loads(arguments))


def called(reply):
    return reply and [(name, json.loads(arguments)) for name, arguments in reply.calls]


@each_format
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_what_the_model_would_write_is_allowed(tool_format, choice):
    ends = re.findall("</[^>]*parameter>", block(tool_format, n=7))
    calls = [
        ("f", {"n": 7, "text": " <é>\n", "mixed": None, "pick": "a\nb", "list": ends}),
        ("fg", {}),
        ("f", {"n": 5, "text": "77", "mixed": 9, "pick": True}),
        ("f", {"n": 5, "mixed": "9 nulls", "pick": [1]}),
        ("h", {"k": True, "kk": False}),
    ]
    reply = written(turn(tool_format, *calls), tool_format, tools=STRICT, tool_choice=choice)
    assert (called(reply), reply.content) == (calls, "")


@pytest.mark.parametrize("tool_format", sampled(TAG_FORMATS, "qwen-xml", "deepseek-v4"))
@pytest.mark.parametrize(
    "call",
    [
        ("f", {}),
        ("f", {"n": 4}),
        ("f", {"n": 7, "text": "a"}),
        ("f", {"n": 7, "text": "a" * 21}),
        ("f", {"n": 7, "mixed": 4}),
        ("f", {"n": 7, "pick": "b"}),
        ("f", {"n": 7, "never": 1}),
        ("f", {"n": 7, "more": 1}),
        ("h", {"k": True, "kk": 1}),
        ("unknown", {}),
    ],
    ids=str,
)
def test_what_breaks_the_schema_is_not(tool_format, call):
    assert written(turn(tool_format, call), tool_format, tools=STRICT) is None


@pytest.mark.parametrize("rule", [{"pattern": "^N"}, {"format": "hostname"}, {"maxLength": 65}])
def test_a_string_that_cannot_be_held_bare_is_written_in_quotes(rule):
    tools = [Tool("f", None, json.dumps({"properties": {"s": {"type": "string"} | rule}}), True)]
    assert called(written(block("dots", s='"NO"'), "dots", tools=tools)) == [("f", {"s": "NO"})]
    assert written(block("dots", s="NO"), "dots", tools=tools) is None


def test_qwen_may_write_the_constants_of_python_that_fit():
    reply = written(block("qwen-xml", n=7, mixed="None", pick="True"), "qwen-xml", tools=STRICT)
    assert called(reply) == [("f", {"n": 7, "mixed": None, "pick": True})]
    assert written(block("qwen-xml", n=7, pick="False"), "qwen-xml", tools=STRICT) is None


@each_format
def test_a_tool_that_is_not_strict_takes_any_arguments_but_only_one_call(tool_format):
    request = {"tools": [Tool("f", parameters=json.dumps(SCHEMA))], "parallel_tool_calls": False}
    call = ("f", {"other": [1], "n": 'not "one'})
    assert called(written(turn(tool_format, call), tool_format, **request)) == [call]
    assert written(turn(tool_format, call, call), tool_format, **request) is None


@pytest.mark.parametrize("identity", [{}, {"$id": "https://example.com/tree"}])
@pytest.mark.parametrize("reference", ["#", "#/$defs/node"])
def test_references_keep_their_meaning(identity, reference):
    node = {"type": "object", "properties": {"n": {"type": "integer"}, "next": {"$ref": reference}}}
    schema = identity | (node if reference == "#" else {"$ref": reference, "$defs": {"node": node}})
    tools = [Tool("f", None, json.dumps(schema), strict=True)]
    arguments = {"next": {"next": {"n": 1}}}
    assert called(written(block("dots", **arguments), "dots", tools=tools)) == [("f", arguments)]
    assert written(block("dots", next={"next": {"n": "1"}}), "dots", tools=tools) is None


@each_model
def test_a_required_or_named_call_is_made(model):
    for reply in replies(model, tools=STRICT, tool_choice="required"):
        check_calls(reply)
        assert reply.calls and reply.content == ""
    for reply in replies(model, tools=STRICT, tool_choice=NamedTool("f"), constraint=JsonObject()):
        check_calls(reply)
        assert ([name for name, _ in reply.calls], reply.content) == (["f"], "")


@each_model
@pytest.mark.parametrize("parallel", [True, False])
def test_calls_among_free_text_are_strict(model, parallel):
    counts = set()
    for reply in replies(model, walks=12, tools=STRICT, parallel_tool_calls=parallel):
        check_calls(reply)
        counts.add(len(reply.calls))
    assert max(counts) >= 1 if parallel else max(counts) == 1


@each_format
def test_strict_tools_leave_text_free(tool_format):
    header = " to=user<|message|>" if tool_format == "muse" else ""
    reply = written(f"{header}1 < 2 </b>\n", tool_format, tools=STRICT)
    assert (reply.calls, reply.content) == ([], "1 < 2 </b>\n")


@each_model
def test_beside_a_constraint_a_reply_is_calls_or_the_answer(model):
    choices = [" yes", "\n\nno", "", "<|eom|>", "to=self"]
    for tools in ((), STRICT):
        for reply in replies(model, tools=tools, constraint=OneOf(choices)):
            check_calls(reply)
            assert reply.content in ([""] if reply.calls else choices)


def test_muse_reasons_freely_and_addresses_the_tool_that_it_calls():
    thought = f" to=self<|message|>So.{NEXT}"
    reply = written(f"{thought} to=user<|message|>42", "muse", constraint=Regex(r"\d+"))
    assert (reply.reasoning, reply.content) == ("So.", "42")
    assert written(f"{thought} to=user<|message|>no", "muse", constraint=Regex(r"\d+")) is None
    text = f"{thought} to=user<|message|>Look.{NEXT}{turn('muse', ('fg', {}))}"
    reply = written(text, "muse", tools=STRICT)
    assert (reply.reasoning, reply.content, reply.calls) == ("So.", "Look.", [("fg", "{}")])
    assert written(text.replace("to=fg", "to=f"), "muse", tools=STRICT) is None
    with pytest.raises(InvalidRequestError, match=r"has no <\|start\|>"):
        start("muse", "bytes", constraint=JsonObject())


def test_all_but_the_values_is_forced():
    _, _, matcher = start("dots", "bytes", tools=STRICT, tool_choice=NamedTool("f"))
    assert matcher.compute_ff_bytes().decode() == block("dots", n=7).split("7")[0]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": {"a": {"$ref": "#anchor"}}}, "ref to nothing"),
        ({"properties": {"a>b": {}}}, "cannot write in a tag"),
        (
            {"properties": {f"p{n}": {"$ref": "#"} for n in range(1000)}},
            "too large for this model's tool format",
        ),
    ],
)
def test_a_schema_that_tags_cannot_enforce_is_refused_only_where_it_must_hold(schema, cause):
    tools = [Tool("f", parameters=json.dumps(schema))]
    with pytest.raises(InvalidRequestError, match=cause):
        start("qwen-xml", tools=tools, tool_choice="required")
    reply = written(block("qwen-xml"), "qwen-xml", tools=tools, parallel_tool_calls=False)
    assert called(reply) == [("f", {})]


def test_json_that_the_grammar_allowed_is_passed_on_as_it_was_written():
    tools = [Tool("f", None, '{"properties": {"a": {"type": "array"}}}', strict=True)]
    reply = written(block("dots", a="[1e999]"), "dots", tools=tools)
    assert reply.calls == [("f", '{"a": [1e999]}')]
