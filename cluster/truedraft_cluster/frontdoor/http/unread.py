"""Of the options that no route has read, refuses those that would change the answer."""

from difflib import get_close_matches

from truedraft_cluster.frontdoor.http.errors import bad_field
from truedraft_cluster.frontdoor.http.fields import Fields, Neutrals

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
