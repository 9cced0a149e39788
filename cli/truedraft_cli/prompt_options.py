"""Sorts the keys of a prompts file's record into its prompt, its options, its ids and its data.

An option may be spelled as in OpenAI, vLLM, SGLang, transformers, llama.cpp or Ollama. One that
would change the answer and cannot be honoured is refused, never taken for data.
"""

import difflib
import functools
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from truedraft_cli.output import CommandError
from truedraft_workers.protocol.sampling_params import SAMPLING_OPTIONS

# The keys that a record may have. All but the first ten are the SDK's keywords.
_KEYS = (
    *("prompt", "messages", "answer", "system", "model", "raw", "images"),
    *("do_sample", "enable_thinking", "response_format"),
    *SAMPLING_OPTIONS,
    *("max_tokens", "min_tokens", "seed", "logit_bias", "stop", "stop_token_ids", "ignore_eos"),
    *("skip_special_tokens", "cache_salt", "json_schema", "strict", "regex"),
    *("tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs"),
    *("reasoning_effort", "reasoning_budget", "continue_final_message", "add_generation_prompt"),
)
# Other spellings, besides those in `SAMPLING_OPTIONS`. Case, `_` and `-` never matter.
_ALIASES = {
    "system": "system_prompt system_message system_instruction",
    "images": "image image_url image_urls image_path image_paths",
    "max_tokens": "max_new_tokens max_completion_tokens max_output_tokens max_gen_toks "
    "max_gen_len max_tokens_to_sample n_predict num_predict",
    "min_tokens": "min_new_tokens",
    "temperature": "temp",
    "seed": "sampling_seed random_seed",
    "stop": "stops stop_sequence stop_sequences stop_strings stop_words",
    "json_schema": "guided_json response_schema",
    "regex": "guided_regex",
    "reasoning_budget": "thinking_token_budget thinking_budget",
}
# Options that cannot be honoured, each with its default, which is allowed. So is an empty value.
_UNSUPPORTED: dict[str, object] = {
    **dict.fromkeys(("n", "best_of", "num_return_sequences", "candidate_count", "num_beams"), 1),
    **dict.fromkeys(("length_penalty", "typical_p", "tfs_z"), 1),
    **dict.fromkeys(("min_length", "no_repeat_ngram_size", "mirostat", "top_logprobs"), 0),
    **dict.fromkeys(("use_beam_search", "echo", "include_stop_str_in_output"), False),
    **dict.fromkeys(("no_stop_trim", "return_full_text"), False),
    **dict.fromkeys(("logprobs", "return_logprob"), False),
    "add_special_tokens": True,
    "spaces_between_special_tokens": True,
    **dict.fromkeys(("max_length", "truncate_prompt_tokens", "prompt_logprobs", "eos_token_id")),
    **dict.fromkeys(("allowed_token_ids", "bad_words", "bad_words_ids", "suppress_tokens")),
    **dict.fromkeys(("grammar", "guided_grammar", "ebnf", "structural_tag", "stop_regex")),
    **dict.fromkeys(("logits_processors", "lora_path", "lora_request", "adapter_id")),
    **dict.fromkeys(("chat_template", "functions", "function_call")),
    **dict.fromkeys(("suffix", "history", "chat_history", "prompt_token_ids", "input_ids")),
    **dict.fromkeys(("image_data", "audio", "video")),
}
# Objects whose keys count as the record's own. The first kind holds nothing but options.
_OPTION_GROUPS = (
    "sampling_params generation_config generation_kwargs generation_params gen_kwargs "
    "structured_outputs guided_decoding"
)
_MIXED_GROUPS = "body extra_body parameters params options config settings"
# Inside a group of options, these short keys are constraints too.
_CONSTRAINT_KEYS = {"json": "json_schema", "choice": "choices"}
_MISSPELLING_SIMILARITY = 0.9


def _folded(key: str) -> str:
    return re.sub(r"[\s_-]", "", key.lower())


def _set_of(names: str) -> set[str]:
    return set(map(_folded, names.split()))


_NAMES = {
    **{_folded(name): name for name in _KEYS},
    **{_folded(each): name for name, option in SAMPLING_OPTIONS.items() for each in option.aliases},
    **{each: name for name, aliases in _ALIASES.items() for each in _set_of(aliases)},
}
_NEUTRALS = {_folded(name): value for name, value in _UNSUPPORTED.items()}
_ONLY_OPTIONS, _GROUPS = _set_of(_OPTION_GROUPS), _set_of(f"{_OPTION_GROUPS} {_MIXED_GROUPS}")
_WITHOUT_EFFECT = _set_of("method stream stream_options metadata")


@dataclass
class Record:
    values: dict[str, Any] = field(default_factory=dict)
    """By their usual names. Nulls are left out: an exported table gives every row each key."""
    ids: dict[str, Any] = field(default_factory=dict)
    data_keys: list[str] = field(default_factory=list)

    def put(self, name: str, value: object) -> None:
        if name in self.values and self.values[name] != value:
            raise CommandError(f'has "{name}" twice; keep one')
        self.values[name] = value


def read_record(written: dict[str, Any]) -> Record:
    record = Record()
    for path, key, value, in_options in _flattened(written):
        folded, name = _folded(key), json.dumps(path, ensure_ascii=False)
        if known := _name_of(folded, value, in_options):
            record.put(known, _value(known, value))
        elif folded in _NEUTRALS:
            if value not in (_NEUTRALS[folded], "", [], {}):
                raise CommandError(
                    f"{name} cannot be honoured; remove it, or rename it if it is data"
                )
        elif folded == "id" or re.search(r"[_-]id$|[a-z]I[dD]$", key):
            record.ids.setdefault("id" if folded == "id" else key, value)
        elif folded == "url" and value in ("/v1/completions", "/v1/chat/completions"):
            record.put("raw", value == "/v1/completions")
        elif meant := _misspelt(folded):
            raise CommandError(
                f'{name} is not an option; write "{meant}", or rename it if it is data'
            )
        elif folded not in _WITHOUT_EFFECT:
            if in_options:
                raise CommandError(f"{name} cannot be honoured; remove it")
            record.data_keys.append(name)
    _translate(record)
    return record


def _flattened(
    written: dict[str, Any], prefix: str = "", in_options: bool = False
) -> Iterator[tuple[str, str, Any, bool]]:
    """Yields each key's path, the key, its value, and whether it is in a group of options."""
    for key, value in written.items():
        folded = _folded(key)
        if folded in _GROUPS and isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.", folded in _ONLY_OPTIONS)
        elif value is not None:
            if folded in _ONLY_OPTIONS:
                raise CommandError(f'"{prefix}{key}" must be an object')
            yield prefix + key, key, value, in_options


def _name_of(folded: str, value: object, in_options: bool) -> str | None:
    """The option that a key names, if any.

    Some keys count only with a value of the right type, since data sets use them too, as for a
    database's schema.
    """
    is_object = isinstance(value, dict) or (isinstance(value, str) and value.startswith("{"))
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
    if name == "images":
        names = value if isinstance(value, list) else [value] if value else []
        if not all(isinstance(each, str) for each in names):
            raise CommandError('"images" must be a path or a URL, or a list of them')
        return names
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


@functools.cache
def _misspelt(folded: str) -> str | None:
    """The option that a key is very close to. Such a key is refused, never read as that option."""
    long_names = [each for each in _NAMES if len(each) >= len("maxtokens")]
    close = difflib.get_close_matches(folded, long_names, 1, _MISSPELLING_SIMILARITY)
    return _NAMES[close[0]] if close else None


def _translate(record: Record) -> None:
    """Rewrites `do_sample`, `enable_thinking` and `response_format` as the SDK's keywords."""
    values = record.values
    for name in values.keys() - {"prompt", "messages", "answer"}:
        if values[name] == "" or (name == "tools" and values[name] == []):
            del values[name]
    for name, default in (("continue_final_message", False), ("add_generation_prompt", True)):
        if values.get(name) is default:  # A raw prompt would refuse it.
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
