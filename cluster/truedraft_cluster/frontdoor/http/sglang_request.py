"""The bodies of SGLang's `/generate` and `/abort_request`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from truedraft_cluster.frontdoor.http import options
from truedraft_cluster.frontdoor.http.errors import bad_field
from truedraft_cluster.frontdoor.http.fields import (
    Fields,
    Kind,
    Neutrals,
    array,
    boolean,
    integer,
    record,
    string,
)
from truedraft_cluster.frontdoor.http.media import refuse_media
from truedraft_cluster.frontdoor.http.unread import refuse_unread_options
from truedraft_cluster.frontdoor.limits import MAX_BATCH
from truedraft_cluster.frontdoor.request import GenerationRequest, Prompt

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
    tops = each("top_logprobs_num", options.alternatives, 0)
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
    if options.is_batch(value):
        return array(options.tokens, MAX_BATCH)(value, path), True
    return [options.tokens(value, path)], False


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
            return [f"{options.request_id(value, path)}_{index}" for index in range(prompts)]
        return _for_each(options.request_id, prompts)(value, path)

    return read


def _start(value: object, path: str) -> int:
    if (start := integer(value, path)) < -1:
        raise bad_field(path, f"must be a position in the prompt or -1, not {start}")
    return start


def _sampling(fields: Fields) -> GenerationRequest:
    constraints = {
        fields.path("json_schema"): fields.optional("json_schema", options.schema),
        fields.path("regex"): fields.optional("regex", options.regex),
    }
    return replace(
        options.read_sampling(fields),
        max_tokens=fields.optional("max_new_tokens", options.count),
        default_max_tokens=_DEFAULT_MAX_NEW_TOKENS,
        min_tokens=fields.optional("min_new_tokens", integer),
        seed=fields.optional("sampling_seed", options.seed),
        constraint=options.only_constraint(constraints),
    )
