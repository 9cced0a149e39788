"""OpenAI's `/v1/completions`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, ClassVar

from truedraft_cluster.api.http.body import FieldError, by_json_type, one_or_batch
from truedraft_cluster.api.http.endpoint import Call, Json, Part
from truedraft_cluster.api.http.logprobs import (
    OutputOffsets,
    completion_logprobs,
    decoded_offsets,
    encoded_offsets,
    prompt_logprobs,
)
from truedraft_cluster.api.http.openai import Envelope, OpenAiBody, StreamOptions
from truedraft_cluster.api.http.options import TokenPrompt, TopLogprobs, is_prompt_batch
from truedraft_cluster.frontend.service import Generation, Service
from truedraft_cluster.protocol.request import GenerationRequest, Tokens
from truedraft_workers.protocol.plan import Logprob

_KIND = "text_completion"
_DEFAULT_MAX_TOKENS = 16

_Prompt = Annotated[str | Tokens, by_json_type({str: str, list: TokenPrompt})]


class CompletionBody(OpenAiBody):
    ID_PREFIX = "cmpl"
    FEWEST_TOKENS = 0
    UNSUPPORTED: ClassVar = {"add_special_tokens": (True,)}
    HARMLESS = ("chat_template_kwargs",)

    prompt: Annotated[_Prompt | list[_Prompt], one_or_batch(_Prompt, is_prompt_batch)]
    logprobs: TopLogprobs | None = None
    echo: bool = False

    def to_call(self, model_name: str) -> Call:
        shared = self.openai_request(model_name)
        each = asked = replace(
            shared, default_max_tokens=_DEFAULT_MAX_TOKENS, logprobs=self.logprobs
        )
        if self.echo and self.logprobs is not None:
            if self.prompt_logprobs not in (None, self.logprobs):
                raise FieldError("must equal logprobs when echo is true", "prompt_logprobs")
            each = replace(asked, prompt_logprobs=self.logprobs)
        prompts = self.prompt if isinstance(self.prompt, list) else [self.prompt]
        suffixes = [f"_{index}" for index in range(len(prompts))] if prompts[1:] else [""]
        requests = [
            replace(each, prompt=prompt, request_id=f"{asked.request_id}{suffix}")
            for prompt, suffix in zip(prompts, suffixes, strict=True)
        ]
        with_ids = self.return_token_ids
        reply = partial(_Reply, asked, requests, self.echo, with_ids, self.stream_options)
        return Call(requests, self.stream, self.paths(), reply)


class _Reply:
    def __init__(
        self,
        asked: GenerationRequest,
        requests: Sequence[GenerationRequest],
        echo: bool,
        with_ids: bool,
        options: StreamOptions,
        service: Service,
        generations: Sequence[Generation],
    ) -> None:
        self._service = service
        self._asked = asked
        self._requests = requests
        self._echo = echo
        self._with_ids = with_ids
        self._generations = generations
        self._envelope = Envelope(asked.request_id, service.model_name, generations, options)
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
