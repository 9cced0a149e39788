"""SGLang's `/generate`. Each event of a stream holds all of its choice so far.

The bodies of SGLang's `/generate` and `/abort_request`.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import TypeVar

from truedraft_cluster.api.http import body
from truedraft_cluster.api.http.body import (
    Fields,
    Kind,
    Neutrals,
    array,
    boolean,
    integer,
    record,
    refuse_media,
    refuse_unread_options,
    string,
)
from truedraft_cluster.api.http.endpoint import Call, Part
from truedraft_cluster.api.http.errors import Json, bad_field
from truedraft_cluster.api.http.openai import finite, token_text
from truedraft_cluster.frontend.service import Generation, Service
from truedraft_cluster.protocol.engine import Finish
from truedraft_cluster.protocol.limits import MAX_BATCH
from truedraft_cluster.protocol.request import GenerationRequest, Prompt
from truedraft_workers.protocol.plan import Logprob

_T = TypeVar("_T")

_DEFAULT_MAX_NEW_TOKENS = 128
_UNSUPPORTED: Neutrals = {
    "background": (False,),
    "bootstrap_host": (),
    "bootstrap_port": (),
    "bootstrap_room": (),
    "modalities": ([],),
    "require_reasoning": (False,),
    "return_entropy": (False,),
    "return_routed_experts": (False,),
    "session_params": (),
    "token_ids_logprob": ([],),
}


@dataclass(frozen=True)
class GenerateBody:
    requests: Sequence[GenerationRequest]
    logprob_starts: Sequence[int]
    """For each prompt, the first position to report, or -1 for none."""
    is_list: bool
    """Whether the answer is a list, as it is for a batch and for several choices."""
    stream: bool
    text_in_logprobs: bool


def read_generate(fields: Fields) -> GenerateBody:
    refuse_media(fields, "image_data", "video_data", "audio_data")
    fields.unsupported(_UNSUPPORTED)
    prompts, batched = _prompts(fields)
    harmless: set[str] = set()

    def each(name: str, kind: Kind[_T], default: _T) -> list[_T]:
        return fields.get(name, _for_each(kind, len(prompts)), [default] * len(prompts))

    def read_sampling(inner: Fields) -> GenerationRequest:
        request = _sampling(inner)
        refuse_unread_options(inner, harmless)
        # In a batch, the service's message says which entry it means.
        fields.given |= {name: f"sampling_params.{name}" for name in inner.given}
        return request

    sampling = each("sampling_params", record(read_sampling), _sampling(Fields({}, "")))
    scored = each("return_logprob", boolean, False)
    tops = each("top_logprobs_num", body.alternatives, 0)
    starts = each("logprob_start_len", _start, -1)
    salts = fields.either("cache_salt", "extra_key", kind=_for_each(string, len(prompts)))
    user = fields.get("user", string, "")
    ids = fields.optional("rid", _ids(len(prompts), batched))
    if any(top and not wanted for top, wanted in zip(tops, scored, strict=True)):
        raise bad_field("top_logprobs_num", "is only for prompts whose return_logprob is true")
    requests = [
        replace(
            sampling[index],
            prompt=prompt,
            logprobs=tops[index] if scored[index] else None,
            prompt_logprobs=tops[index] if scored[index] and starts[index] >= 0 else None,
            cache_salt=salts[index] if salts else "",
            user=user,
            request_id=ids[index] if ids else None,
        )
        for index, prompt in enumerate(prompts)
    ]
    return GenerateBody(
        requests=requests,
        logprob_starts=starts,
        is_list=batched or requests[0].n > 1,
        stream=fields.get("stream", boolean, False),
        text_in_logprobs=fields.get("return_text_in_logprobs", boolean, False),
    )


def read_abort(fields: Fields) -> str:
    fields.unsupported({"abort_all": (False,)})
    return fields.required("rid", string)


def _prompts(fields: Fields) -> tuple[Sequence[Prompt], bool]:
    """With whether they came as a batch."""
    texts, ids = fields.optional("text", _texts), fields.optional("input_ids", _input_ids)
    if texts and ids:
        raise bad_field("input_ids", "cannot be combined with text")
    if given := texts or ids:
        return given
    raise bad_field("text", "or input_ids is required", "missing_required_parameter")


def _texts(value: object, path: str) -> tuple[Sequence[Prompt], bool]:
    if not isinstance(value, list):
        return [string(value, path)], False
    if not value:
        raise bad_field(path, "is an empty batch")
    return array(string, MAX_BATCH)(value, path), True


def _input_ids(value: object, path: str) -> tuple[Sequence[Prompt], bool]:
    if body.is_batch(value):
        return array(body.tokens, MAX_BATCH)(value, path), True
    return [body.tokens(value, path)], False


def _for_each(kind: Kind[_T], prompts: int) -> Kind[list[_T]]:
    """One value for all the prompts, or an array with one for each."""

    def read(value: object, path: str) -> list[_T]:
        if not isinstance(value, list):
            return [kind(value, path)] * prompts
        if len(value) != prompts:
            raise bad_field(path, f"needs one entry for each prompt: {prompts}, not {len(value)}")
        return array(kind)(value, path)

    return read


def _ids(prompts: int, batched: bool) -> Kind[list[str]]:
    def read(value: object, path: str) -> list[str]:
        if batched and isinstance(value, str):
            return [f"{body.request_id(value, path)}_{index}" for index in range(prompts)]
        return _for_each(body.request_id, prompts)(value, path)

    return read


def _start(value: object, path: str) -> int:
    if (start := integer(value, path)) < -1:
        raise bad_field(path, f"must be a position in the prompt or -1, not {start}")
    return start


def _sampling(fields: Fields) -> GenerationRequest:
    constraints = {
        fields.path("json_schema"): fields.optional("json_schema", body.schema),
        fields.path("regex"): fields.optional("regex", body.regex),
    }
    return replace(
        body.read_sampling(fields),
        max_tokens=fields.optional("max_new_tokens", body.count),
        default_max_tokens=_DEFAULT_MAX_NEW_TOKENS,
        min_tokens=fields.optional("min_new_tokens", integer),
        seed=fields.optional("sampling_seed", body.seed),
        constraint=body.only_constraint(constraints),
    )


_Entry = tuple[float | None, int, str | None]
"""A logprob, its token, and the token's text if that was asked for."""

# Past this size, a reader that has fallen behind is spared events that the next would repeat.
_ALWAYS_SENT_SIZE = 256


def read_call(model_name: str, fields: Fields) -> Call:
    body = read_generate(fields)
    refuse_unread_options(fields)
    reply = partial(_Reply, body, time.monotonic())
    return Call(body.requests, body.stream, reply)


@dataclass
class _Scores:
    tokens: list[_Entry] = field(default_factory=list)
    tops: list[list[_Entry] | None] = field(default_factory=list)


@dataclass
class _Output:
    text: str = ""
    ids: list[int] = field(default_factory=list)
    input_scores: _Scores = field(default_factory=_Scores)
    output_scores: _Scores = field(default_factory=_Scores)


class _Reply:
    def __init__(
        self,
        body: GenerateBody,
        arrival: float,
        service: Service,
        generations: Sequence[Generation],
    ) -> None:
        self._token_bytes = service.token_bytes
        self._body = body
        self._arrival = arrival
        self._generations = generations
        self._outputs: defaultdict[int, _Output] = defaultdict(_Output)
        self._sizes: Counter[int] = Counter()

    def size(self, part: Part) -> int:
        return self._sizes[part.index] + part.size

    def whole(self, choices: Sequence[Part]) -> object:
        for part in choices:
            self._add(part)
        results = [self._result(part) for part in choices]
        return results if self._body.is_list else results[0]

    def events(self, part: Part) -> list[Json]:
        self._add(part)
        if part.overtaken and self._sizes[part.index] > _ALWAYS_SENT_SIZE:
            return []
        return [self._result(part) | ({"index": part.index} if self._body.is_list else {})]

    def last_events(self) -> list[Json]:
        return []

    def _add(self, part: Part) -> None:
        output, update = self._outputs[part.index], part.delta.update
        self._sizes[part.index] += part.size
        output.text += update.text
        output.ids += update.token_ids
        self._score(output.output_scores, update.logprobs)
        start = self._body.logprob_starts[part.prompt]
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
        text = token_text(self._token_bytes(token)) if self._body.text_in_logprobs else None
        return None if logprob is None else finite(logprob), token, text

    def _result(self, part: Part) -> Json:
        output, update = self._outputs[part.index], part.delta.update
        generation, top = self._generations[part.prompt], self._body.requests[part.prompt].logprobs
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
