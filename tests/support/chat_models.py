"""Byte tokenizers with small chat templates in each tool and reasoning format."""

from functools import cache
from itertools import count
from pathlib import Path
from types import SimpleNamespace

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from truedraft_cluster.frontend.deepseek_v4 import deepseek_v4_template
from truedraft_cluster.protocol.engine import Finish, SpecStats, Update
from truedraft_cluster.protocol.request import Chat, Message
from truedraft_cluster.structured.detect import detect_formats
from truedraft_cluster.structured.reply_parser import ReplyParser, reply_shape
from truedraft_cluster.structured.syntax import DSML, MARKERS

EOS_ID = 256
_MOST_MARKERS = 5
VOCAB_SIZE = EOS_ID + 1 + _MOST_MARKERS
MARKER_KINDS = ("bytes", "added", "special")

_TURNS = (
    "{% for tool in tools or [] %}[tool] {{ tool | tojson }}\n{% endfor %}"
    "{% for message in messages %}[{{ message.role }}] {{ message.content }}"
    "{% for call in message.tool_calls or [] %}CALL{% endfor %}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant] START{% endif %}"
)
_OBJECT = '{"name": "{{ call.function.name }}", "KEY": {{ call.function.arguments | tojson }}}'
# Without `enable_thinking` the model chooses. True opens the reasoning, and false closes it.
_THINKING = (
    "{% if enable_thinking is defined %}<think>\n"
    "{% if not enable_thinking %}{{ '\\n</think>\\n\\n' }}{% endif %}{% endif %}"
)
_ARGUMENTS = (
    "{% for key, value in call.function.arguments | items %}"
    "BEFORE{{ value if value is string else value | tojson }}AFTER\n{% endfor %}"
)


def _tagged(start, head, before, after, end):
    call = head + "\n" + _ARGUMENTS.replace("BEFORE", before).replace("AFTER", after) + end
    call = call.replace("NAME", "{{ call.function.name }}").replace("KEY", "{{ key }}")
    return _TURNS.replace("START", start).replace("CALL", call)


TEMPLATES = {
    "qwen-xml": _tagged(
        _THINKING,
        "<tool_call>\n<function=NAME>",
        "<parameter=KEY>\n",
        "\n</parameter>",
        "</function>\n</tool_call>",
    ),
    "dots": _tagged(
        _THINKING,
        '<dots_function_call>\n<invoke name="NAME">',
        '<parameter name="KEY">\n',
        "\n</parameter>",
        "</invoke>\n</dots_function_call>",
    ),
    "muse": _tagged(
        "<|start|>assistant",
        ' to=NAME<|message|><atem:function_calls>\n<atem:invoke name="NAME">',
        '<atem:parameter name="KEY">',
        "</atem:parameter>",
        "</atem:invoke>\n</atem:function_calls><|eom|>",
    ),
    "deepseek-v4": deepseek_v4_template(),
    "qwen": _TURNS.replace("START", _THINKING).replace(
        "CALL", f"<tool_call>\n{_OBJECT.replace('KEY', 'arguments')}\n</tool_call>"
    ),
    "llama3": _TURNS.replace("START", "").replace(
        "CALL", f"<|python_tag|>{_OBJECT.replace('KEY', 'parameters')}"
    ),
    "granite": _TURNS.replace("START", "").replace(
        "CALL", f"<|tool_call|>[{_OBJECT.replace('KEY', 'arguments')}]"
    ),
    "mistral": _TURNS.replace("START", "").replace(
        "CALL", f"[TOOL_CALLS][{_OBJECT.replace('KEY', 'arguments')}]"
    ),
    "mistral-args": _TURNS.replace("START", "").replace(
        "CALL",
        "[TOOL_CALLS]{{ call.function.name }}[CALL_ID]a1[ARGS]"
        "{{ call.function.arguments | tojson }}",
    ),
    "none": _TURNS.replace("START", "").replace("CALL", _OBJECT.replace("KEY", "arguments")),
}
TEMPLATES["generic"] = TEMPLATES["none"]


@cache
def chat_tokenizer(tool_format="qwen", markers="added"):
    """Ids 0 to 255 are bytes and 256 is EOS. The format's markers follow, unless they are bytes."""
    vocabulary = {character: byte for byte, character in bytes_to_unicode().items()}
    backend = Tokenizer(models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|end|>"])
    template = TEMPLATES[tool_format]
    # As in the real vocabularies, DeepSeek's tags share one token and Muse's have none.
    tokens = [marker for marker in MARKERS if DSML not in marker and "atem:" not in marker]
    for marker in (*tokens, DSML):
        if markers != "bytes" and marker in template:
            backend.add_tokens([AddedToken(marker, special=markers == "special", normalized=False)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", chat_template=template
    )


def save_chat_model(folder, tool_format="qwen", markers="added", **overrides) -> Path:
    """A tiny random checkpoint with such a tokenizer. Overrides are those of `save_tiny`."""
    from tests.support.tiny import save_tiny  # It imports torch, which the parsers' tests can skip.

    save_tiny(folder, **{"vocab_size": VOCAB_SIZE, **overrides})
    chat_tokenizer(tool_format, markers).save_pretrained(folder)
    return Path(folder)


def shape_of(
    tokenizer, tool_format="auto", *, constrained=False, thinking=None, question="Hi", **chat_fields
):
    chat = Chat([Message("user", question)], **chat_fields)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}],
        tokenize=False,
        add_generation_prompt=True,
        **({} if thinking is None else {"enable_thinking": thinking}),
    )
    formats = detect_formats(tokenizer, tool_format, "auto")
    return reply_shape(formats, chat, prompt, tokenizer.encode(prompt), constrained)


def token_pieces(tokenizer, ids):
    """The text that each token completes, with every marker spelled out."""
    stream = decoders.DecodeStream(skip_special_tokens=False)
    backend = tokenizer.backend_tokenizer
    return ["" if id_ == EOS_ID else stream.step(backend, id_) or "" for id_ in ids]


def parse_reply(shape, ids, pieces, ends=None, *, choice=0, seed="7", **parser_options):
    """Feeds the tokens in updates that end at `ends`, by default one each, and joins the deltas."""
    parser = ReplyParser(shape, seed, **parser_options)
    finish = Finish("stop", len(ids), SpecStats(0, 0, 0, 0.0, 0.0, ()), 0.0, 0.0, None)
    deltas, start = [], 0
    for end in count(1) if ends is None else (*ends, len(ids)):
        chunk, is_last = tuple(pieces[start:end]), end >= len(ids)
        update = Update(
            "request",
            tuple(ids[start:end]),
            "".join(chunk),
            pieces=chunk,
            finish=finish if is_last else None,
        )
        deltas.append(parser.feed(choice, update))
        assert deltas[-1].reasoning_tokens <= len(update.token_ids)
        start = end
        if is_last:
            break
    call_ids, calls = [], []
    for call in (call for delta in deltas for call in delta.tool_calls):
        assert (call.id is not None) == (call.name is not None) == (call.index == len(calls))
        if call.id:
            call_ids.append(call.id)
            calls.append((call.name, ""))
        calls[call.index] = (calls[call.index][0], calls[call.index][1] + call.arguments)
    reply = SimpleNamespace(
        text="".join(delta.update.text for delta in deltas),
        content="".join(delta.content for delta in deltas),
        reasoning="".join(delta.reasoning for delta in deltas),
        reasoning_tokens=sum(delta.reasoning_tokens for delta in deltas),
        calls=calls,
        call_ids=call_ids,
    )
    return reply, deltas
