"""Validates a `GenerationRequest`, fills in its defaults, and makes its `EngineRequest`s.

`InputProcessor` runs in worker processes, because it renders templates and tokenizes.
"""

import hashlib
import json
import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedTokenizerFast

from truedraft_cluster.frontend import resume as resuming
from truedraft_cluster.frontend.branch_points import branch_points
from truedraft_cluster.frontend.images import ImageTokens
from truedraft_cluster.frontend.pictures import load_decoders
from truedraft_cluster.frontend.reasoning_controls import reasoning_budget, with_reasoning_controls
from truedraft_cluster.frontend.tokenizer import EncodedPrompt, PromptEncoder, Vocabulary
from truedraft_cluster.protocol.engine import EngineRequest, ReasoningBudget, ReplicaInfo
from truedraft_cluster.protocol.errors import ContextLengthError, InvalidRequestError
from truedraft_cluster.protocol.limits import (
    MAX_CHOICES,
    MAX_LOGIT_BIASES,
    MAX_NAME_CHARACTERS,
    MAX_STOP_CHARACTERS,
    MAX_STOP_TOKEN_IDS,
    MAX_STOPS,
    check_at_least,
    check_range,
    check_size,
    check_token,
    check_tokens,
)
from truedraft_cluster.protocol.request import Chat, GenerationRequest, Prompt, Resume, Tokens
from truedraft_cluster.structured.detect import Formats, template_text
from truedraft_cluster.structured.grammar import Grammar, build_grammar
from truedraft_cluster.structured.reply_parser import RAW, ReplyShape, reply_shape
from truedraft_workers.config.checkpoint import GenerationConfig
from truedraft_workers.config.images import Layout
from truedraft_workers.protocol.image import Image
from truedraft_workers.protocol.plan import MAX_TOP_LOGPROBS
from truedraft_workers.protocol.sampling_params import SAMPLING_OPTIONS, SamplingParams

# Anything lower means greedy, and dividing fp32 logits by it could overflow.
_MIN_TEMPERATURE = 1e-6
_MAX_BIAS = 100
# JSON readers hold numbers as doubles, which would round a wider seed.
_DRAWN_SEED_BITS = 53
_MAX_USER_CHARACTERS = 2**14


@dataclass(frozen=True, slots=True)
class ProcessedRequest:
    """What goes to a replica, and what the front door needs to read the answer."""

    choices: tuple[EngineRequest, ...]
    shape: ReplyShape
    resume_key: str
    max_tokens: int
    """The request's. The choices have less if they are resumed in a shorter context."""
    warnings: tuple[str, ...]
    image_starts: tuple[int, ...] = ()
    """If there are any, the request is whole only after `with_images`."""

    def with_images(self, images: tuple[Image, ...], resume: Resume | None) -> "ProcessedRequest":
        key = resuming.key_with_images(self.resume_key, images)
        if resume:
            resuming.check_same_key(resume, key)
        choices = tuple(replace(choice, images=images) for choice in self.choices)
        return replace(self, choices=choices, resume_key=key)


def check_admissible(request: GenerationRequest) -> None:
    """Checks the two options that admission reads, before the rest is processed."""
    check_range("n", request.n, 1, MAX_CHOICES)
    if request.request_id is not None:
        length = len(request.request_id)
        check_range("request_id", length, 1, MAX_NAME_CHARACTERS, "the length of request_id")


def choose_seed(asked: int | None) -> int:
    if asked is None:
        return secrets.randbits(_DRAWN_SEED_BITS)
    check_range("seed", asked, 0, 2**64 - 1)
    return asked


class InputProcessor:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerFast,
        vocab_size: int,
        formats: Formats,
        defaults: GenerationConfig,
        replica: ReplicaInfo,
        template_seconds: float,
        images: ImageTokens | None = None,
        finds_branch_points: bool = False,
    ) -> None:
        self._finds_branch_points = finds_branch_points
        self.tokenizer = tokenizer
        self.formats = formats
        self.defaults = defaults
        self.replica = replica
        self.vocabulary = Vocabulary(tokenizer, vocab_size)
        self.prompts = PromptEncoder(
            tokenizer, vocab_size, replica.context_length, template_seconds, formats.tool, images
        )
        self.prompts.warm_up()
        if images:
            load_decoders()

    def tokenize(
        self, prompt: str | Chat, add_special_tokens: bool, layouts: Sequence[Layout] = ()
    ) -> tuple[int, ...]:
        if isinstance(prompt, Chat):
            prompt = with_reasoning_controls(prompt, self.prompts.template_variables)
        return self.prompts.tokenize(prompt, add_special_tokens, layouts)

    def detokenize(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        return self.vocabulary.decode(ids, skip_special_tokens)

    def process(
        self,
        request: GenerationRequest,
        choice_ids: tuple[str, ...],
        seed: int,
        layouts: Sequence[Layout] = (),
    ) -> ProcessedRequest:
        """Raises `InvalidRequestError` or `ResumeError`."""
        if request.resume:
            resuming.check_server(request.resume, request.max_tokens or 0, self.replica)
        sampling = resolve_sampling(request, seed, self.defaults, self.vocabulary.size)
        self._check_options(request)
        if isinstance(request.prompt, Chat):
            chat = replace(request.prompt, constrained=request.constraint is not None)
            chat = with_reasoning_controls(chat, self.prompts.template_variables)
            request = replace(request, prompt=chat)
        prompt = self._prompt(request, layouts)
        max_tokens = self._max_tokens(request, len(prompt.ids))
        shape = self._shape(request, prompt)
        shown = shape.shown_special_ids
        if not request.skip_special_tokens:
            shown |= frozenset(self.vocabulary.special_ids.values())
        stop, stop_token_ids = self._stops(request, shown)
        is_chat = isinstance(request.prompt, Chat)
        if is_chat and not request.ignore_eos:
            ends = self.prompts.end_of_turn.difference(shape.marker_ids.values())
            stop_token_ids |= (ends | self.formats.stop_ids) - self.defaults.eos_token_ids
        grammar = self._grammar(request, shape, stop_token_ids)
        first = EngineRequest(
            id=choice_ids[0],
            prompt_ids=prompt.ids,
            max_tokens=max_tokens,
            sampling=sampling,
            ignore_eos=request.ignore_eos,
            trace=request.trace,
            min_tokens=self._min_tokens(request.min_tokens, max_tokens),
            stop=stop,
            reasoning=shape.reasoning_syntax if shape.reasoning_markers else None,
            budget=self._budget(request.prompt, shape, max_tokens),
            # A constraint counts the first space, which SentencePiece would otherwise drop.
            continues_prompt=not is_chat or shape.continues or request.constraint is not None,
            stop_token_ids=stop_token_ids,
            shown_special_ids=shown,
            logprobs=request.logprobs,
            prompt_logprobs=request.prompt_logprobs,
            grammar=grammar.lark if grammar else None,
            width=request.width,
            prediction=self.prompts.encode_prediction(request.prediction or ""),
            cache_salt=_cache_scope(request),
            progress=request.progress,
            branch_points=self._branch_points(request.prompt, prompt.ids, layouts),
        )
        eos_token_ids, template = self.defaults.eos_token_ids, self._dated_template(request)
        key = resuming.resume_key(first, shape, self.formats.tool, eos_token_ids, template)
        if resume := request.resume:
            if not layouts:
                resuming.check_same_key(resume, key)
            # A context length that is derived from free memory differs a little between servers,
            # and few answers fill it, so a shorter one is refused only if it runs out.
            room = self.replica.context_length - len(prompt.ids)
            first = replace(first, max_tokens=min(max_tokens, room))
            choices = tuple(
                resuming.continued(
                    progress, _choice(first, id_, progress.index), self.vocabulary.size
                )
                for id_, progress in zip(choice_ids, resume.choices, strict=True)
            )
        else:
            choices = tuple(_choice(first, id_, index) for index, id_ in enumerate(choice_ids))
        warnings = grammar.warnings if grammar else ()
        return ProcessedRequest(choices, shape, key, max_tokens, warnings, prompt.image_starts)

    def _prompt(self, request: GenerationRequest, layouts: Sequence[Layout]) -> EncodedPrompt:
        prompt = self.prompts.encode(request.prompt, layouts)
        if request.resume is None:
            return prompt
        if self._dated_template(request):
            # The date may have changed, so use the stream's ids. The resume key covers them.
            given = self.prompts.encode(Tokens(request.resume.prompt_ids))
            # Templates write the date before any picture.
            starts = [start + len(given.ids) - len(prompt.ids) for start in prompt.image_starts]
            if starts:
                tail = len(prompt.ids) - prompt.image_starts[0]
                resuming.check_same_prompt(request.resume, given.ids[:-tail] + prompt.ids[-tail:])
            return replace(prompt, ids=given.ids, image_starts=tuple(starts))
        resuming.check_same_prompt(request.resume, prompt.ids)
        return prompt

    def _dated_template(self, request: GenerationRequest) -> str:
        """The request's chat template, if that reads the clock."""
        source = template_text(self.tokenizer) if isinstance(request.prompt, Chat) else ""
        return source if "strftime_now" in source else ""

    def _check_options(self, request: GenerationRequest) -> None:
        """Checks the options that reach the replica unchanged."""
        for name, highest in (
            ("logprobs", MAX_TOP_LOGPROBS),
            ("prompt_logprobs", MAX_TOP_LOGPROBS),
            ("width", self.replica.widest),
        ):
            if (value := getattr(request, name)) is not None:
                check_range(name, value, 0, highest)
        check_size("cache_salt", request.cache_salt, MAX_NAME_CHARACTERS, "characters")
        check_size("user", request.user, _MAX_USER_CHARACTERS, "characters")
        if request.prediction and 0 in (request.width, self.replica.widest):
            raise InvalidRequestError(
                "a prediction supplies drafts, so width cannot be 0", param="prediction"
            )

    def _max_tokens(self, request: GenerationRequest, prompt_tokens: int) -> int:
        room = self.replica.context_length - prompt_tokens
        asked = request.max_tokens
        if asked is None:
            default = request.default_max_tokens or self.defaults.max_new_tokens or room
            return min(max(default, request.min_tokens or 1), room)
        check_at_least("max_tokens", asked, 1)
        if asked > room and not request.resume:
            raise ContextLengthError(
                f"This model's maximum context length is {self.replica.context_length} tokens. "
                f"The prompt's {prompt_tokens} tokens plus max_tokens {asked} exceed the context "
                f"length; there is room for {room}",
                param="max_tokens",
            )
        return asked

    def _min_tokens(self, asked: int | None, max_tokens: int) -> int:
        if asked is None:
            return min(self.defaults.min_new_tokens, max_tokens)
        if not 0 <= asked <= max_tokens:
            raise InvalidRequestError(
                f"min_tokens must be from 0 to max_tokens, which is {max_tokens}, not {asked}",
                param="min_tokens",
            )
        return asked

    def _stops(
        self, request: GenerationRequest, shown_special_ids: frozenset[int]
    ) -> tuple[tuple[str, ...], frozenset[int]]:
        check_size("stop", request.stop, MAX_STOPS)
        for index, text in enumerate(request.stop):
            check_size(f"stop[{index}]", text, MAX_STOP_CHARACTERS, "characters")
            self._check_can_match(f"stop[{index}]", text, shown_special_ids)
        check_size("stop_token_ids", request.stop_token_ids, MAX_STOP_TOKEN_IDS)
        check_tokens("stop_token_ids", request.stop_token_ids, self.vocabulary.size)

        strings, ids = [], set(request.stop_token_ids)
        for text in dict.fromkeys([*filter(None, request.stop)] or self.defaults.stop_strings):
            special_id = self.vocabulary.special_ids.get(text)
            if special_id is None or special_id in shown_special_ids:
                strings.append(text)
            else:
                ids.add(special_id)  # The text leaves it out, so as a string it would never match.
        return tuple(strings), frozenset(ids)

    def _check_can_match(self, name: str, text: str, shown_special_ids: frozenset[int]) -> None:
        if text in self.vocabulary.special_ids:
            return
        for token, id_ in self.vocabulary.special_ids.items():
            if token in text and id_ not in shown_special_ids:
                raise InvalidRequestError(
                    f"{name} contains the special token {token}, which the text leaves out: "
                    "give it alone, or set skip_special_tokens to false",
                    param=name,
                )

    def _shape(self, request: GenerationRequest, prompt: EncodedPrompt) -> ReplyShape:
        if not isinstance(chat := request.prompt, Chat):
            return RAW
        constrained = request.constraint is not None
        return reply_shape(self.formats, chat, prompt.rendered, prompt.ids, constrained)

    def _budget(self, prompt: Prompt, shape: ReplyShape, max_tokens: int) -> ReasoningBudget | None:
        tokens = prompt.reasoning_budget if isinstance(prompt, Chat) else None
        if tokens is None or tokens >= max_tokens or not shape.reasoning_markers:
            return None
        return reasoning_budget(tokens, shape, lambda text: self.prompts.tokenize(text, False))

    def _branch_points(
        self, prompt: Prompt, ids: tuple[int, ...], layouts: Sequence[Layout]
    ) -> tuple[int, ...]:
        if self._finds_branch_points and isinstance(prompt, Chat):
            return branch_points(self.prompts, prompt, ids, layouts)
        return ()

    def _grammar(
        self, request: GenerationRequest, shape: ReplyShape, stop_token_ids: frozenset[int]
    ) -> Grammar | None:
        special = stop_token_ids.intersection(self.vocabulary.special_ids.values())
        end_ids = special.difference(self.defaults.eos_token_ids)
        grammar = build_grammar(request.constraint, shape, end_ids)
        if grammar is None:
            return None
        need = "a constraint, or a tool call under a grammar, ends with an end-of-sequence token"
        if request.ignore_eos:
            raise InvalidRequestError(f"{need}, so it cannot have ignore_eos", param="ignore_eos")
        if not self.defaults.eos_token_ids:
            param = "constraint" if request.constraint else "tools"
            raise InvalidRequestError(f"{need}, and this model has none", param=param)
        return grammar


def resolve_sampling(
    request: GenerationRequest, seed: int, defaults: GenerationConfig, vocab_size: int
) -> SamplingParams:
    """The parameters of choice 0, with the checkpoint's defaults for those that are unset."""
    values: dict[str, Any] = {}
    for name, value in {**defaults.sampling, **request.sampling}.items():
        option = SAMPLING_OPTIONS[name]
        if option.high == math.inf:
            check_at_least(name, int(value), int(option.low))
        else:
            check_range(name, value, option.low, option.high)
        values[name] = option.kind(value)
    if values.get("temperature", 0) < _MIN_TEMPERATURE:
        values["temperature"] = 0.0
    if values.get("top_p") == 0:
        values.update(top_k=1, top_p=1.0)
    if not 0 < values.get("top_k", 0) < vocab_size:
        values["top_k"] = 0
    return SamplingParams(
        **values,
        seed=seed,
        logit_bias=_logit_bias(request.logit_bias, defaults, vocab_size),
    )


def _logit_bias(
    asked: Mapping[int, float], defaults: GenerationConfig, vocab_size: int
) -> tuple[tuple[int, float], ...]:
    check_size("logit_bias", asked, MAX_LOGIT_BIASES)
    for token, bias in asked.items():
        check_token("logit_bias", token, vocab_size, "in logit_bias")
        check_range("logit_bias", bias, -_MAX_BIAS, _MAX_BIAS, f"logit_bias for token {token}")
    biases = {**dict(defaults.logit_bias), **asked}
    return tuple(sorted((token, float(bias)) for token, bias in biases.items() if bias))


def _cache_scope(request: GenerationRequest) -> str:
    parts = json.dumps([request.tenant, request.user, request.cache_salt])
    scope = hashlib.sha256(parts.encode()).hexdigest()
    # A salt as long as a hash could spell a tenant's scope, on a server that shares its folder.
    is_plain = not (request.tenant or request.user) and len(request.cache_salt) != len(scope)
    return request.cache_salt if is_plain else scope


def _choice(first: EngineRequest, choice_id: str, index: int) -> EngineRequest:
    return replace(
        first,
        id=choice_id,
        sampling=replace(first.sampling, choice=index),
        prompt_logprobs=None if index else first.prompt_logprobs,
    )
