import asyncio
import json
from contextlib import closing

import pytest

from tests.support.chat_models import EOS_ID, VOCAB_SIZE, chat_tokenizer, shape_of
from truedraft_cluster.frontend.grammar_check import GrammarChecker
from truedraft_cluster.protocol.errors import InvalidRequestError, UnavailableError
from truedraft_cluster.protocol.limits import MAX_GRAMMAR_CHARACTERS
from truedraft_cluster.protocol.request import JsonSchema, OneOf, Regex, Tool
from truedraft_cluster.structured.grammar import build_grammar
from truedraft_cluster.structured.reply_parser import RAW

SLOW = Regex("a?" * 100_000)


def new_checker():
    tokenizer_json = chat_tokenizer().backend_tokenizer.to_str()
    return closing(GrammarChecker(tokenizer_json, VOCAB_SIZE, [EOS_ID], cpu_seconds=0.3))


@pytest.fixture(scope="module")
def checker():
    with new_checker() as checker:
        yield checker


async def check(checker, constraint, shape=RAW):
    await checker.check(build_grammar(constraint, shape).lark)


def schema(value):
    return JsonSchema(json.dumps(value), strict=True)


def chain(length):
    links = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(length)}
    return schema({"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}})


REFUSALS = [
    (schema({"properties": {"a": {"uniqueItems": True}}}), "'uniqueItems'.*, at #/properties/a"),
    (schema({"anyOf": [{"maxLength": "3"}]}), "invalid maxLength, '3', at #/anyOf/0"),
    (schema({"type": "string", "pattern": "("}), "JSON schema cannot be used: .*unclosed group"),
    (schema({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "oneOf"),
    (schema({"$ref": "#/$defs/missing"}), "missing"),
    (schema({"$ref": "#"}), "no text fits"),
    (schema({"enum": [{"id": 2**53 + 1}]}), "'enum', which cannot"),
    (schema([]), "must be a JSON object"),
    (JsonSchema("[" * 1000), "nested"),
    (JsonSchema(" " * (MAX_GRAMMAR_CHARACTERS + 1)), "the limit is"),
    (chain(6000), "too complex"),
    (
        schema(
            {"allOf": [{"anyOf": [{"required": [f"{c}{i}"]} for c in "ab"]} for i in range(24)]}
        ),
        "too (large|complex)",
    ),
    (Regex("a" * 600 + "(?=a)"), "regex cannot be used: look-around"),
    (Regex("a\\"), "lone backslash"),
    (Regex("\ud800"), "surrogate"),
    (OneOf([]), "empty"),
    (OneOf(["a" * MAX_GRAMMAR_CHARACTERS, "b"]), "the limit is"),
]


@pytest.mark.parametrize(("constraint", "cause"), REFUSALS, ids=[cause for _, cause in REFUSALS])
def test_a_bad_constraint_is_refused_and_the_next_passes(checker, constraint, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        asyncio.run(check(checker, constraint))
    asyncio.run(check(checker, OneOf([cause])))


def test_a_refusal_names_the_tool_and_a_required_call_does_not_hide_a_bad_constraint(checker):
    def required(*tools, **request):
        return shape_of(chat_tokenizer(), tools=tools, tool_choice="required", **request)

    bad = Tool("g", parameters='{"properties": {"a": {"type": "string", "pattern": "("}}}')
    with pytest.raises(InvalidRequestError, match="tool g cannot be used") as refusal:
        asyncio.run(check(checker, None, required(Tool("f"), bad)))
    assert refusal.value.param == "tools"
    with pytest.raises(InvalidRequestError, match="regex cannot be used"):
        asyncio.run(check(checker, Regex("("), required(Tool("f"), constrained=True)))


def test_an_ordinary_grammar_overtakes_a_slow_one(checker):
    async def race():
        slow = asyncio.create_task(check(checker, SLOW))
        await asyncio.sleep(0)
        await check(checker, Regex("quick"))
        assert not slow.done()
        await slow

    with pytest.raises(InvalidRequestError, match="too complex"):
        asyncio.run(race())


def test_a_grammar_is_compiled_only_once():
    with new_checker() as checker:
        asyncio.run(check(checker, Regex("a")))

    asyncio.run(check(checker, Regex("a")))
    with pytest.raises(UnavailableError):
        asyncio.run(check(checker, Regex("b")))
