"""What OpenAI's two generating routes both take, with the extensions of vLLM and SGLang."""

import json
import reprlib
import uuid
from dataclasses import dataclass, replace
from functools import partial
from http import HTTPStatus

from truedraft_cluster.frontdoor.http import options
from truedraft_cluster.frontdoor.http.chat_messages import content
from truedraft_cluster.frontdoor.http.errors import HttpError, bad_field
from truedraft_cluster.frontdoor.http.fields import (
    Fields,
    array,
    boolean,
    integer,
    keyword,
    record,
    string,
)
from truedraft_cluster.frontdoor.request import (
    Constraint,
    GenerationRequest,
    JsonObject,
    JsonSchema,
    OneOf,
)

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
    request_id = fields.either("request_id", "rid", kind=options.request_id)
    # Two names for the client's own user. Either may come alone, and they need not agree.
    user, identifier = (fields.get(name, string, "") for name in ("user", "safety_identifier"))
    return replace(
        options.read_sampling(fields),
        max_tokens=fields.either(*_MAX_TOKENS, *_PREDICT, kind=partial(_tokens, fewest_tokens)),
        seed=fields.either("seed", "random_seed", kind=options.seed),
        min_tokens=fields.either("min_tokens", "min_new_tokens", kind=integer),
        prompt_logprobs=fields.optional("prompt_logprobs", options.alternatives),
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
        "guided_json": options.schema,
        "guided_regex": options.regex,
        "guided_choice": _choice,
        "json_schema": options.schema,
        "regex": options.regex,
    }
    return options.only_constraint({name: fields.optional(name, kinds[name]) for name in kinds})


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
    schema = fields.optional("schema", options.json_text)
    strict = fields.get("strict", boolean, False)
    if schema is not None:
        return JsonSchema(schema, strict)
    if misplaced := [name for name in _SCHEMA_KEYWORDS if name in fields.unread()]:
        raise bad_field(fields.path(misplaced[0]), "belongs within schema", "unknown_parameter")
    return JsonObject()


def _structured_outputs(fields: Fields) -> Constraint | None:
    kinds = {
        "json": options.schema,
        "json_object": _any_object,
        "regex": options.regex,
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
    return options.only_constraint(given)


def _any_object(value: object, path: str) -> Constraint | None:
    return JsonObject() if boolean(value, path) else None


def _choice(value: object, path: str) -> Constraint:
    return OneOf(array(string)(value, path))
