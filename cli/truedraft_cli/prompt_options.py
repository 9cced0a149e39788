"""The keys of a prompts file's record: its prompt, its options, its ids and its data.

People write an option as OpenAI, vLLM, SGLang, transformers, llama.cpp or Ollama spell it.
"""

import difflib
import functools
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from truedraft_cli.json_values import Pairs, plain
from truedraft_cli.output import CommandError

# Each name, with its other spellings. From `max_tokens` on they are the SDK's keywords.
_KEYS = {
    "prompt": "",
    "messages": "",
    "answer": "",
    "system": "system_prompt system_message system_instruction",
    "model": "",
    "raw": "",
    "do_sample": "",
    "enable_thinking": "",
    "response_format": "",
    "max_tokens": "max_new_tokens max_completion_tokens max_output_tokens max_gen_toks "
    "max_gen_len max_tokens_to_sample n_predict num_predict",
    "min_tokens": "min_new_tokens",
    "temperature": "temp",
    "seed": "sampling_seed random_seed",
    "top_k": "",
    "top_p": "",
    "min_p": "",
    "presence_penalty": "",
    "frequency_penalty": "",
    "repetition_penalty": "repeat_penalty",
    "logit_bias": "",
    "stop": "stops stop_sequence stop_sequences stop_strings stop_words",
    "stop_token_ids": "",
    "ignore_eos": "",
    "skip_special_tokens": "",
    "cache_salt": "",
    "tools": "",
    "tool_choice": "",
    "parallel_tool_calls": "",
    "chat_template_kwargs": "",
    "json_schema": "guided_json response_schema",
    "strict": "",
    "regex": "guided_regex",
}
# What cannot be honoured, each with the value that asks for nothing. Empty values never ask.
_UNSUPPORTED: dict[str, object] = {
    **dict.fromkeys(("n", "best_of", "num_return_sequences", "candidate_count", "num_beams"), 1),
    **dict.fromkeys(("length_penalty", "typical_p", "tfs_z"), 1),
    **dict.fromkeys(("min_length", "no_repeat_ngram_size", "mirostat", "top_logprobs"), 0),
    **dict.fromkeys(("use_beam_search", "echo", "include_stop_str_in_output"), False),
    **dict.fromkeys(("no_stop_trim", "continue_final_message", "return_full_text"), False),
    **dict.fromkeys(("logprobs", "return_logprob"), False),
    **dict.fromkeys(("add_generation_prompt", "add_special_tokens"), True),
    "spaces_between_special_tokens": True,
    **dict.fromkeys(("max_length", "truncate_prompt_tokens", "prompt_logprobs", "eos_token_id")),
    **dict.fromkeys(("allowed_token_ids", "bad_words", "bad_words_ids", "suppress_tokens")),
    **dict.fromkeys(("grammar", "guided_grammar", "ebnf", "structural_tag", "stop_regex")),
    **dict.fromkeys(("logits_processors", "lora_path", "lora_request", "adapter_id")),
    **dict.fromkeys(("chat_template", "reasoning_effort", "functions", "function_call")),
    **dict.fromkeys(("suffix", "history", "chat_history", "prompt_token_ids", "input_ids")),
    **dict.fromkeys(("image", "images", "image_url", "image_data", "audio", "video")),
}
# Objects whose keys count as the record's own. The first kind holds nothing but options.
_OPTION_GROUPS = (
    "sampling_params generation_config generation_kwargs generation_params gen_kwargs "
    "structured_outputs guided_decoding"
)
_MIXED_GROUPS = "body extra_body parameters params options config settings"
_WITHOUT_EFFECT = "method stream stream_options metadata"
_CLOSE_ENOUGH = 0.9


def _folded(key: str) -> str:
    return re.sub(r"[\s_-]", "", key.lower())


def _set_of(names: str) -> set[str]:
    return set(map(_folded, names.split()))


_NAMES = {each: name for name, others in _KEYS.items() for each in _set_of(f"{name} {others}")}
_NEUTRALS = {_folded(name): value for name, value in _UNSUPPORTED.items()}
_ONLY_OPTIONS, _GROUPS = _set_of(_OPTION_GROUPS), _set_of(f"{_OPTION_GROUPS} {_MIXED_GROUPS}")
_IDLE = _set_of(_WITHOUT_EFFECT)
_CONSTRAINT_KEYS = {"json": "json_schema", "jsonobject": "json_object", "choice": "choices"}


@dataclass
class Record:
    values: dict[str, Any] = field(default_factory=dict)
    """By the names of `_KEYS`. Null is no value: an exported table gives every row each key."""
    ids: dict[str, Any] = field(default_factory=dict)
    passed_over: list[str] = field(default_factory=list)

    def put(self, name: str, value: object) -> None:
        if name in self.values and self.values[name] != value:
            raise CommandError(f'has "{name}" twice; keep one')
        self.values[name] = value


def read_record(pairs: Pairs) -> Record:
    record = Record()
    for path, key, value, in_options in _flattened(pairs):
        folded, name = _folded(key), json.dumps(path, ensure_ascii=False)
        if known := _name_of(folded, value, in_options):
            record.put(known, value if known == "messages" else _value(known, plain(value)))
        elif folded in _NEUTRALS:
            if not _asks_nothing(plain(value), _NEUTRALS[folded]):
                raise CommandError(
                    f"{name} cannot be honoured; remove it, or rename it if it is data"
                )
        elif folded == "id" or re.search(r"[_-]id$|[a-z]I[dD]$", key):
            record.ids.setdefault("id" if folded == "id" else key, plain(value))
        elif folded == "url" and value in ("/v1/completions", "/v1/chat/completions"):
            record.put("raw", value == "/v1/completions")
        elif meant := _misspelt(folded):
            raise CommandError(
                f'{name} is not an option; write "{meant}", or rename it if it is data'
            )
        elif folded not in _IDLE:
            if in_options:
                raise CommandError(f"{name} cannot be honoured; remove it")
            record.passed_over.append(name)
    _translate(record)
    return record


def _flattened(
    pairs: Pairs, prefix: str = "", in_options: bool = False
) -> Iterator[tuple[str, str, Any, bool]]:
    for key, value in pairs:
        folded = _folded(key)
        if folded in _GROUPS and isinstance(value, Pairs):
            yield from _flattened(value, f"{prefix}{key}.", folded in _ONLY_OPTIONS)
        elif value is not None:
            if folded in _ONLY_OPTIONS:
                raise CommandError(f'"{prefix}{key}" must be an object')
            yield prefix + key, key, value, in_options


def _name_of(folded: str, value: object, in_options: bool) -> str | None:
    """Data sets use some of these words too, for a database's schema or a quiz's choices."""
    is_object = isinstance(value, Pairs) or (isinstance(value, str) and value.startswith("{"))
    if folded in ("schema", "format") and is_object:
        return "json_schema"
    if folded == "jsonobject" or (folded, value) == ("format", "json"):
        return "json_object"
    if folded == "think" and isinstance(value, bool):
        return "enable_thinking"
    if folded == "guidedchoice":
        return "choices"
    return _NAMES.get(folded) or (_CONSTRAINT_KEYS.get(folded) if in_options else None)


def _value(name: str, value: object) -> object:
    if name in ("raw", "do_sample", "enable_thinking") and not isinstance(value, bool):
        raise CommandError(f'"{name}" must be true or false')
    if name in ("system", "model") and not isinstance(value, str):
        raise CommandError(f'"{name}" must be a string')
    if name == "json_object" and value == "json":
        return True
    if name == "json_schema" and isinstance(value, str) and value:
        try:
            return json.loads(value)
        except ValueError as error:
            raise CommandError(f"the schema is not valid JSON: {error}") from error
    if isinstance(value, float) and not math.isfinite(value) and name != "answer":
        raise CommandError(f'"{name}" is {value}; write a number, or null')
    # A table writes a column of integers as floats once it has a gap. Large ones have lost digits.
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 and name != "answer":
        return int(value)
    return value


def _asks_nothing(value: object, neutral: object) -> bool:
    return value == neutral or value in ("", [], {})


@functools.cache
def _misspelt(folded: str) -> str | None:
    long_names = [each for each in _NAMES if len(each) >= len("maxtokens")]
    close = difflib.get_close_matches(folded, long_names, 1, _CLOSE_ENOUGH)
    return _NAMES[close[0]] if close else None


def _translate(record: Record) -> None:
    """Leaves only what the SDK has a keyword for, beside the prompt's own parts."""
    values = record.values
    for name in values.keys() - {"prompt", "messages", "answer"}:
        if values[name] == "" or (name == "tools" and values[name] == []):
            del values[name]
    samples = values.pop("do_sample", None)
    if samples and not values.get("temperature"):
        raise CommandError('"do_sample" needs a "temperature" above 0')
    if samples is False:
        values["temperature"] = 0
    if "enable_thinking" in values:
        variables = values.get("chat_template_kwargs", {})
        if not isinstance(variables, dict):
            raise CommandError('"chat_template_kwargs" must be an object')
        values["chat_template_kwargs"] = {
            "enable_thinking": values.pop("enable_thinking")
        } | variables
    match values.pop("response_format", None):
        case {"json_schema": {"schema": schema, **rest}} | {"schema": schema, **rest}:
            record.put("json_schema", schema)
            if rest.get("strict"):
                record.put("strict", rest["strict"])
        case {"type": "json_object"}:
            record.put("json_object", True)
        case {"type": "text"}:
            record.put("json_object", False)
        case None:
            pass
        case _:
            raise CommandError(
                '"response_format" must be as in OpenAI\'s API: of type text, json_object, '
                "or json_schema with a schema"
            )
