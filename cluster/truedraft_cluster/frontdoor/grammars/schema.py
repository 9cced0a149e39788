"""A client's JSON schema, made ready for llguidance, which would pass over unknown keywords."""

import reprlib

from truedraft_cluster.frontdoor.errors import InvalidRequestError
from truedraft_cluster.frontdoor.grammars.numbers import narrow_numbers

# With no other whitespace a model cannot pad, and all but the values is forced.
_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}

SCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions"}
SCHEMAS = {
    *("items", "prefixItems", "additionalItems", "additionalProperties"),
    *("anyOf", "oneOf", "allOf"),
}
_VALUES = {
    *("type", "enum", "const", "$ref", "$id", "$anchor"),
    *("required", "minProperties", "maxProperties", "minItems", "maxItems"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_ANNOTATIONS = {
    *("$schema", "$comment", "title", "description", "default", "examples", "example"),
    *("deprecated", "readOnly", "writeOnly", "contentEncoding", "contentMediaType"),
    "discriminator",
}
_NEUTRAL_IF_FALSE = {"uniqueItems", "nullable"}


def prepare_schema(schema: object, what: str) -> dict[str, object]:
    """The schema without its annotations, in the one style that answers have."""
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise InvalidRequestError(f"{what} must be a JSON object")
    return _clean_object(schema, what, "#") | {"x-guidance": _STYLE}


def _clean(schema: object, what: str, path: str) -> object:
    """Values of the wrong type are left for llguidance to refuse."""
    if isinstance(schema, list):
        return [_clean(item, what, f"{path}/{index}") for index, item in enumerate(schema)]
    return _clean_object(schema, what, path) if isinstance(schema, dict) else schema


def _clean_object(schema: dict[str, object], what: str, path: str) -> dict[str, object]:
    cleaned: dict[str, object] = {}
    for keyword, value in schema.items():
        if keyword in SCHEMA_MAPS and isinstance(value, dict):
            cleaned[keyword] = {
                name: _clean(item, what, f"{path}/{keyword}/{name[:64]}")
                for name, item in value.items()
            }
        elif keyword in SCHEMAS:
            cleaned[keyword] = _clean(value, what, f"{path}/{keyword}")
        elif keyword in ("const", "enum") and _has_long_integer(value):
            raise InvalidRequestError(
                f"{what} has an integer of 2**53 or more in {keyword}, at {path}"
            )
        elif keyword in _VALUES or keyword in SCHEMA_MAPS:
            cleaned[keyword] = value
        elif not _says_nothing(keyword, value):
            raise InvalidRequestError(
                f"{what} has the unsupported keyword {reprlib.repr(keyword)}, at {path}"
            )
    return narrow_numbers(cleaned, what, path)


def _has_long_integer(value: object) -> bool:
    """llguidance would round it to a double."""
    if isinstance(value, list | dict):
        return any(map(_has_long_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) >= 2**53


def _says_nothing(keyword: str, value: object) -> bool:
    if keyword in _NEUTRAL_IF_FALSE:
        return value is False
    return keyword in _ANNOTATIONS or (keyword.startswith("x-") and keyword != "x-guidance")
