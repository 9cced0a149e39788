"""Estimates the memory that a replica's ranks need for weights, KV pools and buffers.

The full-attention pools grow with the tokens held. The side pools, for sliding windows and
recurrent states, grow with the number of running requests.
"""

import sys
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

from truedraft_cluster.config import SELF, EngineOptions
from truedraft_cluster.placement.checks import MAX_WIDTH
from truedraft_workers.config.checkpoint import Checkpoint
from truedraft_workers.config.kv_cache import PAGE_TOKENS
from truedraft_workers.config.model import Quantization, kv_format
from truedraft_workers.ops.gpu.discovery import extra_row_floats
from truedraft_workers.protocol.disk import QUEUE_BYTES
from truedraft_workers.protocol.plan import CATCH_UP_TOKENS, image_cache_tokens, pages_for
from truedraft_workers.protocol.rank_config import Limits, WindowPool
from truedraft_workers.quantization.formats import FLOAT_DTYPES, size_in_memory

_CACHE_FACTOR = 2
"""A side pool has as much again for the prefix cache."""
_RUNTIME_BYTES = 600_000_000
"""Ray's own processes and a coordinator."""
_COORDINATOR_BYTES = 150_000_000
_RANK_BYTES = 400_000_000
"""A rank's interpreter and torch."""
_WEIGHT_OVERHEAD = 1.05
"""Padding to whole panels, and what more than one rank holds."""
_PICK_FLOATS = 64
"""At least what a rank reports of a row's best tokens."""
_FULL_LOGITS_ROWS = 64
"""Rows of logits, raw and processed, that a model keeps for sampling options and logprobs."""
_BLOCK_LOGITS_ROWS = 64
"""Rows of logits in which a block drafter conditions a draft token on the ones before it."""
_GPU_PROCESSOR_ROWS = 272
"""A GPU's scratch for the logits processors of 32 rows, twice over, in rows of logits."""


@dataclass(frozen=True)
class _WindowModel:
    reach: int
    page_bytes: tuple[int, ...]
    """The size of a page on each rank."""

    def pool(self, limits: Limits) -> WindowPool:
        """A sequence never holds more pages here than in the full-attention pool."""
        behind = min(self.reach, limits.context_length)
        each = pages_for(behind + MAX_WIDTH + 1) + 2
        pages = _CACHE_FACTOR * limits.sequences * each + pages_for(limits.prefill_rows)
        return WindowPool(self.reach, min(pages, limits.pages))


@dataclass(frozen=True)
class SidePools:
    window: _WindowModel | None = None
    draft_window: _WindowModel | None = None
    state_bytes: tuple[int, ...] = ()
    """The size of one recurrent state on each rank, if the target has recurrent layers."""
    draft_state_bytes: tuple[int, ...] = ()
    """The same for a draft model that has a pool of its own."""
    scratch_state_bytes: tuple[int, ...] = ()
    """The same for the state in which a draft model, or the target's copy, tries its drafts."""

    def added_to(self, limits: Limits) -> Limits:
        # Even one conversation has several snapshots: of its system prompt, prompt and answer.
        states = _CACHE_FACTOR * max(limits.sequences, 2) + 2
        return replace(
            limits,
            window=self.window.pool(limits) if self.window else None,
            draft_window=self.draft_window.pool(limits) if self.draft_window else None,
            states=states if self.state_bytes else 0,
            draft_states=states if self.draft_state_bytes else 0,
        )

    def size(self, ranks: Sequence[int], limits: Limits) -> int:
        """The bytes of the side pools that `limits` has."""
        pools = [
            (self.state_bytes, limits.states),
            (self.draft_state_bytes, limits.draft_states),
            (self.scratch_state_bytes, limits.sequences),
        ]
        for window, pool in (
            (self.window, limits.window),
            (self.draft_window, limits.draft_window),
        ):
            pools += [(window.page_bytes, pool.pages)] if window and pool else []
        return sum(count * each[rank] for each, count in pools if each for rank in ranks)


@dataclass(frozen=True)
class CacheBudget:
    """The memory for all KV pools of some ranks, counted in full-attention pages."""

    side: SidePools
    ranks: Sequence[int]
    page_bytes: int
    pages: int
    context_length: int
    prefill_tokens: int

    def side_bytes(self, pages: int, sequences: int) -> int:
        limits = Limits(self.context_length, sequences, 0, self.prefill_tokens, pages)
        return self.side.size(self.ranks, self.side.added_to(limits))

    def most_pages(self, sequences: int) -> int:
        def cost(pages: int) -> int:
            return pages * self.page_bytes + self.side_bytes(pages, sequences)

        return bisect_right(range(1, self.pages + 1), self.pages * self.page_bytes, key=cost)

    def most_sequences(self, wanted: int, pages: int) -> int:
        """Lowers `wanted` if the states would take over half the memory, or leave under `pages`."""

        def too_many(sequences: int) -> bool:
            crowded = 2 * self.side_bytes(0, sequences) > self.pages * self.page_bytes
            return crowded or self.most_pages(sequences) < min(pages, self.most_pages(1))

        if not too_many(wanted):
            return wanted
        return max(1, bisect_right(range(1, min(wanted, sys.maxsize)), False, key=too_many))


@dataclass(frozen=True)
class MemoryModel:
    """Its methods return bytes for a list of rank indices, which repeat for several replicas."""

    weight_bytes: int
    """The weights of the target, its tower and the drafter, in the form in which they are held."""
    token_bytes: tuple[int, ...]
    """The size of a token in each rank's full-attention KV pools."""
    row_bytes: int
    """On each rank, the logits and activations of one row of a round, over all models."""
    spare_row_bytes: int
    """On each rank, the buffers whose size does not depend on a round's."""
    side_pools: SidePools
    on_gpus: bool = False
    queue_bytes: int = 0
    """On each rank, the copies of pages that wait to be written to disk."""

    def weights(self, ranks: Sequence[int]) -> int:
        return self.weight_bytes * len(ranks) // len(self.token_bytes)

    def page(self, ranks: Sequence[int]) -> int:
        return PAGE_TOKENS * sum(self.token_bytes[rank] for rank in ranks)

    def loaded(self, ranks: Sequence[int]) -> int:
        """The ranks' memory before any request."""
        return int(self.weights(ranks) * _WEIGHT_OVERHEAD) + _RANK_BYTES * len(ranks)

    def runtime(self, ranks: Sequence[int]) -> int:
        """What a host with these ranks needs beside them."""
        coordinators = _COORDINATOR_BYTES * max(0, ranks.count(0) - 1)
        return _RUNTIME_BYTES + coordinators + self.queue_bytes * len(ranks)

    def buffers(self, ranks: Sequence[int], limits: Limits) -> int:
        """On a CPU, buffers take memory only once a round has been this large, and then keep it."""
        if self.on_gpus:
            return len(ranks) * self.whole_buffers(limits.rows)
        drafts = limits.sequences * limits.widest
        if limits.round_drafts is not None:
            drafts = min(drafts, limits.round_drafts)
        # Every row has a place in the pool.
        rows = min(limits.prefill_rows + limits.sequences + drafts, limits.pages * PAGE_TOKENS)
        return len(ranks) * (rows * self.row_bytes + self.spare_row_bytes)

    def whole_buffers(self, rows: int) -> int:
        """The buffers on one GPU, where they take all their memory at once."""
        return (rows + CATCH_UP_TOKENS) * self.row_bytes + self.spare_row_bytes

    def cache(self, ranks: Sequence[int], limits: Limits) -> int:
        return limits.pages * self.page(ranks) + self.side_pools.size(ranks, limits)

    def full(self, ranks: Sequence[int], limits: Limits) -> int:
        return self.loaded(ranks) + self.cache(ranks, limits) + self.buffers(ranks, limits)


def build_memory_model(
    options: EngineOptions, target: Checkpoint, draft: Checkpoint | None, tp: int
) -> MemoryModel:
    """A KV head counts once for every rank that holds it."""
    token_bytes, side_pools = _pools(options, target, draft, tp)
    drafter = target if options.draft == SELF else draft
    models = [target, drafter] if drafter else [target]
    # A rank fills only its own columns of logits, but huge pages can make whole rows resident.
    logits = sum((target if model.drafter else model).config.vocab_size for model in models)
    logits += (draft and draft.drafter and draft.drafter.vocabulary.reduced_size) or 0
    spare_logits = _FULL_LOGITS_ROWS * logits
    if draft and draft.kind in ("dspark", "dflash2"):
        spare_logits += _BLOCK_LOGITS_ROWS * target.config.vocab_size
    activations = [_activation_floats(model, target, tp) for model in models]
    if on_gpus := options.device == "cuda":
        activations = [
            floats + extra_row_floats(model.stack, model.config.hidden_size, tp)
            for floats, model in zip(activations, models, strict=True)
        ]
        spare_logits += _GPU_PROCESSOR_ROWS * logits
    spare_bytes = 4 * (spare_logits + CATCH_UP_TOKENS * sum(activations[1:]))
    if vision := target.vision:
        cached = image_cache_tokens(vision.processing.most_tokens)
        spare_bytes += vision.buffer_bytes(tp) + 4 * cached * target.config.hidden_size
    return MemoryModel(
        _weight_bytes(options, target, draft),
        token_bytes,
        row_bytes=4 * (logits + sum(activations)),
        spare_row_bytes=spare_bytes,
        side_pools=side_pools,
        on_gpus=on_gpus,
        queue_bytes=QUEUE_BYTES if options.cache_dir and not on_gpus else 0,
    )


def _pools(
    options: EngineOptions, target: Checkpoint, draft: Checkpoint | None, tp: int
) -> tuple[tuple[int, ...], SidePools]:
    """A drafter gets a window pool only if all its layers slide and it never has to catch up."""
    form = kv_format(options.dtype, options.kv_dtype)
    own = [target.stack.footprint(form, rank, tp) for rank in range(tp)]
    page_bytes, reach = [each.page for each in own], target.stack.reach
    side = SidePools(
        window=None
        if reach is None
        else _WindowModel(reach, tuple(each.window_page for each in own)),
        state_bytes=tuple(each.state for each in own) if target.stack.is_recurrent else (),
    )
    if options.draft == SELF:
        side = replace(side, scratch_state_bytes=side.state_bytes)
    if draft:
        # Each page keeps, in fp32, the hidden state that awaits its next token.
        hidden = (target if draft.kind == "mtp" else draft).config.hidden_size
        waiting = 4 * hidden * draft.stack.stream_count * draft.reads_next_token
        drafts = [draft.stack.footprint(form, rank, tp) for rank in range(tp)]
        sizes = tuple(each.page + each.window_page + waiting for each in drafts)
        if draft.stack.is_recurrent:
            states = tuple(each.state for each in drafts)
            side = replace(side, draft_state_bytes=states, scratch_state_bytes=states)
        if draft.lockstep and not drafts[0].page:
            side = replace(side, draft_window=_WindowModel(draft.stack.reach or 1, sizes))
        else:
            page_bytes = [sum(both) for both in zip(page_bytes, sizes, strict=True)]
    return tuple(-(-size // PAGE_TOKENS) for size in page_bytes), side


def _activation_floats(model: Checkpoint, target: Checkpoint, tp: int) -> int:
    """The widths of a pass's scratch buffers. Each input of a matrix product has a staged copy."""
    config = model.config
    hidden, streams = config.hidden_size, model.stack.stream_count
    tapped = len(model.taps_in(target.config)) * target.config.hidden_size * streams
    if model.reads_next_token:
        tapped += 2 * max(hidden, target.config.hidden_size)
    layers = model.stack.row_floats(hidden, tp)
    wire = max(layers // 2, tp * hidden) if tp > 1 else 0
    small = config.head_dim + tp * _PICK_FLOATS
    return (tp + 4) * hidden + layers + 3 * tapped + wire + small


def _weight_bytes(options: EngineOptions, target: Checkpoint, draft: Checkpoint | None) -> int:
    held = [(target, options.quantize)]
    if drafter := target if options.draft == SELF else draft:
        held.append((drafter, options.draft_quantization))
    dense_copies = 0 if options.matmul == "exact" else 2 if options.dtype == "float32" else 1
    return (target.vision.weight_bytes if target.vision else 0) + sum(
        _packed_bytes(model, quantization) + (0 if quantization else dense_copies * _copied(model))
        for model, quantization in held
    )


def _copied(model: Checkpoint) -> int:
    """torch's matmul needs a dense copy beside the packed one, but gets no codes or experts."""
    return sum(
        size_in_memory(each.as_loaded)
        for name, each in model.tensors.items()
        if each.dtype in FLOAT_DTYPES and ".experts." not in name
    )


def _packed_bytes(model: Checkpoint, quantization: Quantization | None) -> int:
    """Under `--quantize`, a vocabulary stays in int8."""
    vocabularies = (
        model.config.vocab_size,
        model.drafter and model.drafter.vocabulary.reduced_size,
    )
    return sum(
        size_in_memory(
            tensor.as_loaded,
            "int8" if quantization and tensor.shape[0] in vocabularies else quantization,
        )
        for tensor in model.tensors.values()
    )


def whole_image_tokens(target: Checkpoint) -> int:
    """`Limits.whole_image`."""
    vision = target.vision
    return vision.processing.most_tokens if vision and vision.bidirectional else 0
