"""The tensors that a config calls for, by the names that transformers gives them."""

from truedraft_workers.checkpoint.types import DecoderConfig
from truedraft_workers.parts.shapes import Shapes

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
