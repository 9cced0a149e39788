"""The model families, by the `model_type` in their `config.json`."""

from truedraft_workers.models import (
    deepseek_v4,
    dots3_note,
    gemma3,
    gemma4,
    glimmer,
    glm4,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mistral,
    phi3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
    qwen4,
    smollm3,
    smolvlm,
)
from truedraft_workers.models.base import Family

FAMILIES: dict[str, Family] = {
    **deepseek_v4.FAMILIES,
    **dots3_note.FAMILIES,
    **gemma3.FAMILIES,
    **gemma4.FAMILIES,
    **glimmer.FAMILIES,
    **glm4.FAMILIES,
    **gpt_oss.FAMILIES,
    **granite.FAMILIES,
    **lfm2.FAMILIES,
    **llama.FAMILIES,
    **mistral.FAMILIES,
    **phi3.FAMILIES,
    **qwen3_5.FAMILIES,
    **qwen3_moe.FAMILIES,
    **qwen3_next.FAMILIES,
    **qwen4.FAMILIES,
    **smollm3.FAMILIES,
    **smolvlm.FAMILIES,
}
