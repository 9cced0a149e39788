"""The model families, by the `model_type` in their `config.json`."""

from truedraft_workers.models import (
    deepseek_v4,
    dots3_note,
    glimmer,
    glm4,
    granite,
    llama,
    mistral,
    phi3,
    qwen3_5,
    qwen3_moe,
    smollm3,
)
from truedraft_workers.models.base import Family

FAMILIES: dict[str, Family] = {
    "llama": llama.LLAMA,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "qwen3_moe": qwen3_moe.FAMILY,
    "qwen3_5": qwen3_5.DENSE,
    "qwen3_5_moe": qwen3_5.MOE,
    "muse_glimmer": glimmer.FAMILY,
    "dots3_note": dots3_note.FAMILY,
    "deepseek_v4": deepseek_v4.FAMILY,
    "smollm3": smollm3.FAMILY,
    "granite": granite.DENSE,
    "granitemoe": granite.MOE,
    "mistral": mistral.MISTRAL,
    "ministral": mistral.MINISTRAL,
    "mistral3": mistral.MISTRAL_3,
    "ministral3": mistral.MINISTRAL_3,
    "phi3": phi3.FAMILY,
    "glm4": glm4.DENSE,
    "glm4_moe": glm4.MOE,
}
