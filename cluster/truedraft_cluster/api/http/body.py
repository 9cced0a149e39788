"""The pydantic base class and field types of request bodies, and how a bad field is reported.

pydantic-core holds the GIL except while it runs a Python validator. So that a huge body cannot
stall the event loop, every object passes through Python, lengths are checked before entries are,
and `ValidateAs` turns each nested model into its plain value at once.
"""

import io
import json
import reprlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from http import HTTPStatus
from itertools import islice
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from truedraft_cluster.api.http.errors import HttpError
from truedraft_cluster.protocol.errors import MAX_LOGGED_NAMES, InvalidRequestError
from truedraft_cluster.protocol.limits import MAX_BATCH, MAX_GRAMMAR_CHARACTERS

_MAX_NAME_CHARACTERS = 80
_TYPE_NAMES = {
    type(None): "null",
    bool: "a boolean",
    int: "an integer",
    float: "a decimal number",
    str: "a string",
    list: "an array",
    dict: "an object",
}
# The keys of these two tables are pydantic's error types.
_EXPECTED_TYPES = {
    "bool_type": "a boolean",
    "int_type": "an integer",
    "float_type": "a number",
    "string_type": "a string",
    "list_type": "an array",
    "dict_type": "an object",
}
_BOUNDS = {
    "greater_than_equal": "must be at least {ge}",
    "less_than_equal": "must be at most {le}",
    "string_too_short": "must not be empty",
    "string_too_long": "may have at most {max_length} characters",
}

_T = TypeVar("_T")
_Fields = TypeVar("_Fields", bound="Fields")

Unsupported = Mapping[str, Collection[object]]
"""Options that the server lacks, each with its neutral values: those that ask for nothing."""


@dataclass
class FieldError(ValueError):
    """Raise it from a validator or a conversion. It becomes a 400 with the field's whole path."""

    complaint: str
    """Goes on from the field's name. It is logged, so it never quotes the client."""
    name: str = ""
    """The field at fault, if that lies within the value being validated."""
    code: str | None = None
    got: object = None
    """The client's value, which the message shows and the log does not."""
    is_own_name: bool = True
    """False if the client chose the name, which must then stay out of the log too."""


@dataclass
class UnknownNames:
    """What the objects of one body have shown so far."""

    ignored: set[str] = field(default_factory=set)
    harmless: set[str] = field(default_factory=set)
    """Names that are known not to be misspelt options, which is slow to find out."""


class Fields(BaseModel, strict=True):
    """A JSON object. Null is the same as absent, and an undeclared field is logged and ignored."""

    UNSUPPORTED: ClassVar[Unsupported] = {}

    def check_unknown(self, unknown: dict[str, object], seen: UnknownNames) -> None:
        """Override it to refuse undeclared fields that would change the answer."""

    def agreed(self, *names: str) -> Any:
        """The value of an option that has several names, or None."""
        given = [(name, value) for name in names if (value := getattr(self, name)) is not None]
        for name, value in given[1:]:
            if value != given[0][1]:
                raise FieldError(f"differs from {given[0][0]}: give only one of them", name)
        return given[0][1] if given else None

    def only_one(self, *names: str) -> Any:
        """The value of whichever of these rival fields was given, or None."""
        given = [name for name in names if getattr(self, name) is not None]
        if len(given) > 1:
            first, second = (type(self).model_fields[name].alias or name for name in given[:2])
            raise FieldError(f"cannot be combined with {first}", second)
        return getattr(self, given[0]) if given else None

    @model_validator(mode="wrap")
    @classmethod
    def _read(cls, value: object, validate: Callable[[Any], Self], info: ValidationInfo) -> Self:
        if not isinstance(value, dict):
            raise wrong_type(value, "an object")
        declared, known, unknown = _declared_names(cls), {}, {}
        for name, entry in value.items():
            if entry is not None and name in declared:
                known[name] = entry
            elif entry is not None:
                unknown[name] = entry
        if not unknown:
            return validate(known)
        refuse_unsupported(unknown, cls.UNSUPPORTED)
        fields, seen = validate(known), info.context
        assert isinstance(seen, UnknownNames)
        fields.check_unknown(unknown, seen)
        names = islice(unknown, max(0, MAX_LOGGED_NAMES - len(seen.ignored)))
        seen.ignored.update(name[: _MAX_NAME_CHARACTERS + 1] for name in names)
        return fields


@cache
def _declared_names(model: type[Fields]) -> frozenset[str]:
    return frozenset(info.alias or name for name, info in model.model_fields.items())


def refuse_unsupported(unknown: dict[str, object], options: Unsupported, prefix: str = "") -> None:
    """Removes the options from `unknown`, and refuses one whose value is not neutral."""
    for name, neutrals in options.items():
        value = unknown.pop(name, None)
        is_boolean = isinstance(value, bool)  # To Python, true equals 1.
        if value is not None and value not in [
            neutral for neutral in neutrals if isinstance(neutral, bool) == is_boolean
        ]:
            but = f", except as {' or '.join(map(json.dumps, neutrals))}" if neutrals else ""
            raise FieldError(f"is not supported{but}", prefix + name, "unsupported_parameter")


def missing(name: str) -> FieldError:
    return FieldError("is required", name, "missing_required_parameter")


def wrong_type(value: object, expected: str) -> FieldError:
    return FieldError(f"must be {expected}, not {_TYPE_NAMES[type(value)]}", code="invalid_type")


def read_fields(
    body: object, model: type[_Fields], convert: Callable[[_Fields], _T]
) -> tuple[_T, set[str]]:
    """Validates and converts a body. Also returns the names that were ignored."""
    if not isinstance(body, dict):
        raise InvalidRequestError("the body must be a JSON object")
    seen = UnknownNames()
    try:
        return convert(model.model_validate(body, context=seen)), seen.ignored
    except ValidationError as error:
        refusal = _bad_request(_first_fault(error))
    except FieldError as error:
        refusal = _bad_request(error)
    raise refusal


def _first_fault(error: ValidationError) -> FieldError:
    first = error.errors(include_url=False)[0]
    kind, value, context = first["type"], first["input"], first.get("ctx", {})
    if isinstance(context.get("error"), FieldError):
        fault: FieldError = context["error"]
    elif kind == "missing":
        fault = missing("")
    elif kind in _EXPECTED_TYPES or (kind == "literal_error" and not isinstance(value, str)):
        fault = wrong_type(value, _EXPECTED_TYPES.get(kind, "a string"))
    elif kind == "literal_error":
        fault = FieldError(f"must be {context['expected']}", code="unsupported_value", got=value)
    elif kind in _BOUNDS:
        fault = FieldError(_BOUNDS[kind].format(**context), got=value or None)
    else:
        fault = FieldError(f"is not valid: {first['msg']}")
    steps = (*first["loc"], fault.name) if fault.name else first["loc"]
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
    in_map = any(isinstance(step, str) and not step.isidentifier() for step in first["loc"])
    return replace(fault, name=path[1:], is_own_name=fault.is_own_name and not in_map)


def _bad_request(fault: FieldError) -> HttpError:
    param = fault.name[: 2 * _MAX_NAME_CHARACTERS]
    message = f"{param} {fault.complaint}"
    return HttpError(
        HTTPStatus.BAD_REQUEST,
        message if fault.got is None else f"{message}, not {reprlib.repr(fault.got)}",
        param=param,
        code=fault.code,
        loggable=message if fault.is_own_name else f"a field {fault.complaint}",
    )


def at_most(entries: int) -> BeforeValidator:
    """Unlike pydantic's `max_length`, this refuses an array or object before reading any of it."""

    def check(value: object) -> object:
        if isinstance(value, list | dict) and len(value) > entries:
            raise FieldError(f"may have at most {entries} entries", got=len(value))
        return value

    return BeforeValidator(check)


def by_json_type(kinds: Mapping[type, Any]) -> PlainValidator:
    """A union. The value's JSON type picks the member, so an error is about that member alone."""
    adapters = {json_type: TypeAdapter(kind) for json_type, kind in kinds.items()}
    expected = " or ".join(_TYPE_NAMES[json_type] for json_type in kinds)

    def validate(value: object, info: ValidationInfo) -> object:
        if type(value) not in adapters:
            raise wrong_type(value, expected)
        return adapters[type(value)].validate_python(value, strict=True, context=info.context)

    return PlainValidator(validate)


def one_or_batch(kind: Any, is_batch: Callable[[list[Any]], bool] | None = None) -> PlainValidator:
    """A `kind`, or an array of them. `is_batch` tells which, where a `kind` may be an array too."""
    one: TypeAdapter[Any] = TypeAdapter(kind)
    batch: TypeAdapter[Any] = TypeAdapter(Annotated[Array[kind], at_most(MAX_BATCH)])

    def validate(value: object, info: ValidationInfo) -> object:
        batched = isinstance(value, list) and (is_batch is None or is_batch(value))
        return (batch if batched else one).validate_python(value, strict=True, context=info.context)

    return PlainValidator(validate)


def _within_64_bits(value: object) -> object:
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise FieldError("must fit in 64 bits")
    return value


def _whole_number(value: object) -> object:
    """Some languages have only one type of number, and write 5 as 5.0."""
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)
    return _within_64_bits(value)


def _json_text(value: object) -> str:
    """Writes piece by piece, so that a huge schema is refused early."""
    if not isinstance(value, dict):
        raise wrong_type(value, "an object")
    text = io.StringIO()
    for piece in json.JSONEncoder(ensure_ascii=False).iterencode(value):
        text.write(piece)
        if text.tell() > MAX_GRAMMAR_CHARACTERS:
            raise FieldError(f"is over the limit of {MAX_GRAMMAR_CHARACTERS} characters")
    return text.getvalue()


Array = Annotated[list[_T], Field(fail_fast=True)]
Integer = Annotated[int, BeforeValidator(_whole_number)]
Number = Annotated[float, BeforeValidator(_within_64_bits)]
SchemaText = Annotated[str, PlainValidator(_json_text)]
"""A JSON schema, which comes as an object and is kept as text."""
