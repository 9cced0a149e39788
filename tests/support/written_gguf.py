"""Small GGUF files, written by the `gguf` package."""

import json
from pathlib import Path

import gguf
import numpy as np
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.support.tiny import CHAT_TEMPLATE, EOS_ID, EOS_TOKEN

HIDDEN = 32
_MODEL = {
    "llama.block_count": 1,
    "llama.context_length": 1024,
    "llama.embedding_length": HIDDEN,
    "llama.feed_forward_length": HIDDEN,
    "llama.attention.head_count": 2,
    "llama.attention.head_count_kv": 2,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
}
_MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
BYTES = [character for _, character in sorted(bytes_to_unicode().items())]


def vocabulary(tokens, types, **keys):
    """`keys` are those under `tokenizer.ggml`."""
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "token_type": types} | keys
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def byte_vocabulary(*more, **keys):
    """That of `save_byte_tokenizer`, and then `more` as pairs of a token and its type."""
    tokens, types = zip(*[(each, 1) for each in BYTES], (EOS_TOKEN, 3), *more, strict=True)
    keys = {"eos_token_id": EOS_ID} | keys
    return vocabulary(list(tokens), list(types), **keys) | {
        "tokenizer.chat_template": CHAT_TEMPLATE
    }


def vocabulary_of(tokenizer, **keys):
    """A `tokenizers.Tokenizer`, as far as a GGUF file keeps it."""
    added = tokenizer.get_added_tokens_decoder()
    tokens = [tokenizer.id_to_token(id_) for id_ in range(tokenizer.get_vocab_size())]
    types = [(3 if added[i].special else 4) if i in added else 1 for i in range(len(tokens))]
    model = json.loads(tokenizer.to_str())["model"]
    if model["byte_fallback"]:
        types = [6 if t.startswith("<0x") else kind for t, kind in zip(tokens, types, strict=True)]
        scores = [-float(id_) for id_ in range(len(tokens))]
        return vocabulary(tokens, types, model="llama", pre="default", scores=scores, **keys)
    return vocabulary(tokens, types, merges=[" ".join(pair) for pair in model["merges"]], **keys)


def llama_tensors(vocab_size=EOS_ID + 1, seed=0):
    shapes = {
        "token_embd": (vocab_size, HIDDEN),
        "output_norm": (HIDDEN,),
        "blk.0.attn_norm": (HIDDEN,),
        "blk.0.ffn_norm": (HIDDEN,),
        **{f"blk.0.{name}": (HIDDEN, HIDDEN) for name in _MATRICES},
    }
    random = np.random.default_rng(seed)
    return {f"{name}.weight": random.random(shape, np.float32) for name, shape in shapes.items()}


def write_llama(path, changes=None, *, seed=0, tensors=None, **options) -> Path:
    """A Llama of one layer. `changes` sets keys, or removes those that are None."""
    metadata = _MODEL | byte_vocabulary() | (changes or {})
    if tensors is None:
        tokens = metadata["tokenizer.ggml.tokens"]
        tensors = llama_tensors(len(tokens) if isinstance(tokens, list) else EOS_ID + 1, seed)
    return write_gguf(path, metadata, tensors, **options)


def write_gguf(path, metadata, tensors, **options) -> Path:
    """`options` are those of `GGUFWriter`. Returns the first part of a split file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.kv_data[0].clear()
    for key, value in ({"general.architecture": "llama"} | metadata).items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif type(value) is int and value >= 0:
            (writer.add_uint32 if value < 2**32 else writer.add_uint64)(key, value)
        elif value is not None and value != []:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        values, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    first = writer.format_shard_names(path)[0]
    writer.close()
    return first
