"""The same families' grammars allow what the models write, and only what parses to the schema."""

import json
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from tests.support.chat_models import EOS_ID, parse_reply, shape_of, token_pieces
from tests.support.family_replies import CALL_FORMATS, EOS, NEXT, Q, family_tokenizer, scraps, turn
from tests.support.grid import sampled
from tests.support.walks import vocabulary, walk
from truedraft_cluster.protocol.errors import InvalidRequestError
from truedraft_cluster.protocol.request import JsonObject, NamedTool, OneOf, Regex, Tool
from truedraft_cluster.structured.grammar import build_grammar
from truedraft_workers.utils.llguidance import new_matcher

DIGIT = {"type": "integer", "minimum": 5, "maximum": 9}
SHORT = {"type": "string", "maxLength": 20}


def closed(*required, **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


SCHEMAS = {
    "f": closed(
        "n",
        code={"type": "string", "pattern": "^[A-Z]{2}$"},
        list={"type": "array", "items": SHORT, "minItems": 1, "maxItems": 2},
        mixed={"anyOf": [SHORT, DIGIT, {"type": "null"}]},
        n=DIGIT,
        never=False,
        pick={"enum": ["a", "a\nb", "", True, [1], {"k": "v"}]},
        text=SHORT | {"minLength": 2},
        tree={"$ref": "#/$defs/tree"},
    )
    | {"$defs": {"tree": closed(inner={"$ref": "#/$defs/tree"}, **{"k:": DIGIT})}},
    "fg": {"additionalProperties": False},
    "h": {"required": ["k"], "additionalProperties": {"type": "boolean"}, "maxProperties": 3},
    "u": closed(
        "v",
        v={
            "anyOf": [
                closed("a", "b", a=DIGIT, b=SHORT),
                closed("a", a={"type": "number", "maximum": 5, "minimum": 0, "multipleOf": 0.5}),
                {"type": "array", "prefixItems": [DIGIT, SHORT], "items": False, "minItems": 1},
                {"type": "array", "prefixItems": [SHORT], "items": DIGIT, "maxItems": 3},
            ]
        },
        w={"patternProperties": {"^x[a-c]$": DIGIT}, "minProperties": 1, "type": "object"},
    ),
}
SCHEMAS = json.loads(json.dumps(SCHEMAS))
STRICT = [Tool(name, "", json.dumps(schema), strict=True) for name, schema in SCHEMAS.items()]
MODELS = [(family, "special") for family in CALL_FORMATS]
OTHER_MODELS = [(family, markers) for family in CALL_FORMATS[3:] for markers in ("bytes", "added")]
OTHER_MODELS += [(family, "added") for family in CALL_FORMATS[:3]]
THOUGHTS = {
    "harmony": f"<|channel|>analysis<|message|>So.{NEXT}",
    "gemma4": "<|channel>thought\nSo.<channel|>",
    "glm4.5": "\n<think>So.</think>\n\n",
    "mistral": "[THINK]So.[/THINK]",
}

each_format = pytest.mark.parametrize("family", CALL_FORMATS)
SAMPLE = [model for model in MODELS if model[0] != "glm4.7"]
each_model = pytest.mark.parametrize("model", sampled(MODELS + OTHER_MODELS, *SAMPLE), ids=str)


def start(family, markers="special", constraint=None, **request):
    tokenizer = family_tokenizer(family, markers)
    given = family if family in CALL_FORMATS else "auto"
    shape = shape_of(tokenizer, given, constrained=constraint is not None, **request)
    matcher = new_matcher(vocabulary(tokenizer), build_grammar(constraint, shape).lark)
    assert not matcher.is_error(), matcher.get_error()
    return tokenizer, shape, matcher


def written(text, *model, **request):
    """The reply, or None if the grammar does not allow it."""
    tokenizer, shape, matcher = start(*model, **request)
    ids = [*tokenizer.encode(text), EOS_ID]
    for id_ in ids:
        if not matcher.compute_logit_bias()[id_]:
            return None
        matcher.consume_token(id_)
    return parse_reply(shape, ids, token_pieces(tokenizer, ids))[0]


def replies(model, walks=10, **request):
    tokenizer, shape, matcher = start(*model, **request)
    call = turn(model[0], ("f", {"mixed": None, "n": 7, "text": "ab"}), text="a")
    phrases = [
        *scraps(call) * 2,
        turn(model[0], ("f", {"n": 7})),
        *scraps("".join(THOUGHTS.values())),
    ]
    phrases += [EOS, "final", "f\n{", "null", "None", *'1"[]}>):=\\']
    rng = random.Random(0)
    for _ in range(walks):
        ids = walk(tokenizer, matcher.deep_copy(), rng, phrases)
        reply = parse_reply(shape, ids, token_pieces(tokenizer, ids))[0]
        for name, arguments in called(reply):
            jsonschema.Draft202012Validator(SCHEMAS[name]).validate(arguments)
        yield reply


def called(reply):
    return reply and [(name, json.loads(arguments)) for name, arguments in reply.calls]


@each_format
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_what_the_model_would_write_is_allowed(family, choice):
    calls = [
        ("f", {"list": ["é"], "mixed": None, "n": 7, "pick": "a\nb", "text": ' <é>"\\\n'}),
        ("fg", {}),
        ("f", {"mixed": 9, "n": 5, "pick": True, "text": "77", "tree": {"inner": {"inner": {}}}}),
        ("f", {"mixed": "9 nulls", "n": 5, "pick": {"k": "v"}}),
        ("h", {"k": True, "kk": False}),
        ("u", {"v": {"a": 5, "b": ""}, "w": {"xa": 5, "xb": 6}}),
        ("u", {"v": {"a": 0.5}}),
        ("u", {"v": ["a", 5, 6]}),
    ]
    text = "Look." * (choice == "auto")
    # gpt-oss makes one call in a reply.
    for some in [[call] for call in calls] if family == "harmony" else [calls]:
        reply = written(turn(family, *some, text=text), family, tools=STRICT, tool_choice=choice)
        assert (called(reply), reply.content) == (some, text)


@pytest.mark.parametrize("family", sampled(CALL_FORMATS, "gemma4", "glm4.7", "lfm2"))
def test_what_breaks_the_schema_is_not(family):
    for call in [
        *(("f", {"n": 7} | more) for more in ({"text": "a"}, {"pick": "b"}, {"never": 1})),
        *(("f", more | {"n": 7}) for more in ({"list": []}, {"list": [*"abc"]}, {"code": "a"})),
        *(("u", {"v": value}) for value in ({"a": 6}, [5, "a", 5], ["a", 5, 5, 5], {})),
        *(("f", {}), ("f", {"n": 4}), ("fg", {"n": 7}), ("unknown", {})),
        ("h", dict.fromkeys("klmn", True)),
    ]:
        request = {"tools": STRICT, "tool_choice": "required"}
        assert written(turn(family, call), family, **request) is None, call


@each_format
def test_a_tool_that_is_not_strict_takes_any_arguments_but_only_one_call(family):
    request = {"tools": [Tool("f", "")], "parallel_tool_calls": False}
    call = ("f", {"n": 'not "one', "other": [1, {"k": None}]})
    assert called(written(turn(family, call), family, **request)) == [call]
    assert written(turn(family, call, call), family, **request) is None


@each_model
def test_a_required_or_named_call_is_made(model):
    for reply in replies(model, walks=16, tools=STRICT, tool_choice="required"):
        assert reply.calls and reply.content == ""
    for reply in replies(
        model, 4, tools=STRICT, tool_choice=NamedTool("f"), constraint=JsonObject()
    ):
        assert ([name for name, _ in reply.calls], reply.content) == (["f"], "")


@each_model
@pytest.mark.parametrize("parallel", sampled([True, False], False))
def test_calls_among_free_text_are_strict(model, parallel):
    most = max(len(r.calls) for r in replies(model, tools=STRICT, parallel_tool_calls=parallel))
    assert most >= 1 if parallel else most == 1


@each_model
def test_beside_a_constraint_a_reply_is_calls_or_the_answer(model):
    choices = [" yes", "\n\nno", "", "<|end|>", "\n<channel|>", "f\n", 'f\n{"n": 1}', "thought"]
    for tools in ((), STRICT):
        for reply in replies(model, tools=tools, constraint=OneOf(choices)):
            assert reply.content in ([""] if reply.calls else choices)
    call = turn(model[0], ("fg", {}))
    assert written(call, *model, tools=STRICT, constraint=JsonObject()).calls == [("fg", "{}")]


@pytest.mark.parametrize("family", THOUGHTS)
def test_a_constraint_starts_after_the_reasoning(family):
    for constraint, answer in ((Regex(r" ?\d+"), " 42"), (JsonObject(), "{}")):
        reply = written(THOUGHTS[family] + turn(family, text=answer), family, constraint=constraint)
        assert (reply.reasoning, reply.content) == ("So.", answer)
        no = THOUGHTS[family] + turn(family, text="no")
        assert written(no, family, constraint=constraint) is None


def test_a_constrained_answer_of_granite_keeps_tags_of_its_own():
    answer = "<response>a</response>"
    reply = written(
        f"<think>So.</think>\n\n{answer}", "granite", constraint=Regex(re.escape(answer))
    )
    assert (reply.reasoning, reply.content) == ("So.", answer)


@each_format
def test_a_string_streams_and_a_cut_call_keeps_it(family):
    tokenizer, shape, _ = start(family, tools=STRICT, tool_choice="required")
    ids = tokenizer.encode(turn(family, ("f", {"n": 7, "text": "a\nZ"})).split("Z")[0] + "Z")
    reply, deltas = parse_reply(shape, ids, token_pieces(tokenizer, ids))
    assert (reply.calls, reply.content) == ([("f", '{"n": 7, "text": "a\\nZ')], "")
    assert deltas[-1].tool_calls[0].arguments == "Z"


@pytest.mark.parametrize("required", [0, 1000])
def test_a_tool_may_have_many_arguments(required):
    names = [f"p{n:04}" for n in range(1000)]
    schema = closed(*names[:required], **dict.fromkeys(names, DIGIT))
    tools = [Tool("f", "", json.dumps(schema))]
    # The front door compiles on a small stack.
    old = threading.stack_size(2**21)
    with ThreadPoolExecutor(1) as pool:
        compiled = pool.submit(start, "gemma4", tools=tools, tool_choice="required")
    threading.stack_size(old)
    tokenizer, _, matcher = compiled.result()
    assert matcher.consume_tokens(tokenizer.encode("<|tool_call>call:f{p0000:5,p0001:6"))


def test_gemma_sorts_its_keys_and_has_json_for_what_its_own_notation_cannot_hold():
    schema = closed(b={"type": "string", "format": "date"}, A=SHORT, **{"a:": DIGIT})
    tools = [Tool("f", "", json.dumps(schema), strict=True)]
    call = f'<|tool_call>call:f{{A:{Q}x{Q},"a:":5,b:"2020-01-02"}}<tool_call|>'
    arguments = {"A": "x", "a:": 5, "b": "2020-01-02"}
    assert called(written(call, "gemma4", tools=tools)) == [("f", arguments)]


@pytest.mark.parametrize("family", CALL_FORMATS[:3])
def test_a_grammar_is_refused_without_the_tokens_of_its_format(family):
    with pytest.raises(InvalidRequestError, match=r"this model has no <\|"):
        start(family, "bytes", tools=STRICT)
