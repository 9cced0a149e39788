"""Replies as gpt-oss, Gemma 4, GLM and LFM2 write them, spelled out apart from our own tables.

Each family has a byte tokenizer with its control tokens, and a small template with the habits of
the published one.
"""

import json
import re
from functools import cache

from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerFast

from tests.support.chat_models import chat_tokenizer

CALL_FORMATS = ("harmony", "gemma4", "glm4", "glm4.5", "glm4.7", "lfm2")
NEXT = "<|end|><|start|>assistant"
Q = '<|"|>'
EOS = "<|eos|>"

_THINK = "<think> </think>"
_GLM = f"{_THINK} <|assistant|> <|observation|> <tool_call> </tool_call>"
_GLM += " <arg_key> </arg_key> <arg_value> </arg_value>"
TOKENS = {
    "harmony": "<|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|> <|return|>",
    "gemma4": f"<|channel> <channel|> <|tool_call> <tool_call|> {Q} <|tool_response> <turn|>",
    "glm4": "<|assistant|> <|observation|>",
    "glm4.5": _GLM,
    "glm4.7": _GLM,
    "lfm2": "<|tool_call_start|> <|tool_call_end|>",
    "mistral": "[THINK] [/THINK] [TOOL_CALLS] [ARGS]",
    "granite": "<|tool_call|>",
    "none": "",
}


def _template(turn, start=""):
    tools = "{% for t in tools or [] %}{{ t.function.name + ': ' + t.function.description }};"
    turns = f"{{% for message in messages %}}{turn}{{% endfor %}}"
    return f"{tools}{{% endfor %}}{turns}{{% if add_generation_prompt %}}{start}{{% endif %}}"


_THINK_COMMENT = "{# </think> #}"
_TURN = "[{{ message.role }}]{{ message.content }}"
_CALLS = "{% for c in message.tool_calls or [] %}CALL{% endfor %}"
_KEYED = (
    "<tool_call>{{ c.function.name }}{% for k, v in c.function.arguments | items %}"
    "GAP<arg_key>{{ k }}</arg_key>GAP<arg_value>{{ v }}</arg_value>{% endfor %}GAP</tool_call>"
)
TEMPLATES = {
    "harmony": _template(
        "{% if message.tool_calls %}{% set f = message.tool_calls[0].function %}"
        "{% if message.content and message.thinking %}{{ raise_exception('both') }}{% endif %}"
        "{% if message.thinking %}"
        "<|start|>assistant<|channel|>analysis<|message|>{{ message.thinking }}<|end|>{% endif %}"
        "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
        "{{ f.arguments | tojson }}<|call|>{% else %}"
        "<|start|>{{ message.role }}<|message|>{{ message.content }}<|end|>{% endif %}",
        "{{ reasoning_effort }}<|start|>assistant",
    ),
    "gemma4": _template(
        "{% if message.reasoning_content %}"
        "<|channel>thought\n{{ message.reasoning_content }}<channel|>{% endif %}"
        + _CALLS.replace("CALL", "<|tool_call>call:{{ c.function.name }}{{ c.function.arguments }}")
        + _TURN,
        "{% if enable_thinking is false %}<|channel>thought\n<channel|>{% endif %}",
    ),
    "glm4": _template(
        "{% if message.role == 'observation' %}<|observation|>\n{{ message.content }}"
        "{% elif message.role != 'tool' %}"
        "<|{{ message.role }}|>{{ message.metadata }}\n{{ message.content }}{% endif %}",
        "{# # \u53ef\u7528\u5de5\u5177 #}<|assistant|>",
    ),
    "glm4.5": _template(
        _TURN + _CALLS.replace("CALL", _KEYED.replace("GAP", "{{ '\\n' }}")), _THINK_COMMENT
    ),
    "glm4.7": _template(_TURN + _CALLS.replace("CALL", _KEYED.replace("GAP", "")), _THINK_COMMENT),
    "lfm2": _template(_TURN),
    "mistral": _template(_TURN, "{# [THINK] [/THINK] [TOOL_CALLS] [ARGS] #}"),
    "granite": _template(_TURN, "{# </think> <response></response> <|tool_call|> #}"),
}


@cache
def family_tokenizer(family, markers="special", template=None):
    """As `chat_tokenizer`'s, but with another name for its EOS token, which harmony needs."""
    source = chat_tokenizer("none").backend_tokenizer.to_str().replace("<|end|>", EOS)
    backend = Tokenizer.from_str(source)
    for token in TOKENS[family].split() if markers != "bytes" else ():
        backend.add_tokens([AddedToken(token, special=markers == "special", normalized=False)])
    template = template or TEMPLATES[family]
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=EOS, chat_template=template)


def turn(family, *calls, text=""):
    """A reply of some text and then calls, each a name and arguments."""
    written = [_call(family, name, arguments) for name, arguments in calls]
    if family == "harmony":
        channel = "commentary" if calls else "final"
        return NEXT.join([f"<|channel|>{channel}<|message|>{text}"] * bool(text) + written)
    if family == "glm4":
        return "<|assistant|>".join([text] * bool(text) + written)
    if family == "lfm2" and calls:
        return f"{text}<|tool_call_start|>[{', '.join(written)}]<|tool_call_end|>"
    return text + ("\n" if family == "glm4.5" else "").join(written)


def _call(family, name, arguments):
    as_json = json.dumps(arguments, ensure_ascii=False)
    if family == "harmony":
        return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{as_json}"
    if family == "gemma4":
        return f"<|tool_call>call:{name}{_gemma(arguments)}<tool_call|>"
    if family == "glm4":
        return f"{name}\n{as_json}"
    if family == "lfm2":
        return f"{name}({', '.join(f'{k}={_python(v)}' for k, v in arguments.items())})"
    tags = [f"<tool_call>{name}"]
    for key, value in arguments.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        tags += f"<arg_key>{key}</arg_key>", f"<arg_value>{text}</arg_value>"
    return ("\n" if family == "glm4.5" else "").join([*tags, "</tool_call>"])


def _gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma, value))}]"
    return Q + value + Q if isinstance(value, str) else json.dumps(value)


def _python(value):
    is_constant = value is None or isinstance(value, bool)
    return repr(value) if is_constant else json.dumps(value, ensure_ascii=False)


def scraps(text):
    """The text's control tokens and what is between them."""
    return [part for part in re.split(r"(<[^<>]*>)", text) if part]
