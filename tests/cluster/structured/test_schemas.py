"""Schemas as libraries write them are served, as a response format and as a tool's parameters."""

import datetime
import decimal
import enum
import json
import pathlib
import random
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from tests.support.chat_models import EOS_ID, chat_tokenizer, parse_reply, shape_of, token_pieces
from tests.support.grid import sampled
from tests.support.tag_calls import TAG_FORMATS, turn
from tests.support.walks import vocabulary, walk
from truedraft_cluster.protocol.errors import InvalidRequestError
from truedraft_cluster.protocol.request import JsonSchema, NamedTool, Tool
from truedraft_cluster.structured.grammar import build_grammar
from truedraft_cluster.structured.reply_parser import RAW
from truedraft_cluster.structured.syntax import SYNTAXES
from truedraft_workers.utils.llguidance import new_matcher

USES = ("response", "qwen", "llama3", *TAG_FORMATS)
KINDS_OF_USE = ("response", "qwen", "qwen-xml")
TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
each_use = pytest.mark.parametrize("use", USES)
each_kind_of_use = pytest.mark.parametrize("use", KINDS_OF_USE)


class Served:
    """A schema as the response format, or as a forced tool's parameters in a tool format."""

    def __init__(self, schema, use="response", strict=False):
        self.use, text = use, json.dumps(schema)
        self.tokenizer = chat_tokenizer("qwen" if use == "response" else use, "added")
        if use == "response":
            self.shape, constraint = RAW, JsonSchema(text, strict)
        else:
            request = {"tools": [Tool("f", None, text, strict)], "tool_choice": NamedTool("f")}
            self.shape, constraint = shape_of(self.tokenizer, thinking=False, **request), None
        grammar = build_grammar(constraint, self.shape)
        self.warnings = grammar.warnings
        self.matcher = new_matcher(vocabulary(self.tokenizer), grammar.lark)
        assert not self.matcher.is_error(), self.matcher.get_error()

    def allows(self, value):
        text = json.dumps(value, ensure_ascii=False)
        if self.use in TAG_FORMATS:
            text = turn(self.use, ("f", value))
        elif self.use != "response":
            text = SYNTAXES[self.use].head("f") + text + "}"
            text = f"<tool_call>\n{text}\n</tool_call>" if self.use == "qwen" else text
        matcher = self.matcher.deep_copy()
        for id_ in [*self.tokenizer.encode(text), EOS_ID]:
            mask = matcher.compute_logit_bias()
            assert not matcher.is_error(), matcher.get_error()
            if not mask[id_]:
                return False
            assert matcher.consume_token(id_), matcher.get_error()
        return True

    def walks(self, count):
        phrases = [*'"}],.1a@:', ", ", '"}', "\n</parameter>", "\n</function>"]
        rng = random.Random(0)
        for _ in range(count):
            ids = walk(self.tokenizer, self.matcher.deep_copy(), rng, phrases)
            if self.use == "response":
                yield json.loads(self.tokenizer.decode(ids[:-1]))
            else:
                reply, _ = parse_reply(self.shape, ids, token_pieces(self.tokenizer, ids))
                [(_, arguments)] = reply.calls
                yield json.loads(arguments)


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def holding(schema):
    return record("v", v=schema)


def keyed(names, values=INTEGER):
    return {"type": "object", "propertyNames": names, "additionalProperties": values}


def string(pattern, **more):
    return TEXT | {"pattern": pattern, **more}


def model(annotation):
    return pydantic.create_model("Model", v=(annotation, ...)).model_json_schema()


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"
    size: int = 1


class Fork(pydantic.BaseModel):
    kind: Literal["fork"] = "fork"
    child: Annotated["Fork | Leaf", pydantic.Field(discriminator="kind")]


V4, V1 = "123e4567-e89b-42d3-a456-426614174000", "123e4567-e89b-12d3-a456-426614174000"
DECIMAL = string(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$")
EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
    r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)
A, B = record("a", a=INTEGER), record("b", b=TEXT)
AB = record(a=INTEGER, b=INTEGER)
# Each with values of `v` that fit, and values that do not.
ENFORCED = {
    "UUID4": (model(pydantic.UUID4), [V4], [V1]),
    "Decimal": (model(decimal.Decimal), [1.5, "1.5"], [None]),
    "dict by enum": (model(dict[Colour, int]), [{}, {"red": 1, "blue": 2}], [{"green": 1}]),
    "dict by UUID": (model(dict[uuid.UUID, int]), [{V1: 1}], [{"a": 1}]),
    "dict by date": (model(dict[datetime.date, int]), [{"2020-01-31": 1}], [{"2020-02-31": 1}]),
    "date": (
        model(datetime.date),
        ["2024-02-29", "2000-02-29", "0001-12-31"],
        ["2023-02-29", "1900-02-29", "0000-01-01", "2023-04-31"],
    ),
    "datetime": (
        model(datetime.datetime),
        ["2024-02-29T23:59:59.5+01:00"],
        ["2023-02-29T10:00:00Z", "2023-01-01T10:00:60Z"],
    ),
    "tuple": (model(tuple[int, str]), [[1, "a"]], [[1], ["a", 1]]),
    "Json": (model(pydantic.Json[list[int]]), ["[1]"], [[1]]),
    "discriminated": (
        model(Fork),
        [{"child": {"kind": "fork", "child": {"kind": "leaf"}}}],
        [{"child": {"size": 1}}],
    ),
} | {
    name: (holding(schema), good, bad)
    for name, (schema, good, bad) in {
        "Decimal with a lookahead": (DECIMAL, ["-1.5", ".5"], ["", "-.", "a"]),
        "record": (keyed(TEXT), [{"a": 1, "b": 2}], [{"a": "1"}]),
        "record by pattern": (keyed(string("^x-")), [{"x-a": 1}], [{"a": 1}, {"x-a": "1"}]),
        "record by length": (keyed({"maxLength": 2}), [{"ab": 1}], [{"abc": 1}]),
        "whole record": (keyed({"enum": ["a"]}) | {"required": ["a"]}, [{"a": 1}], [{}]),
        "zod 4 startsWith": (string("^a.*", format="starts_with"), ["ab"], ["ba"]),
        "zod 3 startsWith": (string("^a\\:\\_\\ \\é\\<"), ["a:_ é<b"], ["a:_ é"]),
        "email": (string(EMAIL, format="email"), ["a.b@c.de"], [".a@c.de", "a..b@c.de"]),
        "short email": (string(EMAIL, format="email", maxLength=9), ["a@b.cd"], ["aaaaa@b.cd"]),
        "time": (string(r"^\d\d:\d\d$", format="time"), ["10:30"], ["10"]),
        "recent date": (
            string("^202", format="date"),
            ["2024-02-29"],
            ["2023-02-29", "1999-01-01"],
        ),
        "lookaheads": (string(r"^(?=.*[A-Z])(?=.*\d).{3,}$"), ["a1B"], ["a1b", "1B"]),
        "classes": (string(r"^[\w-.][^][[a]\ud83c\udf89{\Z"), ["-\n[🎉{"], ["/\n[🎉{"]),
        "nullable": ({"type": "string", "enum": ["a"], "nullable": True}, ["a", None], ["b"]),
        "optional": ({"anyOf": [{"not": {}}, INTEGER]}, [1], [None]),
        "not": ({"enum": [1, 2, None], "not": {"enum": [2, None]}}, [1], [2, None]),
        "bigint": (INTEGER | {"format": "int64", "minimum": 0}, [2**60], [-1]),
        "draft 4 bound": (INTEGER | {"minimum": 0, "exclusiveMinimum": True, "id": "n"}, [1], [0]),
        "draft 7 tuple": ({"items": [TEXT], "additionalItems": INTEGER}, [["a", 1]], [["a", "b"]]),
        "narrow range": ({"exclusiveMinimum": 0, "maximum": 0.5}, [0.0001, 0.5], [0, 0.6]),
        "negative range": ({"minimum": -1.5, "exclusiveMaximum": -1}, [-1.01], [-1]),
        "step": ({"type": "number", "multipleOf": 0.07}, [0.14], [0.15]),
        "intersection": (
            {"allOf": [A, B], "unevaluatedProperties": False},
            [{"a": 1, "b": ""}],
            [{"a": 1}],
        ),
        "one of two shapes": ({"oneOf": [A, B]}, [{"a": 1}, {"b": ""}], [{"a": 1, "b": ""}]),
        "one of two names": (
            AB | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
            [{"a": 1}, {"b": 1}],
            [{}, {"a": 1, "b": 1}],
        ),
        "titled choices": ({"oneOf": [{"const": n, "title": "n"} for n in range(500)]}, [7], [500]),
        "counted": (
            AB | {"minProperties": 1, "maxProperties": 1},
            [{"b": 1}],
            [{}, {"a": 1, "b": 1}],
        ),
        "patterns apart": (
            {"type": "object", "patternProperties": {"^[a-z]+$": TEXT, r"^\d": INTEGER}},
            [{"a": "", "1": 1}],
            [{"a": 1}],
        ),
    }.items()
}
# Each with its keyword, a value of `v` that fits, and one that the rest of the schema rules out.
UNENFORCED = {
    "set": (model(set[int]), "uniqueItems", [2, 1], ["a"]),
    "address": (model(pydantic.IPvAnyAddress), "ipvanyaddress", "::1", 1),
    "long literal": (model(Literal[2**60]), "const", 2**60, None),
} | {
    name: (holding(schema), *rest)
    for name, (schema, *rest) in {
        "lookahead": (string(r"^\d(?=\d)\w+$"), "pattern", "12", "a2"),
        "Decimal with places": (
            string(r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"),
            "pattern",
            "1.25",
            "-.",
        ),
        "backreference": (string(r"^(a|b)\1$"), "pattern", "bb", "cc"),
        "inner anchor": (string(r"^(\d(,|$))+$"), "pattern", "1,2", "a"),
        "surrogates": (string(r"^a[^\uD800-\uDFFF]*$"), "pattern", "ab", "b"),
        "surrogate pair": (string(r"^a[\uD83C-\uD83E][\uDC00-\uDFFF]$"), "pattern", "a🎉", "b"),
        "needless escape": (string(r"^a\i$"), "pattern", "ai", "bi"),
        "two names": (keyed(TEXT) | {"minProperties": 2}, "minProperties", {"a": 1, "b": 2}, {}),
        "long start": (string("^a.*", minLength=100), "minLength", "a" * 100, "b" * 100),
        "contains": ({"type": "array", "contains": TEXT}, "contains", [1, "a"], 1),
        "not": (TEXT | {"not": {"pattern": "a"}}, "not", "b", 1),
        "overlap": ({"oneOf": [TEXT, TEXT | {"pattern": "(?=a)"}]}, "oneOf", "b", 1),
        "condition": (A | {"if": A, "then": B}, "if", {"a": 1, "b": ""}, {"b": ""}),
        "dependency": (
            A | {"dependentRequired": {"a": ["c"]}},
            "dependentRequired",
            {"a": 1, "c": 1},
            {},
        ),
        "patterns": (
            {
                "patternProperties": {"a(?!b)": TEXT},
                "additionalProperties": INTEGER,
                "type": "object",
            },
            "patternProperties",
            {"ab": 1, "ac": ""},
            {"c": ""},
        ),
        "closed intersection": (
            {"allOf": [each | {"additionalProperties": False} for each in (A, B)]},
            "additionalProperties",
            {"a": 1, "b": ""},
            {"a": 1, "b": "", "c": 1},
        ),
        "remote": ({"$ref": "https://example.com/a.json", "type": "array"}, "$ref", [1], 1),
    }.items()
}


@pytest.mark.parametrize("name", ENFORCED)
def test_what_can_be_enforced_is(name):
    schema, good, bad = ENFORCED[name]
    for use in USES[:3]:
        served = Served(schema, use, strict=True)
        assert served.warnings == ()
        assert [value for value in good + bad if served.allows({"v": value})] == good


@pytest.mark.parametrize("name", sorted({*ENFORCED} - {"classes", "draft 4 bound", "step"}))
def test_walks_fit_the_schema(name):
    schema = ENFORCED[name][0]
    draft = jsonschema.Draft7Validator if "draft" in name else jsonschema.Draft202012Validator
    for use in ("response", "qwen-xml"):
        for value in Served(schema, use, strict=True).walks(2):
            assert draft(schema).is_valid(value) or (name, value) == ("nullable", {"v": None})


@each_use
def test_every_format_serves_them_all(use):
    for schema, *_ in (*ENFORCED.values(), *UNENFORCED.values()):
        assert any(Served(schema, use).matcher.compute_bitmask())


@each_kind_of_use
@pytest.mark.parametrize("name", UNENFORCED)
def test_the_rest_is_refused_under_strict_and_otherwise_left_out_with_a_warning(name, use):
    schema, keyword, good, bad = UNENFORCED[name]
    with pytest.raises(InvalidRequestError, match="cannot be enforced, at #/properties/v") as error:
        Served(schema, use, strict=True)
    served = Served(schema, use)
    assert str(error.value).startswith(served.warnings[0])
    assert any(repr(keyword) in warning for warning in served.warnings)
    if use not in TAG_FORMATS or not isinstance(good, str):
        assert served.allows({"v": good}) and not served.allows({"v": bad})


@each_kind_of_use
@pytest.mark.parametrize(
    ("schema", "named"),
    [
        (model(pathlib.Path), "'path'"),
        (model(pydantic.SecretStr), "'password'"),
        (holding(TEXT | {"maxlength": 1}), "'maxlength'"),
    ],
)
def test_an_annotation_is_never_refused(schema, named, use):
    served = Served(schema, use, strict=True)
    [warning] = served.warnings
    assert named in warning and served.allows({"v": "/a/b"})


def test_warnings_are_few_and_short():
    schema = record(**{f"{n}{'x' * 500}": {"uniqueItems": True} for n in range(100)})
    *shown, last = Served(schema).warnings
    assert len(shown) == 16 and max(map(len, shown)) < 200 and last.startswith("84 more")


CITY = {"properties": {"city": TEXT}, "required": ["city"]}
DECLARED = {
    "flat": (CITY, {"city": "Oslo"}, {"city": "Oslo", "x": 1}),
    "nested": (holding({"items": A}), {"v": [{"a": 1}]}, {"v": [{"a": 1, "x": 1}]}),
    "none": ({"type": "object", "properties": {}}, {}, {"x": 1}),
    "merged": ({"allOf": [A, B]}, {"a": 1, "b": "b"}, {"a": 1, "b": "b", "x": 1}),
    "extended": (
        {"$ref": "#/$defs/a", **B, "$defs": {"a": A}},
        {"a": 1, "b": "b"},
        {"a": 1, "b": "b", "x": 1},
    ),
    "alternatives": ({"anyOf": [A, B]}, {"b": "b"}, {"a": 1, "x": 1}),
    "only required": (record("k", a=TEXT), {"k": 1}, {"k": 1, "x": 1}),
    "patterned": ({"patternProperties": {"^x": INTEGER}}, {"x1": 1, "x2": 2}, {"y": 1}),
    "asked for": (CITY | {"additionalProperties": INTEGER}, {"city": "", "x": 1}, {"x": 1}),
    "counted": (CITY | {"minProperties": 2}, {"city": "", "x": 1}, {"city": ""}),
    "free": (holding({"type": "object"}), {"v": {"x": {"y": 1}}}, {"v": {}, "x": 1}),
}


@each_use
def test_only_declared_properties_are_written_unless_the_schema_asks_for_more(use):
    for name, (schema, good, bad) in DECLARED.items():
        served = Served(schema, use, strict=True)
        assert served.allows(good) and not served.allows(bad), name


@each_kind_of_use
def test_a_value_that_could_never_end_is_never_begun(use):
    endless = {"$defs": {"e": record("e", e={"$ref": "#/$defs/e"})}}
    with pytest.raises(InvalidRequestError, match="no text fits"):
        Served(holding({"$ref": "#/$defs/e"}) | endless, use)
    assert list(Served(record(v={"$ref": "#/$defs/e"}) | endless, use).walks(4)) == [{}] * 4


@pytest.mark.parametrize("use", USES[1:])
@pytest.mark.parametrize("schema", [{}, {"type": "object"}, {"type": None, "properties": None}])
def test_a_tool_that_declares_no_arguments_takes_none_unless_it_asks_for_more(schema, use):
    served = Served(schema, use, strict=True)
    assert served.allows({}) and not served.allows({"x": 1})
    assert Served(schema | {"additionalProperties": True}, use).allows({"x": 1})


@each_kind_of_use
def test_a_keyword_that_is_null_is_absent(use):
    unset = dict.fromkeys(("required", "enum", "items", "format", "anyOf"))
    served = Served(record(a=TEXT | unset, b={"const": None}) | unset, use, strict=True)
    assert served.warnings == () and served.allows({"a": "x", "b": None})
    assert not served.allows({"b": 1})


def optional(count):
    return record(**{f"p{n}": INTEGER for n in range(count)})


WORDS = ["".join(random.Random(n).choices("abcdefghijklmnop", k=8)) for n in range(20_000)]
WIDE = {
    "optional": (optional(501), {"p1": 1, "p500": 2}),
    "nested": (holding({"items": optional(501)}), {"v": [{"p1": 1}, {}]}),
    "enum": (holding({"enum": WORDS}), {"v": WORDS[7]}),
    "union": (
        holding({"oneOf": [record("k", k={"const": word}, n=INTEGER) for word in WORDS[:1000]]}),
        {"v": {"k": WORDS[7], "n": 1}},
    ),
}


@pytest.mark.parametrize("use", sampled(KINDS_OF_USE, "qwen"))
@pytest.mark.parametrize("name", WIDE)
def test_a_wide_schema_is_served_to_its_end(name, use):
    schema, value = WIDE[name]
    assert Served(schema, use, strict=True).allows(value)


@pytest.mark.parametrize("use", sampled(KINDS_OF_USE, "qwen-xml"))
@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (optional(6000), "optional properties"),
        (holding({"anyOf": [holding(optional(900)) for _ in range(3)]}), "optional properties"),
        (holding({"anyOf": [holding({"maxLength": n}) for n in range(300)]}), "kinds of string"),
    ],
    ids=["flat", "side by side", "strings"],
)
def test_one_that_is_too_wide_is_refused_before_it_is_compiled(schema, cause, use):
    with pytest.raises(InvalidRequestError, match=f"{cause}.* the limit is"):
        Served(schema, use)
