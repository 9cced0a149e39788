"""OpenAI's `/v1/completions`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from truedraft_cluster.api.http.body import (
    Fields,
    Neutrals,
    alternatives,
    boolean,
    prompts,
    refuse_unread_options,
)
from truedraft_cluster.api.http.endpoint import Call, Part
from truedraft_cluster.api.http.errors import Json, bad_field
from truedraft_cluster.api.http.openai import (
    Envelope,
    OutputOffsets,
    Presentation,
    completion_logprobs,
    decoded_offsets,
    encoded_offsets,
    prompt_logprobs,
    read_options,
    read_presentation,
)
from truedraft_cluster.frontend.service import Generation, Service
from truedraft_cluster.protocol.request import GenerationRequest
from truedraft_workers.protocol.plan import Logprob

_KIND = "text_completion"
_DEFAULT_MAX_TOKENS = 16
_UNSUPPORTED: Neutrals = {"add_special_tokens": (True,)}


def read_call(model_name: str, fields: Fields) -> Call:
    options = read_options(fields, model_name, "cmpl", fewest_tokens=0)
    fields.unsupported(_UNSUPPORTED)
    asked = replace(
        options,
        default_max_tokens=_DEFAULT_MAX_TOKENS,
        logprobs=fields.optional("logprobs", alternatives),
    )
    echo = fields.get("echo", boolean, False)
    each = _scoring_the_prompt(asked) if echo and asked.logprobs is not None else asked
    requests = [replace(each, prompt=prompt) for prompt in fields.required("prompt", prompts)]
    if len(requests) > 1:
        requests = [replace(r, request_id=f"{r.request_id}_{i}") for i, r in enumerate(requests)]
    presentation = read_presentation(fields)
    refuse_unread_options(fields)
    reply = partial(_Reply, asked, requests, echo, presentation)
    return Call(requests, presentation.stream, reply)


def _scoring_the_prompt(request: GenerationRequest) -> GenerationRequest:
    if request.prompt_logprobs not in (None, request.logprobs):
        raise bad_field("prompt_logprobs", "must equal logprobs when echo is true")
    return replace(request, prompt_logprobs=request.logprobs)


class _Reply:
    def __init__(
        self,
        asked: GenerationRequest,
        requests: Sequence[GenerationRequest],
        echo: bool,
        presentation: Presentation,
        service: Service,
        generations: Sequence[Generation],
    ) -> None:
        self._service = service
        self._asked = asked
        self._requests = requests
        self._echo = echo
        self._with_ids = presentation.token_ids
        self._generations = generations
        self._envelope = Envelope(asked.request_id, service.model_name, generations, presentation)
        self._offsets: dict[int, OutputOffsets] = {}

    def size(self, part: Part) -> int:
        with_prompt = part.first and (self._echo or self._with_ids)
        given, ids = self._requests[part.prompt].prompt, self._generations[part.prompt].prompt_ids
        return part.size + (len(given if isinstance(given, str) else ids) if with_prompt else 0)

    def whole(self, choices: Sequence[Part]) -> Json:
        return self._envelope.response(_KIND, [self._choice(part) for part in choices])

    def events(self, part: Part) -> list[Json]:
        return [self._envelope.chunk(_KIND, self._choice(part))]

    def last_events(self) -> list[Json]:
        return self._envelope.last_chunks(_KIND)

    def _choice(self, part: Part) -> Json:
        self._envelope.count(part)
        update, generation = part.delta.update, self._generations[part.prompt]
        echoed = self._prompt_text(part.prompt) if self._echo and part.first else ""
        choice: Json = {
            "index": part.index,
            "text": echoed + update.text,
            "logprobs": None if self._asked.logprobs is None else self._logprobs(part, echoed),
            "finish_reason": update.finish and update.finish.reason,
            "seed": generation.seed,
        }
        if self._with_ids:
            choice["token_ids"] = update.token_ids
        if self._with_ids and part.first:
            choice["prompt_token_ids"] = generation.prompt_ids
        if self._asked.prompt_logprobs is not None and part.first:
            scores = prompt_logprobs(update.prompt_logprobs, self._service.token_bytes)
            choice["prompt_logprobs"] = scores
        return choice

    def _prompt_text(self, prompt: int) -> str:
        given = self._requests[prompt].prompt
        if isinstance(given, str):
            return given
        return self._service.vocabulary.echo(self._generations[prompt].prompt_ids)

    def _logprobs(self, part: Part, echoed: str) -> Json:
        update, vocabulary = part.delta.update, self._service.vocabulary
        ids = self._generations[part.prompt].prompt_ids
        if part.first:
            detokenizer = vocabulary.detokenizer(ids, self._asked.skip_special_tokens)
            self._offsets[part.index] = OutputOffsets(vocabulary, detokenizer, start=len(echoed))
        tokens = update.token_ids
        logprobs: Sequence[Logprob | None] = update.logprobs
        offsets = self._offsets[part.index].extend(tokens)
        if self._echo and part.first:
            # The first token has no logprob, and after an early abort none has.
            unscored = [None] * (len(ids) - len(update.prompt_logprobs))
            tokens = ids + tokens
            logprobs = [*unscored, *update.prompt_logprobs, *logprobs]
            is_text = isinstance(self._requests[part.prompt].prompt, str)
            align = encoded_offsets if is_text else decoded_offsets
            offsets = align(echoed, ids, vocabulary) + offsets
        return completion_logprobs(tokens, logprobs, offsets, vocabulary.token_bytes)
