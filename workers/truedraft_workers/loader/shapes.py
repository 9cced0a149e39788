"""The tensors that a config calls for, by the names that transformers gives them.

A drafter's tensors, by the names under which they are read whatever their file calls them.
"""

from truedraft_workers.config.checkpoint import DecoderConfig
from truedraft_workers.config.drafter import (
    DFlashConfig,
    DrafterConfig,
    Eagle3Config,
    OwnVocabulary,
)
from truedraft_workers.config.sharding import Shapes, linear, norms

EMBEDDING = "model.embed_tokens.weight"
LM_HEAD = "lm_head.weight"


def model_shapes(config: DecoderConfig) -> Shapes:
    hidden = config.hidden_size
    shapes = {EMBEDDING: (config.vocab_size, hidden), **stack_shapes(config, prefix="model.")}
    if not config.tie_word_embeddings:
        shapes[LM_HEAD] = shapes[EMBEDDING]
    return shapes


def stack_shapes(config: DecoderConfig, prefix: str) -> Shapes:
    return config.stack.shapes(prefix, config.hidden_size, config.vocab_size)


OWN_EMBEDDING = "embed_tokens.weight"
MASK_EMBEDDING = "mask_embedding.weight"
D2T = "d2t"
"""For each output of a reduced head, its target id minus its own index."""
T2D = "t2d"
"""For each target id, whether a reduced head has it."""


def drafter_shapes(config: DecoderConfig, drafter: DrafterConfig) -> Shapes:
    shapes = stack_shapes(config, prefix="") | _vocabulary(config, drafter.vocabulary)
    if isinstance(drafter, DFlashConfig):
        return shapes | _dflash(config, drafter) | _dflash2(config, drafter)
    if isinstance(drafter, Eagle3Config):
        return shapes | _eagle3(config, drafter, shapes)
    hidden = config.hidden_size
    shapes |= norms(hidden, "enorm", "hnorm")
    if drafter.whole_streams:
        return shapes | linear("e_proj", hidden, hidden) | linear("h_proj", hidden, hidden)
    return shapes | linear("eh_proj", hidden, 2 * hidden)


def _vocabulary(config: DecoderConfig, own: OwnVocabulary) -> Shapes:
    shapes: Shapes = {}
    if own.embedding:
        shapes[OWN_EMBEDDING] = (config.vocab_size, config.hidden_size)
    if own.head:
        shapes[LM_HEAD] = (own.reduced_size or config.vocab_size, config.hidden_size)
    if own.reduced_size:
        shapes[D2T] = (own.reduced_size,)
    return shapes


def _dflash(config: DecoderConfig, dflash: DFlashConfig) -> Shapes:
    hidden, rank = config.hidden_size, dflash.markov_rank
    shapes: Shapes = {
        "fc.weight": (hidden, dflash.tap_count * hidden),
        "hidden_norm.weight": (hidden,),
    }
    if dflash.mask_embedding:
        shapes[MASK_EMBEDDING] = (hidden,)
    if rank:
        outputs = dflash.vocabulary.reduced_size or config.vocab_size
        shapes["markov_head.markov_w1.weight"] = (config.vocab_size, rank)
        shapes["markov_head.markov_w2.weight"] = (outputs, rank)
    if dflash.confidence_head:
        inputs = hidden + rank if dflash.confidence_reads_markov else hidden
        shapes |= linear("confidence_head.proj", 1, inputs, bias=not dflash.raw_confidence)
    return shapes


def _dflash2(config: DecoderConfig, dflash: DFlashConfig) -> Shapes:
    hidden = config.hidden_size
    shapes: Shapes = {}
    if convolution := dflash.convolution:
        size, groups = convolution.kernel_size, hidden // convolution.group_size
        for layer in range(config.num_hidden_layers):
            for name in (f"layers.{layer}.attention_conv", f"layers.{layer}.mlp_conv"):
                shapes[f"{name}.base_kernel.weight"] = (2, size, hidden)
                shapes[f"{name}.kernel_projection.weight"] = (2 * size * groups, hidden)
    if selector := dflash.selector:
        codebook = (config.vocab_size, selector.rank)
        shapes["candidate_selector.hidden_projection.weight"] = (selector.rank, hidden)
        shapes["candidate_selector.predecessor_codebook.weight"] = codebook
        shapes["candidate_selector.successor_codebook.weight"] = codebook
    return shapes


def _eagle3(config: DecoderConfig, eagle: Eagle3Config, plain: Shapes) -> Shapes:
    hidden, tapped = config.hidden_size, eagle.target_hidden_size
    shapes: Shapes = {
        "fc.weight": (hidden, eagle.tap_count * tapped),
        "layers.0.hidden_norm.weight": (hidden,),
    }
    for projection in "qkv":
        name = f"layers.0.self_attn.{projection}_proj.weight"
        shapes[name] = (plain[name][0], 2 * hidden)
    if eagle.norm_before_fc:
        shapes["input_norm.weight"] = (eagle.tap_count * tapped,)
    if eagle.fc_norm:
        shapes |= {f"fc_norm.{tap}.weight": (tapped,) for tap in range(eagle.tap_count)}
    return shapes
