"""The limits on a request, and the checks that refuse a value outside its range.

Each limit is set well above real use, and docs/limits.md states it.
"""

from collections.abc import Iterable, Sized

from truedraft_cluster.protocol.errors import InvalidRequestError

MAX_BODY_BYTES = 48 * 2**20
"""Enough for the largest picture in base64."""
MAX_NESTING = 64
"""Of arrays and objects, in a body, a schema or any other JSON."""
MAX_JSON_VALUES = 2**21
MAX_JSON_ARRAYS = 2**17
MAX_PROTO_FIELDS = 2**20
MAX_PROTO_NUMBERS = 2**22
"""In packed lists, each of which is one field."""
MAX_GRAMMAR_CHARACTERS = 2**18
"""Of a schema, a regex, all choices together or all tools together."""
MAX_TAG_GRAMMAR_CHARACTERS = 2**22
"""Of the grammar for calls in tags, where each argument repeats the schemas that it refers to."""
MAX_FORCED_CHARACTERS = 2**13
"""Of text with no choice in it. A grammar that may have more is served, but forces no tokens."""
MAX_CHOICES = 128
MAX_BATCH = 1024
"""Choices over all the prompts of one call."""
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_LOGIT_BIASES = 1024
MAX_MESSAGES = 2**16
MAX_TOOLS = 256
MAX_NAME_CHARACTERS = 256
"""Of a request id, a cache salt or a tool's name."""
MAX_METADATA_ENTRIES = 16
MAX_METADATA_CHARACTERS = 512
"""Of a key or a value."""
MAX_TOKENIZE_CHARACTERS = 2**21
MAX_CHARACTERS_PER_TOKEN = 16
"""Of the context, for a prompt that is longer than `MAX_TOKENIZE_CHARACTERS`."""
MAX_DETOKENIZE_TOKENS = 2**20
MAX_TEMPLATE_SECONDS = 10
"""Of processor time, for the chat template to render one request."""
MAX_GRAMMAR_SECONDS = 5.0
"""Of processor time, to compile a grammar and compute its first mask."""
MAX_PICTURES = 128
"""In one prompt."""
MAX_PICTURE_BYTES = 32 * 2**20
MAX_PICTURE_PIXELS = 2**26
MAX_ASPECT_RATIO = 200
MAX_PICTURE_SECONDS = 20
"""Of processor time, to decode and resize one picture."""
FETCH_SECONDS = 30.0
"""For all the pictures that a prompt gives by URL."""
MAX_QUEUED_REQUESTS = 1024
"""Choices that may wait, beyond those that the replica runs at once."""

MAX_UPLOADS_BYTES = 256 * 2**20
"""Of all the bodies and gRPC requests that are arriving or wait to be parsed."""
MAX_REQUESTS_BYTES = 512 * 2**20
"""Of all open requests, parsed and tokenized."""
MAX_ANSWERS_BYTES = 512 * 2**20
"""Of all the output that has not been sent."""
MAX_ANSWER_BYTES = 256 * 2**20
"""The same, for one call."""
MAX_STORE_BYTES = 256 * 2**20
"""Of all stored responses, with their conversations."""
MAX_STORED_BYTES = 64 * 2**20
"""The same, for one response."""
MAX_CONNECTIONS = 4096
"""On each port."""
IDLE_SECONDS = 75.0
"""Longer than clients and proxies keep an idle connection, or one could close as they reuse it."""
UPLOAD_SECONDS = 30.0
"""How far an HTTP body may fall behind `MIN_UPLOAD_RATE`."""
MIN_UPLOAD_RATE = 256
"""Bytes a second."""
GRPC_UPLOAD_SECONDS = 120.0
"""For a whole request, because gRPC does not show how far one has got."""
READER_SECONDS = 60.0
"""How long a client may leave its answer unread once the connection's buffers are full."""
SLOW_READER_SECONDS = 600.0
"""The same, while no more than `SLOW_READER_BYTES` wait for it.

TCP shows a reader's progress only in steps of 64 KiB or more, which is hundreds of events.
"""
SLOW_READER_BYTES = 8 * 2**20
STALL_SECONDS = 2.0
"""A client that keeps the server waiting for longer gives way to others when room is short."""


def check_range(param: str, value: float, lowest: float, highest: float, what: str = "") -> None:
    """NaN is in no range. The message calls the value `what`, or else by its `param`."""
    if not lowest <= value <= highest:
        raise InvalidRequestError(
            f"{what or param} must be from {lowest} to {highest}, not {value}",
            param=param,
            loggable=f"{param} is out of range",
        )


def check_at_least(param: str, value: int, lowest: int) -> None:
    if not value >= lowest:
        raise InvalidRequestError(
            f"{param} must be at least {lowest}, not {value}",
            param=param,
            loggable=f"{param} is out of range",
        )


def check_size(param: str, value: Sized, limit: int, unit: str = "entries", what: str = "") -> None:
    if len(value) > limit:
        raise InvalidRequestError(
            f"{what or param} has {len(value)} {unit}, over the limit of {limit}",
            param=param,
            loggable=f"{param} is too long",
        )


def check_tokens(param: str, ids: Iterable[int], vocab_size: int, what: str = "") -> None:
    for position, token in enumerate(ids):
        if not 0 <= token < vocab_size:
            check_token(param, token, vocab_size, f"at position {position} of {what or param}")


def check_token(param: str, token: int, vocab_size: int, where: str) -> None:
    if not 0 <= token < vocab_size:
        raise InvalidRequestError(
            f"token id {token}, {where}, is outside the vocabulary of {vocab_size} tokens",
            param=param,
            loggable=f"{param} has a token id outside the vocabulary",
        )
