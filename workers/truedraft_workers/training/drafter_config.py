"""Chooses the shape of the drafter to train, and writes its `config.json`.

The layout of that file is z-lab's for DFlash where it fits, and otherwise that of speculators.
"""

import os
from dataclasses import replace

from transformers import PreTrainedTokenizerFast

from truedraft_workers.config.checkpoint import Checkpoint, DecoderConfig
from truedraft_workers.config.drafter import BlockMask, DFlashConfig, OwnVocabulary
from truedraft_workers.loader.filenames import CONFIG_FILE
from truedraft_workers.loader.sources import is_from_gguf
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.models.registry import FAMILIES
from truedraft_workers.training.job import DrafterConfig
from truedraft_workers.utils.startup import SetupError

DEFAULT_WIDTH = 8

_LARGE_HIDDEN_SIZE = 2048
"""From this size on, a drafter has the published shape. Smaller ones often train on a CPU."""


def _needs_speculators_layout(dflash: DFlashConfig) -> bool:
    """z-lab's layout has no layer id for the embedding."""
    return dflash.kind == "dspark" or dflash.sample_from_anchor or 0 in dflash.taps


def as_served(dflash: DFlashConfig, target: Checkpoint) -> DFlashConfig:
    """With what the saved drafter will take from its target, since its config says nothing."""
    scale = 1.0 if _needs_speculators_layout(dflash) else target.config.table_scale
    return replace(
        dflash, input_embedding_scale=scale, final_logit_softcapping=target.stack.logit_cap
    )


def to_hf_config(drafter: DrafterConfig, target: Checkpoint) -> dict[str, object]:
    dflash = drafter.dflash
    if _needs_speculators_layout(dflash):
        return _speculators(drafter, target)
    return {
        "architectures": ["DFlashDraftModel"],
        **_layers(drafter.config),
        "block_size": dflash.block_size,
        "num_target_layers": dflash.num_target_layers,
        "dflash_config": {
            "block_size": dflash.block_size,
            "mask_token_id": dflash.mask_token_id,
            "target_layer_ids": [tap - 1 for tap in dflash.taps],
        },
    }


def _speculators(drafter: DrafterConfig, target: Checkpoint) -> dict[str, object]:
    dflash = drafter.dflash
    is_dspark = dflash.kind == "dspark"
    heads = {
        "markov_rank": dflash.markov_rank,
        "markov_head_type": "vanilla",
        "enable_confidence_head": dflash.confidence_head,
        "confidence_head_with_markov": dflash.confidence_reads_markov,
    }
    if is_from_gguf(target):
        architectures = FAMILIES[target.config.model_type].architectures[:1]
    else:
        architectures = Fields.read(target.base_folder / CONFIG_FILE).texts("architectures")
    # speculators opens this name, from any working directory.
    path = os.path.expanduser(target.name)
    name = os.path.realpath(path) if os.path.exists(path) else target.name
    return {
        "architectures": ["DSparkDraftModel" if is_dspark else "DFlashDraftModel"],
        "speculators_model_type": dflash.kind,
        "speculators_config": {
            "algorithm": dflash.kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [
                {"proposal_type": "greedy", "speculative_tokens": dflash.most_drafts}
            ],
            "verifier": {"name_or_path": name, "architectures": list(architectures)},
        },
        "transformer_layer_config": _layers(drafter.config),
        "dtype": "bfloat16",
        "block_size": dflash.block_size,
        "mask_token_id": dflash.mask_token_id,
        "aux_hidden_state_layer_ids": list(dflash.taps),
        "draft_vocab_size": drafter.config.vocab_size,
        # Readers disagree on the default.
        "sample_from_anchor": dflash.sample_from_anchor,
        **(heads if is_dspark else {}),
    }


def _layers(config: DecoderConfig) -> dict[str, object]:
    return {
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "num_hidden_layers": config.num_hidden_layers,
        "num_attention_heads": config.num_attention_heads,
        "num_key_value_heads": config.num_key_value_heads,
        "head_dim": config.head_dim,
        "hidden_act": "silu",
        "attention_bias": False,
        "layer_types": ["full_attention"] * config.num_hidden_layers,
        "max_position_embeddings": config.max_position_embeddings,
        "rms_norm_eps": config.rms_norm_eps,
        # Older readers know only the first spelling.
        "rope_theta": config.rope_theta,
        "rope_parameters": {"rope_type": "default", "rope_theta": config.rope_theta},
        "tie_word_embeddings": False,
    }


def new_drafter_config(
    target: Checkpoint,
    tokenizer: PreTrainedTokenizerFast,
    dspark: bool,
    width: int | None,
    layers: int | None,
) -> DrafterConfig:
    own = target.config
    is_large = own.hidden_size >= _LARGE_HIDDEN_SIZE
    config = DecoderConfig(
        model_type="qwen3",
        vocab_size=own.vocab_size,
        hidden_size=own.hidden_size,
        intermediate_size=own.hidden_size * (3 if is_large else 2),
        num_hidden_layers=layers or min(5 if is_large else 3, own.num_hidden_layers),
        num_attention_heads=own.num_attention_heads,
        num_key_value_heads=own.num_key_value_heads,
        head_dim=own.head_dim,
        max_position_embeddings=own.max_position_embeddings,
        rms_norm_eps=1e-6,
        rope_theta=own.rope_theta,
        qk_norm=True,
    )
    taps = _taps(own.num_hidden_layers, 5 if is_large else 4)
    if dspark and own.num_hidden_layers == 1:
        taps = (0,)  # Its layout cannot name the last state, and there is no other.
    dflash = DFlashConfig(
        block_size=(width or DEFAULT_WIDTH) + (0 if dspark else 1),
        mask_token_id=_mask_token(target, tokenizer),
        taps=taps,
        num_target_layers=own.num_hidden_layers,
        sample_from_anchor=dspark,
    )
    return DrafterConfig(config, _with_heads(dflash, config) if dspark else dflash)


def drafter_config_from(target: Checkpoint, init: Checkpoint, kind: str | None) -> DrafterConfig:
    """Takes the shape of `init`. The kind `dspark` adds its heads to a DFlash drafter."""
    dflash = init.dflash
    if dflash is None or init.kind not in ("dflash", "dspark"):
        raise SetupError(f"--init needs a DFlash or DSpark drafter, and {init.name} is neither")
    if kind == "dflash" and init.kind == "dspark":
        raise SetupError(f"--kind dflash would drop the heads of {init.name}, a DSpark drafter")
    config = replace(init.config, vocab_size=target.config.vocab_size)
    table_scale, stack = target.config.table_scale, target.stack
    same_cap = stack.logit_cap if stack.logit_multiplier == 1 else None
    for feature, has_it in {
        "causal or sliding-window attention": any(mask != BlockMask() for mask in dflash.masks),
        "an embedding or LM head of its own": dflash.vocabulary != OwnVocabulary(),
        "a mask embedding": dflash.mask_embedding,
        "convolutions or a selector": dflash.convolution or dflash.selector,
        "input_embedding_scale": dflash.input_embedding_scale not in (1, table_scale),
        "output_multiplier": dflash.output_multiplier != 1,
        "final_logit_softcapping": dflash.final_logit_softcapping not in (None, same_cap),
        "rope scaling": config.rope_scaling,
        "partial rope": config.rotary_dim is not None,
        "biases": config.qkv_bias or config.o_bias or config.mlp_bias,
    }.items():
        if has_it:
            raise SetupError(f"--init {init.name} has {feature}, which cannot be trained yet")
    depth, scale = target.config.num_hidden_layers, dflash.embedding_scale(table_scale)
    dflash = replace(dflash, num_target_layers=depth, taps=dflash.taps_in(depth), spread_taps=0)
    if kind == "dspark" and init.kind == "dflash":
        dflash = _with_heads(dflash, config)
    if as_served(dflash, target).input_embedding_scale != scale:
        raise SetupError(
            f"--init {init.name} scales the embedding by {scale:.3g}, "
            "which the result's layout cannot express"
        )
    if _needs_speculators_layout(dflash) and dflash.num_target_layers in dflash.taps:
        raise SetupError(
            f"--init {init.name} taps the last layer after the final norm, "
            "which the result's layout (that of speculators) cannot express"
        )
    return DrafterConfig(config, dflash)


def _with_heads(dflash: DFlashConfig, config: DecoderConfig) -> DFlashConfig:
    rank = min(256, 32 * max(1, config.hidden_size // 256))
    return replace(dflash, markov_rank=rank, confidence_head=True, confidence_reads_markov=True)


def _taps(layers: int, count: int) -> tuple[int, ...]:
    """Leaves out the last state, since engines disagree on whether it is after the final norm."""
    last = max(1, layers - 1)
    first = min(2, max(1, layers - 2))
    return tuple(sorted({round(first + i * (last - first) / (count - 1)) for i in range(count)}))


def _mask_token(target: Checkpoint, tokenizer: PreTrainedTokenizerFast) -> int:
    """Picks a token that text is unlikely to hold. A clash only costs a little acceptance."""
    size, template = target.config.vocab_size, str(tokenizer.chat_template)
    spare = [
        token_id
        for token_id, token in tokenizer.added_tokens_decoder.items()
        if token.special
        and token.content not in template
        and token_id not in (tokenizer.bos_token_id, tokenizer.eos_token_id)
    ]
    for token_id in (*sorted(spare, reverse=True), *reversed(range(len(tokenizer)))):
        if token_id < size and token_id not in target.generation.eos_token_ids:
            return token_id
    return 0
