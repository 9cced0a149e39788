"""Reads a JSON object, and names the field in every refusal.

This is plain Python, so that a thread which reads a huge body shares the GIL with the event loop.
A native validator would hold it from start to end.

Options that every generating route spells alike. The resolver checks their ranges.

Of the options that no route has read, refuses those that would change the answer.

Refuses images, video and audio, and says why.
"""

import io
import json
import re
import reprlib
from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice
from typing import Generic, TypeVar

from truedraft_cluster.api.http.errors import HttpError, bad_field
from truedraft_cluster.protocol.errors import MAX_LOGGED_NAMES, InvalidRequestError
from truedraft_cluster.protocol.limits import (
    MAX_BATCH,
    MAX_GRAMMAR_CHARACTERS,
    MAX_LOGIT_BIASES,
    MAX_NAME_CHARACTERS,
    MAX_STOPS,
)
from truedraft_cluster.protocol.request import (
    Constraint,
    GenerationRequest,
    JsonSchema,
    Regex,
    Tokens,
)
from truedraft_workers.protocol.plan import MAX_TOP_LOGPROBS
from truedraft_workers.protocol.sampling_params import SAMPLING_OPTIONS

_T = TypeVar("_T")

Kind = Callable[[object, str], _T]
"""Takes a JSON value and the path to it, and gives what it means or raises `HttpError`."""

Neutrals = Mapping[str, Collection[object]]
"""Options that are not supported, each with the values that ask for nothing."""

_MAX_NAME_CHARACTERS = 80
_TYPE_NAMES = {
    type(None): "null",
    bool: "a boolean",
    int: "an integer",
    float: "a decimal number",
    str: "a string",
    list: "an array",
    dict: "an object",
}

_ignored: ContextVar[set[str]] = ContextVar("ignored")


@dataclass(frozen=True)
class Body(Generic[_T]):
    value: _T
    given: Mapping[str, str]
    """The names that had a value, with their paths."""
    ignored: Collection[str]


def read_object(body: object, read: "Callable[[Fields], _T]") -> Body[_T]:
    if not isinstance(body, dict):
        raise InvalidRequestError("the body must be a JSON object")
    ignored: set[str] = set()
    _ignored.set(ignored)
    fields = Fields(body, "")
    value = read(fields)
    fields.close()
    return Body(value, fields.given, ignored)


class Fields:
    """Null is the same as absent. `close` notes whatever has not been read as ignored."""

    def __init__(self, value: object, path: str) -> None:
        self._unread = dict(mapping(value, path))
        self._prefix = f"{path}." if path else ""
        self.given: dict[str, str] = {}
        """The names that have been read and had a value, with their paths."""

    def path(self, name: str) -> str:
        return self._prefix + name[:_MAX_NAME_CHARACTERS]

    def optional(self, name: str, kind: Kind[_T]) -> _T | None:
        value = self._unread.pop(name, None)
        if value is None:
            return None
        self.given[name] = self.path(name)
        return kind(value, self.path(name))

    def get(self, name: str, kind: Kind[_T], default: _T) -> _T:
        value = self.optional(name, kind)
        return default if value is None else value

    def required(self, name: str, kind: Kind[_T]) -> _T:
        value = self.optional(name, kind)
        if value is None:
            raise bad_field(self.path(name), "is required", "missing_required_parameter")
        return value

    def either(self, *names: str, kind: Kind[_T]) -> _T | None:
        """An option that has several names."""
        given = [(name, self.optional(name, kind)) for name in names]
        given = [(name, value) for name, value in given if value is not None]
        for name, value in given[1:]:
            if value != given[0][1]:
                complaint = f"differs from {given[0][0]}: give only one of them"
                raise bad_field(self.path(name), complaint)
        return given[0][1] if given else None

    def unsupported(self, neutrals: Neutrals) -> None:
        for name, values in neutrals.items():
            value = self._unread.pop(name, None)
            if value is not None and not any(_same(value, neutral) for neutral in values):
                but = f", except as {' or '.join(map(json.dumps, values))}" if values else ""
                raise bad_field(self.path(name), f"is not supported{but}", "unsupported_parameter")

    def unread(self) -> dict[str, object]:
        return {name: value for name, value in self._unread.items() if value is not None}

    def close(self) -> None:
        ignored = _ignored.get()
        names = islice(self.unread(), max(0, MAX_LOGGED_NAMES - len(ignored)))
        ignored.update(name[: _MAX_NAME_CHARACTERS + 1] for name in names)


def _same(value: object, neutral: object) -> bool:
    return value == neutral and isinstance(value, bool) == isinstance(neutral, bool)


def wrong_type(value: object, path: str, expected: str) -> HttpError:
    return bad_field(path, f"must be {expected}, not {_TYPE_NAMES[type(value)]}", "invalid_type")


def boolean(value: object, path: str) -> bool:
    if not isinstance(value, bool):
        raise wrong_type(value, path, "a boolean")
    return value


def integer(value: object, path: str) -> int:
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)  # Some languages have only one type of number.
    if type(value) is not int:
        raise wrong_type(value, path, "an integer")
    if not -(2**63) <= value < 2**64:
        raise bad_field(path, "must fit in 64 bits")
    return value


def number(value: object, path: str) -> float:
    if isinstance(value, float):
        return value
    if type(value) is not int:
        raise wrong_type(value, path, "a number")
    return float(integer(value, path))


def string(value: object, path: str) -> str:
    if not isinstance(value, str):
        raise wrong_type(value, path, "a string")
    return value


def mapping(value: object, path: str) -> dict[str, object]:
    if not isinstance(value, dict):
        raise wrong_type(value, path, "an object")
    return value


def array(kind: Kind[_T], most: int | None = None) -> Kind[list[_T]]:
    def read(value: object, path: str) -> list[_T]:
        if not isinstance(value, list):
            raise wrong_type(value, path, "an array")
        if most is not None and len(value) > most:
            raise bad_field(path, f"may have at most {most} entries, not {len(value)}")
        return [kind(entry, f"{path}[{index}]") for index, entry in enumerate(value)]

    return read


def record(read_fields: Callable[[Fields], _T]) -> Kind[_T]:
    """An object, whose other fields are ignored."""

    def read(value: object, path: str) -> _T:
        fields = Fields(value, path)
        result = read_fields(fields)
        fields.close()
        return result

    return read


def keyword(*words: str) -> Kind[str]:
    def read(value: object, path: str) -> str:
        word = string(value, path)
        if word not in words:
            supported = " or ".join(map(repr, words))
            complaint = f"{reprlib.repr(word)} is not supported: it must be {supported}"
            raise bad_field(path, complaint, "unsupported_value")
        return word

    return read


_TOKEN_ID = re.compile(r"0|[1-9][0-9]{0,17}")


def read_sampling(fields: Fields) -> GenerationRequest:
    """The caller fills in the prompt."""
    sampling = {
        name: fields.either(name, *option.aliases, kind=integer if option.kind is int else number)
        for name, option in SAMPLING_OPTIONS.items()
    }
    return GenerationRequest(
        prompt="",
        sampling={name: value for name, value in sampling.items() if value is not None},
        logit_bias=fields.get("logit_bias", _logit_bias, {}),
        n=fields.get("n", integer, 1),
        stop=fields.either("stop", "stop_sequences", kind=_stops) or [],
        stop_token_ids=fields.get("stop_token_ids", token_ids, []),
        ignore_eos=fields.get("ignore_eos", boolean, False),
        skip_special_tokens=fields.get("skip_special_tokens", boolean, True),
        width=fields.optional("width", integer),
    )


def only_constraint(constraints: Mapping[str, Constraint | None]) -> Constraint | None:
    """The keys are the fields that gave them."""
    given = [path for path, constraint in constraints.items() if constraint is not None]
    if len(given) > 1:
        raise bad_field(given[1], f"cannot be combined with {given[0]}")
    return constraints[given[0]] if given else None


def seed(value: object, path: str) -> int:
    return integer(value, path) % 2**64


def count(value: object, path: str) -> int:
    if (result := integer(value, path)) < 0:
        raise bad_field(path, f"must not be negative, as {result} is")
    return result


def alternatives(value: object, path: str) -> int:
    """Checked here, because each protocol has its own name for it."""
    if not 0 <= (top := integer(value, path)) <= MAX_TOP_LOGPROBS:
        raise bad_field(path, f"must be from 0 to {MAX_TOP_LOGPROBS}, not {top}")
    return top


def request_id(value: object, path: str) -> str:
    """Checked here, because a batch makes a copy of it for each prompt."""
    if not 0 < len(name := string(value, path)) <= MAX_NAME_CHARACTERS:
        raise bad_field(path, f"must have 1 to {MAX_NAME_CHARACTERS} characters, not {len(name)}")
    return name


def json_text(value: object, path: str) -> str:
    """A schema, written piece by piece so that a huge one is refused early."""
    text = io.StringIO()
    for piece in json.JSONEncoder(ensure_ascii=False).iterencode(mapping(value, path)):
        text.write(piece)
        if text.tell() > MAX_GRAMMAR_CHARACTERS:
            raise bad_field(path, f"is over the limit of {MAX_GRAMMAR_CHARACTERS} characters")
    return text.getvalue()


def schema(value: object, path: str) -> JsonSchema:
    """An object, or a string that holds one."""
    return JsonSchema(value if isinstance(value, str) else json_text(value, path))


def regex(value: object, path: str) -> Regex:
    return Regex(string(value, path))


def token_ids(value: object, path: str) -> list[int]:
    # A long prompt is spared the making of a path for each of its ids.
    if isinstance(value, list) and all(type(entry) is int for entry in value):
        return value
    return array(integer)(value, path)


def tokens(value: object, path: str) -> Tokens:
    return Tokens(token_ids(value, path))


def text_or_tokens(value: object, path: str) -> str | Tokens:
    if not isinstance(value, str | list):
        raise wrong_type(value, path, "a string or an array")
    return value if isinstance(value, str) else tokens(value, path)


def is_batch(prompts: object) -> bool:
    return isinstance(prompts, list) and bool(prompts) and isinstance(prompts[0], str | list)


def prompts(value: object, path: str) -> list[str | Tokens]:
    """Text, ids, or an array of either."""
    if is_batch(value):
        return array(text_or_tokens, MAX_BATCH)(value, path)
    return [text_or_tokens(value, path)]


def _stops(value: object, path: str) -> list[str]:
    if not isinstance(value, str | list):
        raise wrong_type(value, path, "a string or an array")
    return [value] if isinstance(value, str) else array(string, MAX_STOPS)(value, path)


def _logit_bias(value: object, path: str) -> dict[int, float]:
    biases = {} if value == [] else mapping(value, path)
    if len(biases) > MAX_LOGIT_BIASES:
        raise bad_field(path, f"may have at most {MAX_LOGIT_BIASES} entries, not {len(biases)}")
    for key in biases:
        if not _TOKEN_ID.fullmatch(key):
            raise bad_field(path, f"has the key {reprlib.repr(key)}, which is not a token id")
    return {int(key): number(bias, f"{path}.{key}") for key, bias in biases.items()}


_MAX_UNREAD = 256
_LONGEST_NAME = 40
_SIMILARITY = 0.87

# Those of vLLM, SGLang, llama.cpp, Ollama, TGI and OpenRouter. A setting that only tunes one of
# them, such as `mirostat_tau`, does nothing alone.
_UNSUPPORTED: Neutrals = {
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
    "include_stop_str_in_output": (False,),
    "input_embeds": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "lora": ([],),
    "lora_path": (),
    "max_thinking_tokens": (),
    "mirostat": (0,),
    "mirostat_mode": (0,),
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
# Ours, which belong to another route or to another place in the body.
_OPTIONS = (
    *("prompt", "messages", "input_ids", "instructions", "tools", "tool_choice"),
    *("max_tokens", "max_completion_tokens", "max_new_tokens", "max_output_tokens"),
    *("n_predict", "num_predict", "min_tokens", "min_new_tokens", "n", "seed", "sampling_seed"),
    *("temperature", "top_k", "top_p", "min_p", "logit_bias", "logprobs", "top_logprobs"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "repeat_penalty"),
    *("stop", "stop_sequences", "stop_token_ids", "ignore_eos", "skip_special_tokens"),
    *("response_format", "structured_outputs", "json_schema", "regex"),
    *("guided_json", "guided_regex", "guided_choice", "chat_template_kwargs", "cache_salt"),
)
_BY_LETTERS = {name.replace("_", ""): name for name in _OPTIONS}
# Only a raw prompt leaves it unread, and that has no template.
_TEMPLATE_VALUES = "chat_template_kwargs"
# Objects in which other APIs keep their options.
_WRAPPERS = ("extra_body", "generation_config", "options", "parameters", "sampling_params")


def refuse_unread_options(fields: Fields, harmless: set[str] | None = None) -> None:
    """Call it last. What it leaves is ignored.

    A name is slow to judge, so the objects of one body share the names found `harmless`.
    """
    harmless = set() if harmless is None else harmless
    fields.unsupported(_UNSUPPORTED)
    for name, value in fields.unread().items():
        if name in _WRAPPERS and isinstance(value, dict):
            refuse_unread_options(Fields(value, fields.path(name)), harmless)
        elif name in harmless or value in ("", [], {}) or fields.path(name) == _TEMPLATE_VALUES:
            continue
        elif option := _option_like(name):
            complaint = (
                "does not belong here, and ignoring it would change the answer"
                if option == name
                else f"is not a known field: did you mean {option}?"
            )
            raise bad_field(fields.path(name), complaint, "unknown_parameter")
        elif len(harmless) == _MAX_UNREAD:
            complaint = f"is over the limit of {_MAX_UNREAD} unknown fields"
            raise bad_field(fields.path(name), complaint, "unknown_parameter")
        else:
            harmless.add(name)


def _option_like(name: str) -> str | None:
    letters = name[:_LONGEST_NAME].lower().replace("_", "").replace("-", "")
    close = get_close_matches(letters, _BY_LETTERS, n=1, cutoff=_SIMILARITY)
    return _BY_LETTERS[close[0]] if close else None


_CAUSE = (
    "this server takes no images, video or audio, "
    "and runs only the text model of a multimodal checkpoint"
)
_PART_TYPES = tuple(
    name
    for medium in ("image", "video", "audio")
    for name in (medium, f"{medium}_url", f"{medium}_embeds", f"input_{medium}")
)


def text_part_type(value: object, path: str) -> str:
    if value in _PART_TYPES:
        raise bad_field(path, f"{value!r} is not supported: {_CAUSE}", "unsupported_value")
    return keyword("text", "input_text", "output_text", "refusal")(value, path)


def refuse_media(fields: Fields, *names: str) -> None:
    for name in names:
        fields.optional(name, _nothing)


def _nothing(value: object, path: str) -> None:
    if value != []:
        raise bad_field(path, f"is not supported: {_CAUSE}", "unsupported_parameter")
