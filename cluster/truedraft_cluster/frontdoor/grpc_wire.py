"""Parses a request's bytes, more strictly than protobuf does."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from truedraft_cluster.frontdoor.errors import InvalidRequestError
from truedraft_cluster.frontdoor.limits import MAX_PROTO_FIELDS, MAX_PROTO_NUMBERS

_Message = TypeVar("_Message", bound=Message)

_MESSAGES_TO_SEARCH = 10_000
_FIELD_BYTES, _NUMBER_BYTES = 100, 8
_CONTINUING = bytes(range(0x80, 0x100))
# Protobuf's wire types.
_VARINT, _LENGTH_PREFIXED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def decode(kind: type[_Message], wire: bytes) -> _Message:
    return refuse_unknown_fields(parse(kind, wire))


def parse(kind: type[_Message], wire: bytes) -> _Message:
    try:
        return kind.FromString(wire)
    except DecodeError as error:
        raise InvalidRequestError(f"the request is malformed: {error}") from None


def refuse_unknown_fields(message: _Message) -> _Message:
    """Protobuf passes over them, which would drop a newer client's options unnoticed."""
    whole = message.SerializeToString()
    message.DiscardUnknownFields()
    if message.ByteSize() == len(whole):
        return message
    parts = islice(_parts(message.FromString(whole)), _MESSAGES_TO_SEARCH)
    raise unknown(next(filter(None, map(unknown_field, parts)), "a field"))


def unknown_field(message: Message) -> str | None:
    """Names the first of the message's own."""
    fields = UnknownFieldSet(message)
    return f"field {fields[0].field_number} of {message.DESCRIPTOR.name}" if len(fields) else None


def unknown(what: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"the request has {what}, which this server does not know: is the client newer?"
    )


def _parts(message: Message) -> Iterator[Message]:
    yield message
    for field, value in message.ListFields():
        if field.message_type and not field.message_type.GetOptions().map_entry:
            for part in [value] if isinstance(value, Message) else value:
                yield from _parts(part)


def weigh(kind: type[Message], wire: bytes) -> int:
    """About how many bytes it takes once parsed. Call it before parsing a long request.

    Given millions of tiny messages, protobuf would take a gigabyte and hold the GIL for a second.
    """
    fields = numbers = 0
    try:
        for packed in _fields(kind.DESCRIPTOR, memoryview(wire)):
            fields, numbers = fields + 1, numbers + packed
            if fields > MAX_PROTO_FIELDS:
                raise InvalidRequestError(
                    f"the request has over {MAX_PROTO_FIELDS} fields and list items"
                )
    except DecodeError as error:
        raise InvalidRequestError(f"the request is malformed: {error}") from None
    if numbers > MAX_PROTO_NUMBERS:
        raise InvalidRequestError(f"the request has over {MAX_PROTO_NUMBERS} token ids")
    # Text is held by protobuf, and again once it has been read.
    return 2 * len(wire) + _FIELD_BYTES * fields + _NUMBER_BYTES * numbers


def _fields(descriptor: Any, wire: memoryview) -> Iterator[int]:
    """For each field, at any depth, how many numbers are packed in it."""
    at = 0
    while at < len(wire):
        tag, at = _varint(wire, at)
        number, wire_type = divmod(tag, 8)
        packed = 0
        if wire_type == _VARINT:
            _, at = _varint(wire, at)
        elif wire_type == _LENGTH_PREFIXED:
            length, start = _varint(wire, at)
            at = start + length
            field = descriptor.fields_by_number.get(number) if number < 2**29 else None
            if field and field.message_type:
                yield from _fields(field.message_type, wire[start:at])
            elif field and field.type != field.TYPE_STRING:
                packed = len(bytes(wire[start:at]).translate(None, _CONTINUING))
        else:
            at += _FIXED_BYTES.get(wire_type, 0)
        yield packed


def _varint(wire: memoryview, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for index, byte in enumerate(wire[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise DecodeError("a number does not end")
