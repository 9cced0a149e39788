import json
import os
import signal
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from truedraft_cluster.protocol.errors import InvalidRequestError, OverloadedError
from truedraft_cluster.protocol.json_input import PickleReader, parse_json
from truedraft_cluster.protocol.limits import MAX_JSON_VALUES, MAX_NESTING

texts = st.lists(st.sampled_from([*'\\"[]{},é🎉', "ud83c", "\\udc00", "[" * 70])).map("".join)
values = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner) | st.dictionaries(texts, inner),
    max_leaves=10,
)


@given(values, st.booleans())
def test_what_strings_hold_is_never_taken_for_structure(value, ensure_ascii):
    text = json.dumps(value, ensure_ascii=ensure_ascii)
    assert parse_json(text, "it") == parse_json(text.encode("utf-8-sig"), "it") == value


@given(texts)
def test_nesting_is_counted_exactly_after_any_string(text):
    def nested(depth):
        return f"[{json.dumps(text)}, {'[' * (depth - 1)}{']' * depth}"

    assert parse_json(nested(MAX_NESTING), "it")[0] == text
    with pytest.raises(InvalidRequestError, match="nested more than 64 deep"):
        parse_json(nested(MAX_NESTING + 1), "it")


BAD = {
    "empty": ("", "not valid JSON: Expecting value"),
    "comma": ('{"a": 1,}', "line 1 column"),
    "nan": ("[NaN]", "not a finite number"),
    "infinity": ("-Infinity", "not a finite number"),
    "overflow": ("1e999", "not a finite number"),
    "digits": ("9" * 5000, "5000 digits$"),
    "latin-1": (b'"\xe9"', "not valid UTF-8"),
    "raw surrogate": ('"\ud800"', "not valid UTF-8"),
    "high": (r'"\uD83C"', "lone surrogate"),
    "low": (r'{"\udf89": 1}', "lone surrogate"),
    "parted": (r'"\ud83c\\\udf89"', "lone surrogate"),
    "only looks high": (r'"\\ud83c\udf89"', "lone surrogate"),
    "deep": ('{"a":' * 1_000_000, "nested more than"),
    "arrays": ("[" + "[]," * 2**17 + "0]", "more than 131072 arrays"),
    "memory": ("[" + "[[[[[[[[]]]]]]]]," * 2**20 + "0]", "too many parts to parse in 512 MiB"),
    "wide": ("[" + "0," * MAX_JSON_VALUES + "0]", "more than 2097152 values"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_refusal_names_the_thing_and_the_cause(case):
    text, cause = BAD[case]
    with pytest.raises(InvalidRequestError, match=f"^the body .*{cause}"):
        parse_json(text, "the body")


BIASES = {"logit_bias": {str(token): 1 for token in range(30_000)}, "é": [1.5, None, "🎉"]}


def test_long_json_is_never_parsed_where_it_would_hold_the_servers_gil(monkeypatch):
    text = json.dumps(BIASES)
    monkeypatch.delattr(json, "loads")

    assert parse_json(text, "it") == BIASES
    with pytest.raises(InvalidRequestError, match="it is not valid JSON: Extra data: line 1"):
        parse_json(text + "]", "it")


def test_the_parsed_value_comes_back_in_pieces_between_which_other_threads_run(monkeypatch):
    read, sizes = PickleReader.read, []
    monkeypatch.setattr(PickleReader, "read", lambda f, n: sizes.append(n) or read(f, n))

    parse_json(json.dumps(BIASES), "it")

    assert sum(sizes) > 2**18 and max(sizes) < 2**17


def test_a_parser_that_is_killed_is_replaced(monkeypatch):
    popen, doomed = subprocess.Popen, [True, False, True, True]

    def start(*arguments, **options):
        child = popen(*arguments, **options)
        if doomed.pop(0):
            os.kill(child.pid, signal.SIGKILL)
        return child

    monkeypatch.setattr(subprocess, "Popen", start)
    assert parse_json(json.dumps(BIASES), "it") == BIASES
    with pytest.raises(OverloadedError, match="killed"):
        parse_json(json.dumps(BIASES), "it")
