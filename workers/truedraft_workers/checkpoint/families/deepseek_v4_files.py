"""How DeepSeek-V4's files name its tensors, and the two kinds of drafter that they may hold."""

from collections.abc import Collection
from itertools import count

from truedraft_workers.checkpoint.drafter_types import BlockMask, DFlashConfig
from truedraft_workers.checkpoint.families.base import MtpLayout, StoredDrafter
from truedraft_workers.checkpoint.fields import Fields
from truedraft_workers.checkpoint.types import DecoderConfig
from truedraft_workers.errors import SetupError
from truedraft_workers.parts.latent import CompressedPart

# They take the published names, those of transformers, and the mix of both that it saves.
RENAMES = (
    (r"^(model\.)?(embed|embed_tokens)\.", "model.embed_tokens."),
    (r"^(model\.)?head\.", "lm_head."),
    (r"^(?=layers\.|norm\.|hc_head)", "model."),
    (r"^(mtp\.\d+)\.(embed|emb\.tok_emb)\.", r"\1.embed_tokens."),
    (r"^(mtp\.\d+)\.head\.", r"\1.lm_head."),
    (r"\.hc_head(_|\.hc_)", ".hc_head."),
    (r"\.hc_(attn|ffn)_", r".\1_hc."),
    (r"\.fn$", ".fn.weight"),
    (r"\.attn_norm\.", ".input_layernorm."),
    (r"\.ffn_norm\.", ".post_attention_layernorm."),
    (r"\.attn\.", ".self_attn."),
    (r"\.ffn\.", ".mlp."),
    (r"\.attn_sink$", ".sinks"),
    (r"\.indexer\.compressor\.", ".indexer."),
    (r"\.self_attn\.indexer\.", ".self_attn.compressor.indexer."),
    (r"\.indexer\.weights_proj\.", ".indexer.scorer.weights_proj."),
    (r"\.(self_attn|compressor|indexer)\.norm\.", r".\1.kv_norm."),
    (r"\.q_norm\.", ".q_a_norm."),
    (r"\.ape$", ".position_bias"),
    (r"\.w(q_a|q_b|kv|gate|o_a|o_b)\.", r".\1_proj."),
    (r"\.gate\.bias$", ".gate.e_score_correction_bias"),
    (r"\.w1\.", ".gate_proj."),
    (r"\.w2\.", ".down_proj."),
    (r"\.w3\.", ".up_proj."),
)

_BESIDE_THE_LAYER = (
    "enorm",
    "hnorm",
    "e_proj",
    "h_proj",
    "hc_head",
    "norm",
    "embed_tokens",
    "lm_head",
)
MTP_LAYOUT = MtpLayout(
    "num_nextn_predict_layers",
    {f"{name}.": f"mtp.{{head}}.{name}." for name in _BESIDE_THE_LAYER}
    | {"layers.0.": "mtp.{head}."},
)
_IN_THE_LAST_STAGE = ("hc_head", "norm", "markov_head", "confidence_head", "lm_head")


def find_dspark(
    config: Fields, model: DecoderConfig, tensors: Collection[str]
) -> StoredDrafter | None:
    """Its stages are layers like the MTP head's. Each row sees the block and a window before it."""
    if not ("mtp.0.main_proj.weight" in tensors if tensors else "dspark_block_size" in config):
        return None
    taps = tuple(layer + 1 for layer in config.ids("dspark_target_layer_ids"))
    if not taps:
        raise SetupError(f"{config.filename} gives no dspark_target_layer_ids")
    stored = next(i for i in count() if f"mtp.{i}.input_layernorm.weight" not in tensors)
    stages, layer = stored or len(taps), model.stack.head_layer
    assert layer and isinstance(layer.mixer, CompressedPart)
    window = BlockMask(reach=(layer.mixer.window.behind or 0) + 1, from_anchor=True)
    dspark = DFlashConfig(
        block_size=config.integer("dspark_block_size"),
        mask_token_id=config.integer("dspark_noise_token_id", minimum=0),
        taps=taps,
        masks=(window,) * stages,
        sample_from_anchor=True,
        markov_rank=config.integer("dspark_markov_rank"),
        confidence_head=True,
        confidence_reads_markov=True,
        raw_confidence=True,
    )
    prefixes = {
        "fc.": "mtp.0.main_proj.",
        "hidden_norm.": "mtp.0.main_norm.",
        "embed_tokens.": "mtp.0.embed_tokens.",
        **{f"layers.{stage}.": f"mtp.{stage}." for stage in range(stages)},
        **{f"{name}.": f"mtp.{stages - 1}.{name}." for name in _IN_THE_LAST_STAGE},
    }
    return StoredDrafter(model.as_head(stages), dspark, prefixes)
