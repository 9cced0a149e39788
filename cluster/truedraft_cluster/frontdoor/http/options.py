"""Options that every generating route spells alike. The resolver checks their ranges."""

import io
import json
import re
import reprlib
from collections.abc import Mapping

from truedraft_cluster.frontdoor.http.errors import bad_field
from truedraft_cluster.frontdoor.http.fields import (
    Fields,
    array,
    boolean,
    integer,
    mapping,
    number,
    string,
    wrong_type,
)
from truedraft_cluster.frontdoor.limits import (
    MAX_BATCH,
    MAX_GRAMMAR_CHARACTERS,
    MAX_LOGIT_BIASES,
    MAX_NAME_CHARACTERS,
    MAX_STOPS,
)
from truedraft_cluster.frontdoor.request import (
    Constraint,
    GenerationRequest,
    JsonSchema,
    Regex,
    Tokens,
)
from truedraft_workers.plan import MAX_TOP_LOGPROBS

_TOKEN_ID = re.compile(r"0|[1-9][0-9]{0,17}")


def read_sampling(fields: Fields) -> GenerationRequest:
    """The caller fills in the prompt."""
    return GenerationRequest(
        prompt="",
        temperature=fields.optional("temperature", number),
        top_k=fields.optional("top_k", integer),
        top_p=fields.optional("top_p", number),
        min_p=fields.optional("min_p", number),
        presence_penalty=fields.optional("presence_penalty", number),
        frequency_penalty=fields.optional("frequency_penalty", number),
        repetition_penalty=fields.either("repetition_penalty", "repeat_penalty", kind=number),
        logit_bias=fields.get("logit_bias", _logit_bias, {}),
        n=fields.get("n", integer, 1),
        stop=fields.either("stop", "stop_sequences", kind=_stops) or [],
        stop_token_ids=fields.get("stop_token_ids", token_ids, []),
        ignore_eos=fields.get("ignore_eos", boolean, False),
        skip_special_tokens=fields.get("skip_special_tokens", boolean, True),
        width=fields.optional("width", integer),
    )


def only_constraint(constraints: Mapping[str, Constraint | None]) -> Constraint | None:
    """The keys are the fields that gave them."""
    given = [path for path, constraint in constraints.items() if constraint is not None]
    if len(given) > 1:
        raise bad_field(given[1], f"cannot be combined with {given[0]}")
    return constraints[given[0]] if given else None


def seed(value: object, path: str) -> int:
    return integer(value, path) % 2**64


def count(value: object, path: str) -> int:
    if (result := integer(value, path)) < 0:
        raise bad_field(path, f"must not be negative, as {result} is")
    return result


def alternatives(value: object, path: str) -> int:
    """Checked here, because each protocol has its own name for it."""
    if not 0 <= (top := integer(value, path)) <= MAX_TOP_LOGPROBS:
        raise bad_field(path, f"must be from 0 to {MAX_TOP_LOGPROBS}, not {top}")
    return top


def request_id(value: object, path: str) -> str:
    """Checked here, because a batch makes a copy of it for each prompt."""
    if not 0 < len(name := string(value, path)) <= MAX_NAME_CHARACTERS:
        raise bad_field(path, f"must have 1 to {MAX_NAME_CHARACTERS} characters, not {len(name)}")
    return name


def json_text(value: object, path: str) -> str:
    """A schema, written piece by piece so that a huge one is refused early."""
    text = io.StringIO()
    for piece in json.JSONEncoder(ensure_ascii=False).iterencode(mapping(value, path)):
        text.write(piece)
        if text.tell() > MAX_GRAMMAR_CHARACTERS:
            raise bad_field(path, f"is over the limit of {MAX_GRAMMAR_CHARACTERS} characters")
    return text.getvalue()


def schema(value: object, path: str) -> JsonSchema:
    """An object, or a string that holds one."""
    return JsonSchema(value if isinstance(value, str) else json_text(value, path))


def regex(value: object, path: str) -> Regex:
    return Regex(string(value, path))


def token_ids(value: object, path: str) -> list[int]:
    # A long prompt is spared the making of a path for each of its ids.
    if isinstance(value, list) and all(type(entry) is int for entry in value):
        return value
    return array(integer)(value, path)


def tokens(value: object, path: str) -> Tokens:
    return Tokens(token_ids(value, path))


def text_or_tokens(value: object, path: str) -> str | Tokens:
    if not isinstance(value, str | list):
        raise wrong_type(value, path, "a string or an array")
    return value if isinstance(value, str) else tokens(value, path)


def is_batch(prompts: object) -> bool:
    return isinstance(prompts, list) and bool(prompts) and isinstance(prompts[0], str | list)


def prompts(value: object, path: str) -> list[str | Tokens]:
    """Text, ids, or an array of either."""
    if is_batch(value):
        return array(text_or_tokens, MAX_BATCH)(value, path)
    return [text_or_tokens(value, path)]


def _stops(value: object, path: str) -> list[str]:
    if not isinstance(value, str | list):
        raise wrong_type(value, path, "a string or an array")
    return [value] if isinstance(value, str) else array(string, MAX_STOPS)(value, path)


def _logit_bias(value: object, path: str) -> dict[int, float]:
    biases = {} if value == [] else mapping(value, path)
    if len(biases) > MAX_LOGIT_BIASES:
        raise bad_field(path, f"may have at most {MAX_LOGIT_BIASES} entries, not {len(biases)}")
    for key in biases:
        if not _TOKEN_ID.fullmatch(key):
            raise bad_field(path, f"has the key {reprlib.repr(key)}, which is not a token id")
    return {int(key): number(bias, f"{path}.{key}") for key, bias in biases.items()}
