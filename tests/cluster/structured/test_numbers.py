"""Numbers that doubles or 64 bits do not hold are narrowed or refused, and never rounded."""

import json
import random
import sys
from fractions import Fraction

import jsonschema
import pytest

from tests.cluster.structured.test_walks import vocabulary
from tests.support.chat_models import EOS_ID, chat_tokenizer
from truedraft_cluster.protocol.errors import InvalidRequestError
from truedraft_cluster.protocol.request import JsonSchema
from truedraft_cluster.structured.grammar import build_grammar
from truedraft_cluster.structured.reply_parser import RAW
from truedraft_workers.utils.llguidance import new_matcher

LARGEST = sys.float_info.max


def matcher_of(schema):
    grammar = build_grammar(JsonSchema(json.dumps(schema), strict=True), RAW).lark
    matcher = new_matcher(vocabulary(chat_tokenizer()), grammar)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def written(matcher, choose):
    """Past 30 characters it ends as soon as it may."""
    text = b""
    for _ in range(60):
        mask = matcher.compute_logit_bias()
        allowed = [byte for byte in b"-0123456789." if mask[byte]]
        if mask[EOS_ID] and (len(text) > 30 or not allowed):
            return text.decode()
        text += bytes([choose(allowed) if len(text) < 30 else max(allowed)])
        assert matcher.consume_token(text[-1])
    raise AssertionError(f"{text} does not end")


@pytest.mark.parametrize("kind", ["integer", "number"])
@pytest.mark.parametrize(
    "bounds",
    [
        {"minimum": -(2**63), "maximum": 2**63 - 1},
        {"minimum": 0, "maximum": 2**64 - 1},
        {"minimum": -LARGEST, "maximum": LARGEST},
        {"exclusiveMinimum": -(10**400)},
        {"maximum": 10**30},
        {"minimum": 1700000000000000001},
        {"exclusiveMaximum": -(10**18)},
        {"exclusiveMinimum": 17 * 10**17, "exclusiveMaximum": 18 * 10**17},
        {"exclusiveMinimum": 2**53 - 3, "maximum": 2**53 + 3},
        {"minimum": -(2**53) - 3, "maximum": -(2**53) + 2},
    ],
    ids=str,
)
def test_large_bounds_are_kept(kind, bounds):
    matcher, rng = matcher_of({"type": kind, **bounds}), random.Random(0)
    for choose in (min, max, lambda allowed: allowed[0], rng.choice, rng.choice):
        text = written(matcher.deep_copy(), choose)
        jsonschema.Draft202012Validator(bounds).validate(Fraction(text))


@pytest.mark.parametrize(
    ("keywords", "named"),
    [
        ({"minimum": 10**19, "maximum": 10**20}, "minimum"),
        ({"maximum": -(10**19)}, "maximum"),
        ({"minimum": 1700000000000000001, "maximum": 1700000000000000100}, "minimum"),
        ({"exclusiveMinimum": 2**53, "maximum": 2**53 + 2}, "exclusiveMinimum"),
        *(({"multipleOf": step}, "multipleOf") for step in (3e-10, 1.5e-9, 10**9, 0, -2)),
    ],
    ids=str,
)
def test_what_cannot_be_kept_is_refused_by_name_under_strict(keywords, named):
    with pytest.raises(InvalidRequestError, match=f"{named}.*, at #/items"):
        matcher_of({"items": {"type": "number", **keywords}})


@pytest.mark.parametrize("step", [7, 0.25, 0.07, 3e-8, 1e-9])
def test_a_multiple_is_exact(step):
    matcher = matcher_of({"type": "number", "minimum": 1, "maximum": 999, "multipleOf": step})
    rng = random.Random(0)
    for _ in range(4):
        assert Fraction(written(matcher.deep_copy(), rng.choice)) % Fraction(repr(step)) == 0
