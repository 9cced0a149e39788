"""What OpenAI's routes share, with the extensions of vLLM and SGLang."""

import json
import reprlib
import time
import uuid
from collections.abc import Sequence
from dataclasses import replace
from http import HTTPStatus
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidateAs

from truedraft_cluster.api.http.body import (
    Array,
    FieldError,
    Fields,
    Integer,
    SchemaText,
    UnknownNames,
    at_most,
    by_json_type,
    missing,
)
from truedraft_cluster.api.http.endpoint import CallBody, Json, Part
from truedraft_cluster.api.http.errors import HttpError
from truedraft_cluster.api.http.options import (
    NO_MEDIA,
    ImageUrl,
    PictureUrl,
    RegexConstraint,
    RequestId,
    SamplingFields,
    SchemaConstraint,
    Seed,
    TopLogprobs,
)
from truedraft_cluster.frontend.service import Generation
from truedraft_cluster.protocol.limits import MAX_GRAMMAR_CHARACTERS
from truedraft_cluster.protocol.request import (
    Constraint,
    Content,
    GenerationRequest,
    JsonObject,
    JsonSchema,
    OneOf,
    Picture,
    join_parts,
)

_SCHEMA_KEYWORDS = ("type", "properties", "items", "enum", "anyOf", "oneOf", "allOf", "$ref")
_MEDIA_TYPES = tuple(
    name
    for medium in ("image", "video", "audio", "file")
    for name in (medium, f"{medium}_url", f"{medium}_embeds", f"input_{medium}")
    if name not in ("image_url", "input_image")
)


def check_model(asked: str, served: str) -> None:
    if asked != served:
        raise HttpError(
            HTTPStatus.NOT_FOUND,
            f"the model {reprlib.repr(asked)} is not served here: this server has {served!r}",
            param="model",
            loggable="the model is not served here",
            code="model_not_found",
        )


def not_media(kind: object) -> object:
    if kind in _MEDIA_TYPES:
        raise FieldError(f"{kind!r} is not supported: {NO_MEDIA}", code="unsupported_value")
    return kind


class _TextPart(Fields):
    type: Annotated[
        Literal["text", "input_text", "output_text", "refusal"], BeforeValidator(not_media)
    ]
    text: str | None = None
    refusal: str | None = None

    def to_text(self) -> str:
        name, text = ("refusal", self.refusal) if self.type == "refusal" else ("text", self.text)
        if text is None:
            raise missing(name)
        return text


class ContentPart(_TextPart):
    UNSUPPORTED: ClassVar = ImageUrl.UNSUPPORTED

    type: Annotated[  # type: ignore[assignment]
        Literal["text", "input_text", "output_text", "refusal", "image_url", "input_image"],
        BeforeValidator(not_media),
    ]
    image_url: PictureUrl | None = None
    detail: str | None = None

    def to_part(self) -> str | Picture:
        if self.type not in ("image_url", "input_image"):
            return self.to_text()
        if self.image_url is None:
            raise missing("image_url")
        return replace(self.image_url, detail=self.detail or self.image_url.detail)


_TextParts = Array[Annotated[str, ValidateAs(_TextPart, _TextPart.to_text)]]
_Text = Annotated[
    str, by_json_type({str: str, list: Annotated[_TextParts, AfterValidator("".join)]})
]
_Parts = Array[Annotated[str | Picture, ValidateAs(ContentPart, ContentPart.to_part)]]
MessageContent = Annotated[
    Content, by_json_type({str: str, list: Annotated[_Parts, AfterValidator(join_parts)]})
]
_Choices = Annotated[OneOf, ValidateAs(Array[str], OneOf), at_most(MAX_GRAMMAR_CHARACTERS)]
_PredictLimit = Annotated[Integer, AfterValidator(lambda count: None if count == -1 else count)]
"""In llama.cpp and Ollama, -1 is the default."""


class _Prediction(Fields):
    type: Literal["content"]
    content: _Text


class _NamedSchema(Fields):
    schema_: SchemaText | None = Field(None, alias="schema")
    strict: bool = False

    def check_unknown(self, unknown: dict[str, object], seen: UnknownNames) -> None:
        for name in _SCHEMA_KEYWORDS:
            if name in unknown and self.schema_ is None:
                raise FieldError("belongs within schema", name, "unknown_parameter")


class ResponseFormat(_NamedSchema):
    """OpenAI nests `schema` and `strict` in `json_schema`. llama.cpp has them beside the type."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None

    def to_constraint(self) -> Constraint | None:
        if self.type == "text":
            return None
        if self.type == "json_schema" and self.json_schema is None and self.schema_ is None:
            raise missing("json_schema")
        nested = self.json_schema or self
        schema = nested.schema_ or self.schema_
        return JsonSchema(schema, self.strict or nested.strict) if schema else JsonObject()


def _without_unused_schema(value: object) -> object:
    """A client that switches the type to text may leave its schema behind, which is ignored."""
    return {"type": "text"} if isinstance(value, dict) and value.get("type") == "text" else value


class _StructuredOutputs(Fields):
    json_: SchemaConstraint | None = Field(None, alias="json")
    json_object: Annotated[
        JsonObject | None, ValidateAs(bool, lambda wanted: JsonObject() if wanted else None)
    ] = None
    regex: RegexConstraint | None = None
    choice: _Choices | None = None

    def check_unknown(self, unknown: dict[str, object], seen: UnknownNames) -> None:
        """Whatever else stands in this object is meant to constrain the answer."""
        for name, value in unknown.items():
            if value not in (False, ""):
                code = "unsupported_parameter"
                raise FieldError("is not supported", name, code, is_own_name=False)

    def to_constraint(self) -> Constraint | None:
        constraint: Constraint | None = self.only_one("json_", "json_object", "regex", "choice")
        return constraint


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAiFields(SamplingFields):
    ID_PREFIX: ClassVar[str]
    ID_SEPARATOR: ClassVar = "-"
    FEWEST_TOKENS: ClassVar[int]
    NAMES: ClassVar = SamplingFields.NAMES | {
        "max_tokens": (
            *("max_completion_tokens", "max_tokens", "max_new_tokens", "max_output_tokens"),
            *("n_predict", "num_predict"),
        ),
        "min_tokens": ("min_tokens", "min_new_tokens"),
        "seed": ("seed", "random_seed"),
        "request_id": ("request_id", "rid"),
        "user": ("user", "safety_identifier"),
        "constraint": (
            *("response_format", "structured_outputs"),
            *("guided_json", "guided_regex", "guided_choice", "json_schema", "regex"),
        ),
    }

    model: str | None = None
    max_completion_tokens: Integer | None = None
    max_tokens: Integer | None = None
    max_new_tokens: Integer | None = None
    max_output_tokens: Integer | None = None
    n_predict: _PredictLimit | None = None
    num_predict: _PredictLimit | None = None
    min_tokens: Integer | None = None
    min_new_tokens: Integer | None = None
    seed: Seed | None = None
    random_seed: Seed | None = None
    request_id: RequestId | None = None
    rid: RequestId | None = None
    user: str | None = None
    safety_identifier: str | None = None
    cache_salt: str = ""
    prompt_logprobs: TopLogprobs | None = None
    prediction: _Prediction | None = None
    response_format: Annotated[
        Constraint | None,
        ValidateAs(ResponseFormat, ResponseFormat.to_constraint),
        BeforeValidator(_without_unused_schema),
    ] = None
    structured_outputs: Annotated[
        Constraint | None, ValidateAs(_StructuredOutputs, _StructuredOutputs.to_constraint)
    ] = None
    guided_json: SchemaConstraint | None = None
    guided_regex: RegexConstraint | None = None
    guided_choice: _Choices | None = None
    json_schema: SchemaConstraint | None = None
    regex: RegexConstraint | None = None
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions.model_construct)
    return_token_ids: bool = False

    def openai_request(self, model_name: str) -> GenerationRequest:
        """The route fills in the prompt and its own fields."""
        check_model(model_name if self.model is None else self.model, model_name)
        max_tokens = self.option("max_tokens")
        if max_tokens is not None and max_tokens < self.FEWEST_TOKENS:
            name = self.paths()["max_tokens"]
            raise FieldError(f"must be at least {self.FEWEST_TOKENS}", name, got=max_tokens)
        # Both name the client's own user, but they need not agree.
        user = self.user or ""
        if self.safety_identifier:
            user = json.dumps([user, self.safety_identifier], ensure_ascii=False)
        new_id = f"{self.ID_PREFIX}{self.ID_SEPARATOR}{uuid.uuid4().hex}"
        return replace(
            self.request(),
            max_tokens=max_tokens,
            min_tokens=self.option("min_tokens"),
            seed=self.option("seed"),
            prompt_logprobs=self.prompt_logprobs,
            constraint=self.only_one(*self.NAMES["constraint"]),
            prediction=self.prediction.content if self.prediction else None,
            cache_salt=self.cache_salt,
            user=user,
            request_id=self.option("request_id") or new_id,
        )


class OpenAiBody(OpenAiFields, CallBody):
    """The body of a route that keeps nothing between requests."""


class Envelope:
    """What surrounds the choices in a response or a chunk: its identity, usage and warnings."""

    def __init__(
        self,
        call_id: str | None,
        model_name: str,
        generations: Sequence[Generation],
        options: StreamOptions,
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
        self._options = options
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
        if self._options.continuous_usage_stats:
            return self.response(kind, [choice])
        chunk = self._opening(kind) | {"choices": [choice]}
        return chunk | {"usage": None} if self._options.include_usage else chunk

    def last_chunks(self, kind: str) -> list[Json]:
        return [self.response(kind, [])] if self._options.include_usage else []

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
