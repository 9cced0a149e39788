"""What OpenAI's two generating routes both take, with the extensions of vLLM and SGLang.

What surrounds the choices in an OpenAI response or chunk.

Logprobs in the layouts of OpenAI's chat and completions, and of vLLM's `prompt_logprobs`.

Where tokens start in a text, counted in characters.
"""

import codecs
import json
import math
import reprlib
import time
import uuid
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from http import HTTPStatus

from truedraft_cluster.api.http import body
from truedraft_cluster.api.http.body import Fields, array, boolean, integer, keyword, record, string
from truedraft_cluster.api.http.endpoint import Part
from truedraft_cluster.api.http.errors import HttpError, Json, bad_field
from truedraft_cluster.api.http.openai_messages import content
from truedraft_cluster.frontend.service import Generation
from truedraft_cluster.frontend.tokenizer import Vocabulary
from truedraft_cluster.protocol.request import (
    Constraint,
    GenerationRequest,
    JsonObject,
    JsonSchema,
    OneOf,
)
from truedraft_cluster.scheduler.detokenizer import Detokenizer
from truedraft_workers.protocol.plan import Logprob

_MAX_TOKENS = ("max_completion_tokens", "max_tokens", "max_new_tokens", "max_output_tokens")
# -1 is their default.
_PREDICT = ("n_predict", "num_predict")
_NEUTRAL_STRUCTURES = (False, "")
_SCHEMA_KEYWORDS = ("type", "properties", "items", "enum", "anyOf", "oneOf", "allOf", "$ref")


@dataclass(frozen=True)
class Presentation:
    """What a request asks of the response, and not of the model."""

    stream: bool
    final_usage: bool
    continuous_usage: bool
    token_ids: bool


def check_model(asked: str, served: str) -> None:
    if asked != served:
        raise HttpError(
            HTTPStatus.NOT_FOUND,
            f"the model {reprlib.repr(asked)} is not served here: this server has {served!r}",
            param="model",
            code="model_not_found",
        )


def read_options(
    fields: Fields, model_name: str, id_prefix: str, fewest_tokens: int
) -> GenerationRequest:
    check_model(fields.get("model", string, model_name), model_name)
    request_id = fields.either("request_id", "rid", kind=body.request_id)
    # Two names for the client's own user. Either may come alone, and they need not agree.
    user, identifier = (fields.get(name, string, "") for name in ("user", "safety_identifier"))
    return replace(
        body.read_sampling(fields),
        max_tokens=fields.either(*_MAX_TOKENS, *_PREDICT, kind=partial(_tokens, fewest_tokens)),
        seed=fields.either("seed", "random_seed", kind=body.seed),
        min_tokens=fields.either("min_tokens", "min_new_tokens", kind=integer),
        prompt_logprobs=fields.optional("prompt_logprobs", body.alternatives),
        constraint=_constraint(fields),
        prediction=fields.optional("prediction", record(_prediction)),
        cache_salt=fields.get("cache_salt", string, ""),
        user=json.dumps([user, identifier], ensure_ascii=False) if identifier else user,
        request_id=f"{id_prefix}-{uuid.uuid4().hex}" if request_id is None else request_id,
    )


def read_presentation(fields: Fields) -> Presentation:
    stream = fields.get("stream", boolean, False)
    final, continuous = fields.get("stream_options", record(_usage_options), (False, False))
    return Presentation(stream, final, continuous, fields.get("return_token_ids", boolean, False))


def _tokens(fewest: int, value: object, path: str) -> int | None:
    if (count := integer(value, path)) == -1 and path in _PREDICT:
        return None
    if count < fewest:
        raise bad_field(path, f"must be at least {fewest}, not {count}")
    return count


def _usage_options(fields: Fields) -> tuple[bool, bool]:
    final = fields.get("include_usage", boolean, False)
    return final, fields.get("continuous_usage_stats", boolean, False)


def _prediction(fields: Fields) -> str:
    fields.required("type", keyword("content"))
    return fields.required("content", content)


def _constraint(fields: Fields) -> Constraint | None:
    kinds = {
        "response_format": record(_response_format),
        "structured_outputs": record(_structured_outputs),
        "guided_json": body.schema,
        "guided_regex": body.regex,
        "guided_choice": _choice,
        "json_schema": body.schema,
        "regex": body.regex,
    }
    return body.only_constraint({name: fields.optional(name, kinds[name]) for name in kinds})


def _response_format(fields: Fields) -> Constraint | None:
    kind = fields.required("type", keyword("text", "json_object", "json_schema"))
    if kind == "text":
        return None
    # llama.cpp takes the schema beside the type.
    beside = _json_schema(fields)
    if kind == "json_object" or isinstance(beside, JsonSchema):
        return fields.get("json_schema", record(_json_schema), beside)
    return fields.required("json_schema", record(_json_schema))


def _json_schema(fields: Fields) -> Constraint:
    schema = fields.optional("schema", body.json_text)
    strict = fields.get("strict", boolean, False)
    if schema is not None:
        return JsonSchema(schema, strict)
    if misplaced := [name for name in _SCHEMA_KEYWORDS if name in fields.unread()]:
        raise bad_field(fields.path(misplaced[0]), "belongs within schema", "unknown_parameter")
    return JsonObject()


def _structured_outputs(fields: Fields) -> Constraint | None:
    kinds = {
        "json": body.schema,
        "json_object": _any_object,
        "regex": body.regex,
        "choice": _choice,
    }
    given = {fields.path(name): fields.optional(name, kinds[name]) for name in kinds}
    # Whatever else stands here is meant to constrain the answer.
    for name, value in fields.unread().items():
        if value not in _NEUTRAL_STRUCTURES:
            # Not `bad_field`, which would let the log have a name that the client chose.
            raise HttpError(
                HTTPStatus.BAD_REQUEST,
                f"structured_outputs has {reprlib.repr(name)}, which is not supported",
                param=fields.path(name),
                code="unsupported_parameter",
            )
    return body.only_constraint(given)


def _any_object(value: object, path: str) -> Constraint | None:
    return JsonObject() if boolean(value, path) else None


def _choice(value: object, path: str) -> Constraint:
    return OneOf(array(string)(value, path))


class Envelope:
    def __init__(
        self,
        call_id: str | None,
        model_name: str,
        generations: Sequence[Generation],
        presentation: Presentation,
    ) -> None:
        seeds = {generation.seed for generation in generations}
        self._header: Json = {
            "id": call_id,
            "created": int(time.time()),
            "model": model_name,
            "system_fingerprint": generations[0].rank.system_fingerprint,
            "exact": generations[0].rank.exact,
            "seed": seeds.pop() if len(seeds) == 1 else None,
        }
        # All the prompts of a call have the same schema.
        self._warnings = generations[0].warnings
        self._presentation = presentation
        self._prompt_tokens = sum(len(generation.prompt_ids) for generation in generations)
        self._completion_tokens = self._reasoning_tokens = self._accepted = self._rejected = 0
        self._cached_tokens: dict[int, int] = {}

    def count(self, part: Part) -> None:
        """Adds a part to the usage."""
        update, finish = part.delta.update, part.delta.update.finish
        self._completion_tokens += len(update.token_ids)
        self._reasoning_tokens += part.delta.reasoning_tokens
        # A prompt counts once, and its later choices may find what the first has just cached.
        if part.delta.choice == 0:
            self._cached_tokens[part.prompt] = (finish or update).cached_tokens
        if finish is not None:
            self._accepted += finish.spec.num_correct_drafts
            self._rejected += finish.spec.num_proposed_drafts - finish.spec.num_correct_drafts

    def response(self, kind: str, choices: Sequence[Json]) -> Json:
        return self._opening(kind) | {"choices": choices, "usage": self._usage()}

    def chunk(self, kind: str, choice: Json) -> Json:
        if self._presentation.continuous_usage:
            return self.response(kind, [choice])
        chunk = self._opening(kind) | {"choices": [choice]}
        return chunk | {"usage": None} if self._presentation.final_usage else chunk

    def last_chunks(self, kind: str) -> list[Json]:
        return [self.response(kind, [])] if self._presentation.final_usage else []

    def _opening(self, kind: str) -> Json:
        """In a stream, only the first chunk has the warnings."""
        warnings, self._warnings = self._warnings, ()
        return self._header | {"object": kind} | ({"warnings": warnings} if warnings else {})

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens.values())},
            "completion_tokens_details": {
                "reasoning_tokens": self._reasoning_tokens,
                "accepted_prediction_tokens": self._accepted,
                "rejected_prediction_tokens": self._rejected,
            },
        }


TokenBytes = Callable[[int], bytes]

# What OpenAI reports for a token that is out of the question.
_IMPOSSIBLE = -9999.0


def finite(logprob: float) -> float:
    """JSON has no infinity."""
    return logprob if math.isfinite(logprob) else _IMPOSSIBLE


def token_text(data: bytes) -> str:
    """Parts of characters are spelled out, so that different tokens keep different names."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def chat_logprobs(logprobs: Sequence[Logprob], token_bytes: TokenBytes) -> Json:
    def entry(token: int, logprob: float) -> Json:
        data = token_bytes(token)
        return {"token": token_text(data), "bytes": list(data), "logprob": finite(logprob)}

    def position(each: Logprob) -> Json:
        top = [entry(*alternative) for alternative in each.top]
        return entry(each.token, each.logprob) | {"top_logprobs": top}

    # Made all at once, so many objects would set off full collections, which stop every thread.
    return {"content": [partial(position, each) for each in logprobs], "refusal": None}


def completion_logprobs(
    tokens: Sequence[int],
    logprobs: Sequence[Logprob | None],
    offsets: Sequence[int],
    token_bytes: TokenBytes,
) -> Json:
    def top(each: Logprob) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, logprob in (*each.top, (each.token, each.logprob)):
            named.setdefault(token_text(token_bytes(token)), finite(logprob))
        return named

    return {
        "tokens": [token_text(token_bytes(token)) for token in tokens],
        "token_logprobs": [each and finite(each.logprob) for each in logprobs],
        "top_logprobs": [each and top(each) for each in logprobs],
        "text_offset": offsets,
    }


def prompt_logprobs(logprobs: Sequence[Logprob], token_bytes: TokenBytes) -> list[Json | None]:
    def position(each: Logprob) -> Json:
        ranks = {token: rank for rank, (token, _) in enumerate(each.top, 1)}
        return {
            str(token): {
                "logprob": finite(logprob),
                "rank": ranks.get(token),
                "decoded_token": token_text(token_bytes(token)),
            }
            for token, logprob in ((each.token, each.logprob), *each.top)
        }

    return [None, *map(position, logprobs)]


class _Cursor:
    """The tokens that share a character all start where it does."""

    def __init__(self, position: int) -> None:
        self.position = position
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def advance(self, data: bytes) -> int:
        """Returns where `data` starts."""
        unfinished, _ = self._decoder.getstate()
        text = self._decoder.decode(data)
        # Bytes that these fail to finish become a replacement mark, which comes first.
        offset = self.position + bool(unfinished and text.startswith("\ufffd"))
        self.position += len(text)
        return offset


def decoded_offsets(text: str, ids: Sequence[int], vocabulary: Vocabulary) -> list[int]:
    """In the text that the ids decode to, which may lack the space before its first word."""
    cursor = _Cursor(0)
    offsets = [cursor.advance(vocabulary.token_bytes(token)) for token in ids]
    dropped = max(0, cursor.position - len(text))
    return [max(0, offset - dropped) for offset in offsets]


def encoded_offsets(text: str, ids: Sequence[int], vocabulary: Vocabulary) -> list[int]:
    """In the text that the ids were made from.

    The tokenizer's own offsets go wrong after a byte that its vocabulary lacks. They serve only
    for tokens that the text does not spell: a BOS, an added space, or a normalized character.
    """
    spellings = [vocabulary.token_bytes(token) for token in ids]
    used = set(b"".join(spellings))
    kept = [(byte, at) for at, c in enumerate(text) for byte in c.encode() if byte in used]
    data, positions = bytes(byte for byte, _ in kept), [at for _, at in kept]
    offsets = [0]
    cursor: int | None = 0
    for spelling, start in zip(spellings, vocabulary.starts(text), strict=False):
        at = bisect_left(positions, start) if cursor is None else cursor
        spelled = bool(spelling) and data.startswith(spelling, at)
        offsets.append(max(offsets[-1], positions[at] if spelled else start))
        cursor = at + len(spelling) if spelled else None
    return offsets[1:]


class OutputOffsets:
    """Decodes the answer again, since the text that tokens release waits while it may be a stop."""

    def __init__(self, vocabulary: Vocabulary, detokenizer: Detokenizer, start: int) -> None:
        self._token_bytes = vocabulary.token_bytes
        self._detokenizer = detokenizer
        self._decoded = start
        self._cursor = _Cursor(start)

    def extend(self, ids: Sequence[int]) -> list[int]:
        return [self._advance(token) for token in ids]

    def _advance(self, token: int) -> int:
        shown = self._detokenizer.shows(token)
        offset = self._cursor.advance(self._token_bytes(token) if shown else b"")
        start, piece = self._decoded, self._detokenizer.push(token)
        self._decoded += len(piece)
        if piece and not self._detokenizer.holds_text:
            # Decoders drop a first space, and each has its own way with bad bytes.
            offset = max(start, offset + self._decoded - self._cursor.position)
            self._cursor = _Cursor(self._decoded)
        return offset
