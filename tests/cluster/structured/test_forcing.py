"""However much text a constraint leaves no choice about, llguidance works out only so much."""

import json

import pytest

from tests.support.chat_models import EOS_ID, VOCAB_SIZE, chat_tokenizer, shape_of
from truedraft_cluster.protocol.limits import MAX_FORCED_CHARACTERS
from truedraft_cluster.protocol.request import JsonSchema, OneOf, Regex, Tool
from truedraft_cluster.structured.grammar import build_grammar
from truedraft_cluster.structured.reply_parser import RAW
from truedraft_workers.utils.llguidance import load_vocabulary, new_matcher

LONG = MAX_FORCED_CHARACTERS + 100
WORD = {"const": "x" * 100}


def array(items, count):
    return {"type": "array", "items": items, "minItems": count, "maxItems": count}


def record(optional=False, **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [] if optional else list(properties),
        "additionalProperties": False,
    }


def string(pattern, **more):
    return {"type": "string", "pattern": pattern, **more}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def hidden(schema):
    """The first mask ends at the boolean."""
    wrapped = record(a={"type": "boolean"}, b={k: v for k, v in schema.items() if k != "$defs"})
    return wrapped | {"$defs": schema.get("$defs", {})}


DOUBLING = {str(n): record(a=ref(n + 1), b=ref(n + 1)) for n in range(7)} | {"7": WORD}
CHAIN = {"link": record(next={"anyOf": [ref("link"), {"type": "null"}]}, tail=WORD)}
# Each with what the answer must say, after the boolean, to get to its long stretch.
SCHEMAS = {
    "minItems": (array(WORD, 100), ""),
    "nested": (array(array(array(WORD, 5), 5), 5), ""),
    "const": ({"const": ["x" * 100] * 100}, ""),
    "enum": ({"enum": [1, "x" * LONG]}, '"'),
    "prefixItems": ({"type": "array", "prefixItems": [WORD] * 100, "minItems": 100}, ""),
    "required": (record(**{f"{n:0100}": {"type": "null"} for n in range(100)}), ""),
    "unlisted": (
        {"type": "object", "required": [*map(str, range(100))], "additionalProperties": WORD},
        "",
    ),
    "optional": (record(optional=True, c=array(WORD, 100)), '{"'),
    "additional": ({"type": "object", "additionalProperties": array(WORD, 100)}, '{"c"'),
    "patterned": ({"type": "object", "patternProperties": {"^c$": array(WORD, 100)}}, '{"c"'),
    "minLength": (array(string("^x*$", minLength=100, maxLength=100), 100), ""),
    "pattern": (string("^(x{100}){100}$"), ""),
    "patterns": (
        array({"allOf": [string("^(x{9})+$"), string("^(x{11})+$")], "maxLength": 99}, 90),
        "",
    ),
    "anyOf": ({"anyOf": [{"type": "null"}, array(WORD, 100)]}, "["),
    "allOf": ({"allOf": [{"type": "array", "minItems": 100}, {"items": WORD}]}, ""),
    "$ref": (ref(0) | {"$defs": DOUBLING}, ""),
    "beside $ref": (ref("a") | {"minItems": 100, "$defs": {"a": {"items": WORD}}}, "["),
    "$anchor": ({"$ref": "#a", "$defs": {"b": array(WORD, 100) | {"$anchor": "a"}}}, ""),
    "recursive": (ref("link") | {"$defs": CHAIN}, '{"next": ' * 100 + "n"),
}
CASES = {
    name: (JsonSchema(json.dumps(hidden(schema))), f'{{"a": true, "b": {start}')
    for name, (schema, start) in SCHEMAS.items()
} | {
    "repeat": (Regex(f"a|bx{{{LONG}}}"), "b"),
    "groups": (Regex("a|b((xy){70}[)]){70}"), "b"),
    "repeats": (Regex("a|bx{100}{100}"), "b"),
    "verbose": (Regex("(?x)a|bx{1 0 0 0 0}"), "b"),
    "literal": (Regex("a|b" + "x" * LONG), "b"),
    "choice": (OneOf(["a", "b" * LONG]), "b"),
}


@pytest.fixture(scope="module")
def vocabulary():
    return load_vocabulary(chat_tokenizer().backend_tokenizer.to_str(), VOCAB_SIZE, [EOS_ID])


def forced_after(vocabulary, grammar, start):
    """What a mask makes llguidance work out and tokenize."""
    matcher = new_matcher(vocabulary, grammar)
    assert matcher.consume_tokens(list(start.encode())), matcher.get_error()
    tokens = matcher.compute_ff_tokens()
    assert not matcher.is_error(), matcher.get_error()
    return vocabulary.decode_bytes(tokens)


def check_bounded(vocabulary, grammar, start):
    unbounded = grammar.replace('"no_forcing": true', '"no_forcing": false')
    assert len(forced_after(vocabulary, unbounded, start)) > MAX_FORCED_CHARACTERS
    assert not forced_after(vocabulary, grammar, start)


@pytest.mark.parametrize("name", CASES)
def test_a_long_stretch_without_a_choice_is_not_worked_out_at_once(vocabulary, name):
    constraint, start = CASES[name]
    check_bounded(vocabulary, build_grammar(constraint, RAW).lark, start)


def test_nor_is_one_in_a_tools_arguments(vocabulary):
    tool = Tool("f", parameters=json.dumps(hidden(array(WORD, 100))))
    tokenizer = chat_tokenizer("llama3", "bytes")
    shape = shape_of(tokenizer, tools=[tool], tool_choice="required")
    start = '{"name": "f", "parameters": {"a": true'
    check_bounded(vocabulary, build_grammar(None, shape).lark, start)


UUID = "[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}"
PERSON = record(
    id=string(f"^{UUID}$"),
    story={"type": "string", "minLength": 20_000},
    town={"enum": [f"town number {n}" for n in range(2000)]},
    age={"type": "integer", "minimum": 0, "maximum": 150},
)
USUAL = [
    JsonSchema(json.dumps(hidden(array(ref("person"), 10) | {"$defs": {"person": PERSON}}))),
    JsonSchema(json.dumps(record(**{f"a field, number {n}": {} for n in range(200)}))),
    Regex(rf"id: {UUID}, from (\d{{1,3}}\.){{3}}\d{{1,3}}: .{{0,100000}}"),
    OneOf([f"town number {n}" for n in range(2000)]),
]


@pytest.mark.parametrize("constraint", USUAL, ids=["records", "fields", "regex", "choices"])
def test_usual_constraints_still_force_their_text(vocabulary, constraint):
    assert forced_after(vocabulary, build_grammar(constraint, RAW).lark, "")
