"""SGLang's `/generate` and `/abort_request`."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AfterValidator, Field, ValidateAs

from truedraft_cluster.api.http.body import (
    Array,
    FieldError,
    Fields,
    Integer,
    at_most,
    by_json_type,
    one_or_batch,
)
from truedraft_cluster.api.http.endpoint import Call, CallBody, Json, Part
from truedraft_cluster.api.http.logprobs import finite, token_text
from truedraft_cluster.api.http.options import (
    Media,
    PictureUrl,
    RegexConstraint,
    RequestId,
    SamplingFields,
    SchemaConstraint,
    Seed,
    TokenPrompt,
    TopLogprobs,
    is_prompt_batch,
)
from truedraft_cluster.frontend.service import Generation, Service
from truedraft_cluster.protocol.engine import Finish
from truedraft_cluster.protocol.limits import MAX_PICTURES
from truedraft_cluster.protocol.request import (
    GenerationRequest,
    Picture,
    Prompt,
    TextAndPictures,
    Tokens,
)
from truedraft_workers.protocol.plan import Logprob

_DEFAULT_MAX_NEW_TOKENS = 128
# Past this size, a reader that has fallen behind is spared events that the next would repeat.
_ALWAYS_SENT_SIZE = 256

_T = TypeVar("_T")

_Entry = tuple[float | None, int, str | None]
"""A logprob, its token, and the token's text if that was asked for."""


class _SamplingParams(SamplingFields):
    NAMES: ClassVar = SamplingFields.NAMES | {
        "max_tokens": ("max_new_tokens",),
        "min_tokens": ("min_new_tokens",),
        "seed": ("sampling_seed",),
        "constraint": ("json_schema", "regex"),
    }

    max_new_tokens: Annotated[Integer, Field(ge=0)] | None = None
    min_new_tokens: Integer | None = None
    sampling_seed: Seed | None = None
    json_schema: SchemaConstraint | None = None
    regex: RegexConstraint | None = None

    def to_request_and_paths(self) -> tuple[GenerationRequest, dict[str, str]]:
        request = replace(
            self.request(),
            max_tokens=self.max_new_tokens,
            default_max_tokens=_DEFAULT_MAX_NEW_TOKENS,
            min_tokens=self.min_new_tokens,
            seed=self.sampling_seed,
            constraint=self.only_one("json_schema", "regex"),
        )
        # The paths have no index, because in a batch the message says which entry it means.
        return request, self.paths("sampling_params.")


_Sampling = Annotated[
    tuple[GenerationRequest, dict[str, str]],
    ValidateAs(_SamplingParams, _SamplingParams.to_request_and_paths),
]
_NO_SAMPLING = _SamplingParams.model_construct().to_request_and_paths()
_Pictures = Annotated[
    list[Picture],
    by_json_type(
        {
            **dict.fromkeys((str, dict), Annotated[PictureUrl, AfterValidator(lambda one: [one])]),
            list: Annotated[Array[PictureUrl], at_most(MAX_PICTURES)],
            type(None): Annotated[None, AfterValidator(lambda _: [])],
        }
    ),
]
_Position = Annotated[Integer, Field(ge=-1)]


class GenerateBody(CallBody):
    """A field that may be a list has one value for all the prompts, or one for each."""

    NAMES: ClassVar = {
        "prompt": ("text", "input_ids"),
        "cache_salt": ("cache_salt", "extra_key"),
        "request_id": ("rid",),
    }
    UNSUPPORTED: ClassVar = {
        "background": (False,),
        "bootstrap_host": (),
        "bootstrap_port": (),
        "bootstrap_room": (),
        "modalities": ([], ["image"], ["multi-images"]),
        "require_reasoning": (False,),
        "return_entropy": (False,),
        "return_routed_experts": (False,),
        "session_params": (),
        "token_ids_logprob": ([],),
    }
    HARMLESS = ("chat_template_kwargs",)

    image_data: Annotated[_Pictures | list[_Pictures] | None, one_or_batch(_Pictures)] = None
    video_data: Media = None
    audio_data: Media = None
    text: Annotated[str | list[str] | None, one_or_batch(str)] = None
    input_ids: Annotated[
        Tokens | list[Tokens] | None, one_or_batch(TokenPrompt, is_prompt_batch)
    ] = None
    sampling_params: Annotated[_Sampling | list[_Sampling] | None, one_or_batch(_Sampling)] = None
    return_logprob: Annotated[bool | list[bool], one_or_batch(bool)] = False
    top_logprobs_num: Annotated[int | list[int], one_or_batch(TopLogprobs)] = 0
    logprob_start_len: Annotated[int | list[int], one_or_batch(_Position)] = -1
    cache_salt: Annotated[str | list[str] | None, one_or_batch(str)] = None
    extra_key: Annotated[str | list[str] | None, one_or_batch(str)] = None
    rid: Annotated[str | list[str] | None, one_or_batch(RequestId)] = None
    user: str = ""
    stream: bool = False
    return_text_in_logprobs: bool = False

    def to_call(self, model_name: str) -> Call:
        given, paths = self.only_one("text", "input_ids"), self.paths()
        if given is None:
            raise FieldError("or input_ids is required", "text", "missing_required_parameter")
        batched = isinstance(given, list)
        prompts = given if batched else [given]
        if not prompts:
            raise FieldError("is an empty batch", "text")

        def each(name: str, value: _T | list[_T]) -> list[_T]:
            if not isinstance(value, list):
                return [value] * len(prompts)
            if len(value) != len(prompts):
                complaint = f"needs one entry for each prompt: {len(prompts)}"
                raise FieldError(complaint, paths[name], got=len(value))
            return value

        if self.image_data:
            prompts = list(map(_with_pictures, prompts, self._pictures(len(prompts), batched)))
        params = _NO_SAMPLING if self.sampling_params is None else self.sampling_params
        sampling: list[_Sampling] = each("sampling_params", params)
        scored: list[bool] = each("return_logprob", self.return_logprob)
        tops: list[int] = each("top_logprobs_num", self.top_logprobs_num)
        starts: list[int] = each("logprob_start_len", self.logprob_start_len)
        salts: list[str | None] = each("cache_salt", self.option("cache_salt"))
        ids: list[str | None] = each("request_id", self.option("request_id"))
        if batched and isinstance(self.rid, str):
            ids = [f"{self.rid}_{index}" for index in range(len(prompts))]
        if any(top and not wanted for top, wanted in zip(tops, scored, strict=True)):
            raise FieldError("is only for prompts whose return_logprob is true", "top_logprobs_num")
        requests = [
            replace(
                sampling[index][0],
                prompt=prompt,
                logprobs=tops[index] if scored[index] else None,
                prompt_logprobs=tops[index] if scored[index] and starts[index] >= 0 else None,
                cache_salt=salts[index] or "",
                user=self.user,
                request_id=ids[index],
            )
            for index, prompt in enumerate(prompts)
        ]
        for _, sampling_paths in sampling:
            paths |= sampling_paths
        is_list = batched or requests[0].n > 1
        reply = partial(
            _Reply, requests, starts, is_list, self.return_text_in_logprobs, time.monotonic()
        )
        return Call(requests, self.stream, paths, reply, cumulative=True)

    def _pictures(self, prompts: int, batched: bool) -> list[list[Picture]]:
        """A list is one prompt's pictures, unless there is a batch of prompts."""
        given: list[Any] = self.image_data or []
        if isinstance(given[0], Picture):
            return [given] * prompts
        if not batched:
            return [list(chain(*given))]
        if len(given) != prompts:
            complaint = f"needs one entry for each prompt: {prompts}"
            raise FieldError(complaint, "image_data", got=len(given))
        return given


def _with_pictures(prompt: str | Tokens, pictures: list[Picture]) -> Prompt:
    if not pictures:
        return prompt
    if isinstance(prompt, Tokens):
        raise FieldError("needs text, and cannot go with input_ids", "image_data")
    return TextAndPictures(prompt, pictures)


class AbortBody(Fields):
    UNSUPPORTED: ClassVar = {"abort_all": (False,)}

    rid: str


@dataclass
class _Scores:
    tokens: list[_Entry] = field(default_factory=list)
    tops: list[list[_Entry] | None] = field(default_factory=list)


@dataclass
class _Output:
    size: int = 0
    text: str = ""
    ids: list[int] = field(default_factory=list)
    input_scores: _Scores = field(default_factory=_Scores)
    output_scores: _Scores = field(default_factory=_Scores)


@dataclass
class _Reply:
    """Each event of a stream holds all of its choice so far."""

    _requests: Sequence[GenerationRequest]
    _logprob_starts: Sequence[int]
    _is_list: bool
    _text_in_logprobs: bool
    _arrival: float
    _service: Service
    _generations: Sequence[Generation]
    _outputs: defaultdict[int, _Output] = field(default_factory=lambda: defaultdict(_Output))

    def size(self, part: Part) -> int:
        return self._outputs[part.index].size + part.size

    def whole(self, choices: Sequence[Part]) -> object:
        for part in choices:
            self._add(part)
        results = [self._result(part) for part in choices]
        return results if self._is_list else results[0]

    def events(self, part: Part) -> list[Json]:
        self._add(part)
        if part.overtaken and self._outputs[part.index].size > _ALWAYS_SENT_SIZE:
            return []
        return [self._result(part) | ({"index": part.index} if self._is_list else {})]

    def last_events(self) -> list[Json]:
        return []

    def _add(self, part: Part) -> None:
        output, update = self._outputs[part.index], part.delta.update
        output.size += part.size
        output.text += update.text
        output.ids += update.token_ids
        self._score(output.output_scores, update.logprobs)
        start = self._logprob_starts[part.prompt]
        prompt_ids = self._generations[part.prompt].prompt_ids
        if part.first and 0 <= start < len(prompt_ids):
            # SGLang gives no logprob for the token at the start, wherever that is.
            output.input_scores = _Scores([self._entry(prompt_ids[start], None)], [None])
            self._score(output.input_scores, update.prompt_logprobs[start:])

    def _score(self, scores: _Scores, logprobs: Sequence[Logprob]) -> None:
        for each in logprobs:
            scores.tokens.append(self._entry(each.token, each.logprob))
            scores.tops.append([self._entry(*top) for top in each.top])

    def _entry(self, token: int, logprob: float | None) -> _Entry:
        text = token_text(self._service.token_bytes(token)) if self._text_in_logprobs else None
        return None if logprob is None else finite(logprob), token, text

    def _result(self, part: Part) -> Json:
        output, update = self._outputs[part.index], part.delta.update
        generation, top = self._generations[part.prompt], self._requests[part.prompt].logprobs
        meta: Json = {
            "id": generation.id,
            "finish_reason": None,
            "prompt_tokens": len(generation.prompt_ids),
            "completion_tokens": len(output.ids),
            "cached_tokens": (update.finish or update).cached_tokens,
            "seed": generation.seed,
            "system_fingerprint": generation.rank.system_fingerprint,
            "exact": generation.rank.exact,
        }
        if generation.warnings:
            meta["warnings"] = generation.warnings
        for side, scores in (("input", output.input_scores), ("output", output.output_scores)):
            if top is not None:
                meta[f"{side}_token_logprobs"] = scores.tokens
            if top:
                meta[f"{side}_top_logprobs"] = scores.tops
        if update.finish is not None:
            meta |= self._ending(update.finish)
        return {"text": output.text, "output_ids": output.ids, "meta_info": meta}

    def _ending(self, finish: Finish) -> Json:
        details: dict[str, Json] = {
            "stop": {"matched": finish.matched_stop},
            "length": {"length": finish.completion_tokens},
            "abort": {"message": "the request was aborted"},
        }
        ending: Json = {
            "finish_reason": {"type": finish.reason, **details[finish.reason]},
            "e2e_latency": time.monotonic() - self._arrival,
        }
        if finish.spec.verify_ct:
            ending |= {f"spec_{name}": value for name, value in asdict(finish.spec).items()}
        return ending
