"""How runs of version 1 named their checkpoints, so that they can be recognised and resumed."""

import hashlib
from dataclasses import is_dataclass

import torch

from truedraft_workers.config.checkpoint import Checkpoint
from truedraft_workers.loader.reader import read_rows
from truedraft_workers.loader.weight_files import stored_parts

_DECODER = (
    "model_type vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads "
    "num_key_value_heads head_dim max_position_embeddings rms_norm_eps rope_theta rope_scaling "
    "tie_word_embeddings qkv_bias o_bias mlp_bias qk_norm"
)
_RECORDS = {
    "StackedConfig": f"{_DECODER} parts",
    "DecoderConfig": _DECODER,
    "Stack": "layers head_layer norm_offset plain_final_norm post_norm_eps normed_embedding "
    "streams logit_multiplier logit_cap",
    "Layer": "mixer mlp",
    "Streams": "count iterations eps",
    "AttentionPart": "heads kv_heads head_dim rotary window qkv_bias o_bias qk_norm query_scale "
    "gate",
    "DeltaPart": "key_heads value_heads key_dim value_dim taps",
    "LatentPart": "heads q_rank kv_rank nope_dim value_dim rotary window indexer",
    "CompressedPart": "heads head_dim q_rank output_groups output_rank rotary window ratio indexer",
    "IndexerPart": "heads head_dim chosen",
    "ExpertsPart": "router expert shared shared_name gated_shared",
    "Router": "experts chosen scoring normalized scale choice groups kept_groups",
    "MlpPart": "size bias limit",
    "Rotary": "size theta scaling",
    "Llama3Scaling": "factor low_freq_factor high_freq_factor original_max_position_embeddings",
    "YarnScaling": "factor beta_fast beta_slow original_max_position_embeddings",
    "Window": "behind ahead anchored",
}
"""The words of the text that was hashed. They belong to the format, and follow no class."""


def identity(checkpoint: Checkpoint) -> str:
    """It covers the config, all vectors, and the first and last row of each matrix."""
    digest = hashlib.sha256(_text(checkpoint.config).encode())
    for name, info in sorted(checkpoint.tensors.items()):
        digest.update(f"{name} {info.dtype} {info.shape}".encode())
        for stored in stored_parts(info):
            rows = range(stored.shape[0])
            for sample in (rows,) if len(stored.shape) == 1 else (rows[:1], rows[-1:]):
                digest.update(read_rows(stored, sample).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def _text(value: object) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_text, value))}{',' * (len(value) == 1)})"
    for record, keys in _RECORDS.items() if is_dataclass(value) else ():
        if all(hasattr(value, key) for key in keys.split()):
            items = (f"{key}={_text(getattr(value, key))}" for key in keys.split())
            return f"{record}({', '.join(items)})"
    return f"'{value}'" if isinstance(value, str) else str(value)
