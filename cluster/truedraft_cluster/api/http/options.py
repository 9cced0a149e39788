"""The options that all dialects share, and the refusal of those that would be lost in silence.

The fields have types here. The input processor checks most ranges, for every transport at once.
"""

import re
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import (
    AfterValidator,
    Field,
    PlainValidator,
    ValidateAs,
    WrapValidator,
    create_model,
)

from truedraft_cluster.api.http.body import (
    Array,
    FieldError,
    Fields,
    Integer,
    Number,
    SchemaText,
    UnknownNames,
    Unsupported,
    at_most,
    by_json_type,
    refuse_unsupported,
)
from truedraft_cluster.protocol.limits import MAX_LOGIT_BIASES, MAX_NAME_CHARACTERS, MAX_STOPS
from truedraft_cluster.protocol.request import GenerationRequest, JsonSchema, Picture, Regex, Tokens
from truedraft_workers.protocol.plan import MAX_TOP_LOGPROBS
from truedraft_workers.protocol.sampling_params import SAMPLING_OPTIONS

NO_MEDIA = "this server takes no video, audio or files, and takes a picture as an image_url part"

_TOKEN_ID = re.compile(r"0|[1-9][0-9]{0,17}")
_MAX_UNKNOWN_NAMES = 256
_LONGEST_OPTION_NAME = 40
_MISSPELLING_SIMILARITY = 0.87
_SAMPLING_NAMES = {name: (name, *option.aliases) for name, option in SAMPLING_OPTIONS.items()}

# These come from vLLM, SGLang, llama.cpp, Ollama, TGI and OpenRouter. A setting that only tunes one
# of them, such as `mirostat_tau`, does nothing alone and is not listed.
_UNSUPPORTED: Unsupported = {
    "adapter_id": (),
    "allowed_token_ids": (),
    "assistant_prefix": ("",),
    "bad_words": ([],),
    "banned_strings": ([],),
    "banned_tokens": ([],),
    "beam_width": (1,),
    "best_of": (1,),
    "custom_logit_processor": (),
    "custom_params": ({},),
    "do_sample": (),
    "documents": ([],),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "early_stopping": (False,),
    "ebnf": (),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "format": ("",),
    "grammar": ("",),
    "guidance_scale": (1,),
    "guided_grammar": (),
    "guided_whitespace_pattern": (),
    "images": ([],),
    "images_config": ({},),
    "include_stop_str_in_output": (False,),
    "input_embeds": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "lora": ([],),
    "lora_path": (),
    "max_dynamic_patch": (),
    "max_thinking_tokens": (),
    "media_io_kwargs": ({},),
    "mirostat": (0,),
    "mirostat_mode": (0,),
    "mm_processor_kwargs": ({},),
    "n_indent": (0,),
    "n_probs": (0,),
    "no_repeat_ngram_size": (0,),
    "no_stop_trim": (False,),
    "num_beams": (1,),
    "prompt_embeds": (),
    "repetition_detection": (),
    "return_hidden_states": (False,),
    "return_tokens_as_token_ids": (False,),
    "smoothing_factor": (0,),
    "spaces_between_special_tokens": (True,),
    "stop_regex": ([],),
    "structural_tag": (),
    "suffix": ("",),
    "system": ("",),
    "system_prompt": ("",),
    "t_max_predict_ms": (0, -1),
    "tfs": (1,),
    "tfs_z": (1,),
    "top_a": (0,),
    "top_n_sigma": (0, -1),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "xtc_probability": (0,),
}
UNSUPPORTED_IN_CHATS: Unsupported = {
    "add_generation_prompt": (True,),
    "add_special_tokens": (False,),
    "audio": (),
    "chat_template": (),
    "continue_final_message": (False,),
    "echo": (False,),
    "function_call": ("none",),
    "functions": ([],),
    "include_reasoning": (True,),
    "modalities": (["text"],),
    "moderation": (),
    "separate_reasoning": (True,),
    "stream_reasoning": (True,),
    "web_search_options": (),
}
"""Every dialect that takes a conversation refuses these, unless its body declares them."""
# Some route of ours takes each of these, so elsewhere it is misplaced and not just unknown.
_OPTIONS = (
    *(name for names in _SAMPLING_NAMES.values() for name in names),
    *("prompt", "messages", "input_ids", "instructions", "previous_response_id"),
    *("tools", "tool_choice"),
    *("max_tokens", "max_completion_tokens", "max_new_tokens", "max_output_tokens"),
    *("n_predict", "num_predict", "min_tokens", "min_new_tokens", "n", "seed", "sampling_seed"),
    *("logit_bias", "logprobs", "top_logprobs"),
    *("stop", "stop_sequences", "stop_token_ids", "ignore_eos", "skip_special_tokens"),
    *("response_format", "structured_outputs", "json_schema", "regex"),
    *("guided_json", "guided_regex", "guided_choice", "chat_template_kwargs", "cache_salt"),
)
_OPTIONS_BY_LETTERS = {name.replace("_", ""): name for name in _OPTIONS}
# Other APIs keep their options in objects with these names.
_WRAPPERS = ("extra_body", "generation_config", "options", "parameters", "sampling_params")


def _token_ids(value: object, validate: Callable[[object], list[int]]) -> list[int]:
    """A long prompt is spared a copy, and a call of the validator for each id."""
    is_plain = isinstance(value, list) and all(type(entry) is int for entry in value)
    return value if is_plain else validate(value)  # type: ignore[return-value]


def _logit_bias(value: object, validate: Callable[[object], dict[str, float]]) -> dict[int, float]:
    for key in value if isinstance(value, dict) else ():
        if not _TOKEN_ID.fullmatch(key):
            raise FieldError("must have token ids as its keys", got=key)
    # Some languages write an empty object as an empty array.
    return {} if value == [] else {int(key): bias for key, bias in validate(value).items()}


def _no_media(value: object) -> None:
    if value != []:
        raise FieldError(f"is not supported: {NO_MEDIA}", code="unsupported_parameter")


class ImageUrl(Fields):
    UNSUPPORTED: ClassVar = dict.fromkeys(("min_pixels", "max_pixels", "max_dynamic_patch"), ())

    url: str
    detail: str = "auto"

    def to_picture(self) -> Picture:
        return Picture(self.url, self.detail)


def is_prompt_batch(array: list[object]) -> bool:
    """Otherwise the array is one prompt, as token ids."""
    return bool(array) and isinstance(array[0], str | list)


TokenIds = Annotated[Array[Integer], WrapValidator(_token_ids)]
TokenPrompt = Annotated[Tokens, ValidateAs(TokenIds, Tokens)]
Seed = Annotated[Integer, AfterValidator(lambda seed: seed % 2**64)]
TopLogprobs = Annotated[Integer, Field(ge=0, le=MAX_TOP_LOGPROBS)]
RequestId = Annotated[str, Field(min_length=1, max_length=MAX_NAME_CHARACTERS)]
"""Its length is checked here, because a batch makes a copy of it for each prompt."""
RegexConstraint = Annotated[Regex, ValidateAs(str, Regex)]
SchemaConstraint = Annotated[
    JsonSchema, by_json_type({dict: SchemaText, str: str}), AfterValidator(JsonSchema)
]
PictureUrl = Annotated[
    Picture,
    by_json_type(
        {
            str: Annotated[str, AfterValidator(Picture)],
            dict: Annotated[ImageUrl, AfterValidator(ImageUrl.to_picture)],
        }
    ),
]
Media = Annotated[None, PlainValidator(_no_media)]
_Stops = Annotated[
    list[str],
    by_json_type({str: str, list: Annotated[Array[str], at_most(MAX_STOPS)]}),
    AfterValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]
_LogitBias = Annotated[
    dict[int, float],
    ValidateAs(Annotated[dict[str, Number], WrapValidator(_logit_bias)], dict),
    at_most(MAX_LOGIT_BIASES),
]


class Options(Fields):
    """An object that holds options, where an unknown name may be a misspelt or misplaced one."""

    NAMES: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """For a field of `GenerationRequest`, its names in this object, if they differ."""
    HARMLESS: ClassVar[tuple[str, ...]] = ()
    """Options of other routes that would change nothing on this one."""

    def option(self, name: str) -> Any:
        """The value for that field of `GenerationRequest`, under whichever name it came."""
        return self.agreed(*self.NAMES[name])

    def paths(self, prefix: str = "") -> dict[str, str]:
        """For each field of `GenerationRequest` that the client gave, where it stands."""
        paths = {name: prefix + name for name in self.model_fields_set}
        for name, names in self.NAMES.items():
            if given := [each for each in names if getattr(self, each) is not None]:
                paths[name] = prefix + given[0]
        return paths

    def check_unknown(self, unknown: dict[str, object], seen: UnknownNames) -> None:
        _refuse_lost_options(unknown, seen.harmless, "", self.HARMLESS)


def _refuse_lost_options(
    unknown: dict[str, object], harmless: set[str], prefix: str, exempt: tuple[str, ...] = ()
) -> None:
    refuse_unsupported(unknown, _UNSUPPORTED, prefix)
    for name, value in unknown.items():
        if name in _WRAPPERS and isinstance(value, dict):
            _refuse_lost_options(dict(value), harmless, f"{prefix}{name}.")
            continue
        if name in harmless or name in exempt or value in (None, "", [], {}):
            continue
        if (option := _option_like(name)) == name:
            complaint = "does not belong here, and ignoring it would change the answer"
        elif option:
            complaint = f"is not a known field: did you mean {option}?"
        elif len(harmless) == _MAX_UNKNOWN_NAMES:
            complaint = f"is over the limit of {_MAX_UNKNOWN_NAMES} unknown fields"
        else:
            harmless.add(name)
            continue
        raise FieldError(complaint, prefix + name, "unknown_parameter", is_own_name=False)


def _option_like(name: str) -> str | None:
    letters = name[:_LONGEST_OPTION_NAME].lower().replace("_", "").replace("-", "")
    close = get_close_matches(letters, _OPTIONS_BY_LETTERS, n=1, cutoff=_MISSPELLING_SIMILARITY)
    return _OPTIONS_BY_LETTERS[close[0]] if close else None


if TYPE_CHECKING:
    _NumericOptions = Options
else:
    _NumericOptions = create_model(
        "_NumericOptions",
        __base__=Options,
        **{
            spelling: ((Integer if SAMPLING_OPTIONS[name].kind is int else Number) | None, None)
            for name, spellings in _SAMPLING_NAMES.items()
            for spelling in spellings
        },
    )


class SamplingFields(_NumericOptions):
    """The fields that the dialects spell alike: all of `SAMPLING_OPTIONS`, and those below."""

    NAMES: ClassVar = {**_SAMPLING_NAMES, "stop": ("stop", "stop_sequences")}

    logit_bias: _LogitBias = Field(default_factory=dict)
    n: Integer = 1
    stop: _Stops | None = None
    stop_sequences: _Stops | None = None
    stop_token_ids: TokenIds = Field(default_factory=list)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    width: Integer | None = None

    def request(self) -> GenerationRequest:
        """The dialect fills in the prompt and its own fields."""
        sampling = {name: self.option(name) for name in SAMPLING_OPTIONS}
        return GenerationRequest(
            prompt="",
            sampling={name: value for name, value in sampling.items() if value is not None},
            logit_bias=self.logit_bias,
            n=self.n,
            stop=self.option("stop") or [],
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            skip_special_tokens=self.skip_special_tokens,
            width=self.width,
        )
