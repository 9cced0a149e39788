"""Whether the models fit, and how much KV cache and context go beside them."""

import logging
import math
from dataclasses import dataclass

from truedraft_cluster.options import SELF, EngineOptions
from truedraft_workers.checkpoint.types import Checkpoint
from truedraft_workers.errors import SetupError
from truedraft_workers.plan import PAGE_TOKENS, pages_for
from truedraft_workers.sharding import kv_heads_of, split_heads
from truedraft_workers.spec import Quantization

logger = logging.getLogger(__name__)

_RUNTIME_BYTES = 600_000_000
"""Ray's own processes and the coordinator."""
_RANK_BYTES = 400_000_000
"""A rank's interpreter, torch and activations."""
_WEIGHT_OVERHEAD = 1.05
"""Padding to whole panels, and what more than one rank holds."""


@dataclass(frozen=True)
class MemoryPlan:
    context_length: int
    pages: int
    """In each pool."""


def plan_memory(
    options: EngineOptions, target: Checkpoint, draft: Checkpoint | None, available_bytes: int
) -> MemoryPlan:
    models = [target, draft] if draft else [target]
    context = _wanted_context(options, target)
    page_bytes = PAGE_TOKENS * kv_bytes_per_token(options, models)
    weight_bytes = _weight_bytes(options, target, draft)
    fixed_bytes = int(weight_bytes * _WEIGHT_OVERHEAD) + _RUNTIME_BYTES + _RANK_BYTES * options.tp
    spare_pages = (available_bytes - fixed_bytes) // page_bytes
    if spare_pages < 2:
        raise SetupError(
            f"not enough memory for {' with '.join(model.name for model in models)}: "
            f"{_gb(weight_bytes)} of weights need {_gb(fixed_bytes + 2 * page_bytes)} "
            f"at --tp {options.tp}, and {_gb(available_bytes)} is available"
        )

    if options.kv_cache_tokens is None:
        pages = min(options.max_running_requests * pages_for(context), spare_pages // 2)
    else:
        pages = pages_for(options.kv_cache_tokens)
        if pages > spare_pages:
            raise SetupError(
                f"--kv-cache-tokens {options.kv_cache_tokens} needs {_gb(pages * page_bytes)} of "
                f"memory; there is room for {spare_pages * PAGE_TOKENS} tokens beside the weights"
            )
    return MemoryPlan(_fit_context(options, context, pages * PAGE_TOKENS), pages)


def kv_bytes_per_token(options: EngineOptions, models: list[Checkpoint]) -> int:
    """Over all pools and ranks. A KV head counts once for every rank that holds it."""
    element_bytes = 4 if options.dtype == "float32" else 2
    return sum(
        model.config.kv_bytes_per_token(len(kv_heads_of(model.config, heads)), element_bytes)
        for model in models
        for heads in split_heads(model.config, options.tp)
    )


def _weight_bytes(options: EngineOptions, target: Checkpoint, draft: Checkpoint | None) -> int:
    held = [(target, options.quantize)]
    if drafter := target if options.draft == SELF else draft:
        held.append((drafter, options.draft_quantization))
    # torch's matmul needs a dense copy beside the packed one.
    dense_copies = 1 if options.matmul == "exact" else 3 if options.dtype == "float32" else 2
    return sum(
        _quantized_bytes(model, quantization) if quantization else model.weight_bytes * dense_copies
        for model, quantization in held
    )


def _quantized_bytes(model: Checkpoint, quantization: Quantization) -> int:
    """A 16-bit scale for every 32 weights, and a vocabulary that stays in int8."""
    bits = 0.0
    for tensor in model.tensors.values():
        coarse = quantization == "int4" and tensor.shape[0] != model.config.vocab_size
        bits += math.prod(tensor.shape) * (4.5 if coarse else 8.5)
    return int(bits / 8)


def _wanted_context(options: EngineOptions, target: Checkpoint) -> int:
    """The drafter's own maximum plays no part: past it, drafts are only worse."""
    maximum = target.config.max_position_embeddings
    context = options.context_length or maximum
    if context > maximum:
        raise SetupError(
            f"--context-length {context} is beyond the {maximum} tokens that {target.name} supports"
        )
    return context


def _fit_context(options: EngineOptions, context: int, pool_tokens: int) -> int:
    if context <= pool_tokens:
        return context
    if options.context_length is not None:
        raise SetupError(
            f"--context-length {context} does not fit the KV cache of {pool_tokens} tokens; "
            "lower it or raise --kv-cache-tokens"
        )
    logger.warning(
        "the context length is lowered from %d to %d tokens, which is what the KV cache holds",
        context,
        pool_tokens,
    )
    return pool_tokens


def _gb(size_bytes: int) -> str:
    return f"{size_bytes / 1e9:.1f} GB"
