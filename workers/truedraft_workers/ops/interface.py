"""`Ops`, the fused ops that layers are written against, and what the CPU and GPU back ends share.

Calling an op inside `ops.record()` computes nothing. It adds the op to a `Program`, which can then
be run many times, like a CUDA graph. `csrc/ops.h` and `csrc/ops/` give the mathematics of each op.
"""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from numpy.typing import NDArray

from truedraft_workers.config.attention import Window
from truedraft_workers.config.kv_cache import KvFormat
from truedraft_workers.config.model import Dtype, Router, Streams
from truedraft_workers.ops.operands import (
    Activation,
    ChosenGroups,
    Count,
    DeltaInputs,
    Entries,
    Epilogue,
    HeadNorms,
    KvPages,
    Layout,
    LogitsTable,
    NgramHashing,
    Placement,
    Routes,
    RowPages,
    Rows,
    Slots,
)
from truedraft_workers.protocol.rank_config import Cores, Matmul
from truedraft_workers.quantization.packed import PackedMatrix


class Program(Protocol):
    def run(self) -> None:
        """Runs the recorded ops on whatever their operands hold now."""


class RankGroup(Protocol):
    """This rank's place in its tensor-parallel group. Each back end adds its own way to gather."""

    index: int
    size: int


class Memory(Protocol):
    """Where a back end keeps its tensors, and how Python reaches them between passes."""

    keys_by_token: bool
    """Whether the elements of a cached key are adjacent, as those of a value are."""

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor: ...

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        """Moves a tensor from the host to where ops can use it as rows."""

    def array(self, tensor: torch.Tensor) -> Any:
        """A view of a tensor that Python can index and assign to."""

    def copy(self, array: Any) -> Any: ...

    def fetch(self, array: Any) -> NDArray[Any]:
        """An array's values on the host. The next pass may overwrite them."""


class Ops(Protocol):
    """Every op is batch invariant: a row's result never depends on the other rows of the pass."""

    cores: Cores
    dtype: Dtype
    kv_format: KvFormat
    kernel_set: str
    matmul_kind: Matmul
    recorded: dict[Hashable, Rows]
    """Results that the program being recorded already has, so that layers can share them."""

    @property
    def memory(self) -> Memory: ...

    @property
    def comm(self) -> RankGroup: ...

    def record(self) -> AbstractContextManager[Program]: ...

    def allocate(self, count: Count, width: int) -> Rows: ...

    def scratch(self, name: str, count: Count, width: int) -> Rows:
        """A buffer that every caller with the same name and shape reuses, in any program."""

    def all_gather(self, x: Rows, shards: Sequence[range]) -> None:
        """Rank r holds the columns `shards[r]` of `x`. Afterwards every rank holds them all."""

    # Ops that read weights, and mixtures of experts.

    def matmul(
        self, x: Rows, weight: PackedMatrix, out: Rows, epilogue: Epilogue = ..., limit: float = ...
    ) -> None:
        """With a `Glu`, `limit` clamps the gate and the up projection."""

    def matmul_by_group(self, x: Rows, weight: PackedMatrix, groups: int, out: Rows) -> None:
        """`weight` holds `groups` matrices. Each has an equal share of the inputs and outputs."""

    def embed(
        self, tokens: torch.Tensor, table: PackedMatrix, ids: range, scale: float, out: Rows
    ) -> None:
        """Looks tokens up in this rank's shard, which holds `ids`. Others give zero bits."""

    def route(
        self,
        logits: Rows,
        router: Router,
        bias: torch.Tensor | None = None,
        by_token: tuple[torch.Tensor, torch.Tensor] | None = None,
        gains: torch.Tensor | None = None,
    ) -> Routes:
        """`by_token` is a table of each token's experts in rising order, and the rows' tokens.

        `gains` has one more factor for each expert's weight.
        """

    def expert_matmul(
        self,
        x: Rows,
        weight: PackedMatrix,
        routes: Routes,
        out: Rows,
        epilogue: Epilogue = ...,
        limit: float = ...,
    ) -> None:
        """`out` has a row for each pair, sorted by expert. `x` has those rows, or the pass's."""

    def mix_experts(self, placed: Rows, routes: Routes, out: Rows, epilogue: Placement) -> None:
        """Sums the weighted outputs of each row's experts."""

    # Ops on rows.

    def rms_norm(
        self,
        x: Rows,
        weight: torch.Tensor,
        eps: float,
        out: Rows,
        epilogue: Placement = ...,
        bias: torch.Tensor | None = None,
    ) -> None:
        """Normalizes each group of columns as wide as `weight`. A bias makes it a LayerNorm."""

    def gate(
        self,
        x: Rows,
        gates: Rows,
        out: Rows,
        activation: Activation = ...,
        epilogue: Placement = ...,
    ) -> None:
        """Multiplies by the activation of `gates`, in which one column may serve several."""

    def activate(
        self, x: Rows, out: Rows, activation: Activation, epilogue: Placement = ...
    ) -> None:
        """`out` may be `x`. With `identity` and `add`, it is a plain sum."""

    def merge_owned(self, copies: Rows, out: Rows) -> None:
        """Of the ranks' results of `embed`, side by side, keeps the one that is not zero bits."""

    def select_rows(self, x: Rows, indices: torch.Tensor | None, out: Rows) -> None:
        """Copies the rows at `indices`, or all rows."""

    def select_columns(self, x: Rows, indices: torch.Tensor, out: Rows) -> None:
        """Copies the columns at `indices`. A negative index gives -infinity."""

    def convolve(
        self,
        x: Rows,
        base: torch.Tensor,
        dynamic: Rows,
        layout: Layout,
        out: Rows,
        epilogue: Placement = ...,
    ) -> None:
        """`base` is [taps, columns], and each row of `dynamic` is [taps, groups of columns]."""

    def stream_weights(
        self, x: Rows, scales: torch.Tensor, base: torch.Tensor, streams: Streams
    ) -> None:
        """Turns logits into the weights with which a sublayer reads and writes the streams."""

    def blend_streams(
        self, x: Rows, streams: int, mix: Rows, out: Rows, added: tuple[Rows, Rows] | None = None
    ) -> None:
        """`added` is an update, and its gain for each stream of `out`."""

    # Attention and recurrent layers.

    def rope_angles(
        self, positions: torch.Tensor, frequencies: torch.Tensor, out: Rows, back: int = 0
    ) -> None:
        """Writes the cosines and then the sines of each position minus `back`."""

    def rotate_pairs(
        self, x: Rows, head_dim: int, offset: int, angles: Rows, *, backwards: bool = False
    ) -> None:
        """Rotates neighbouring columns in place, from `offset` on in each head."""

    def rope_and_cache(
        self,
        q: Rows,
        k: Rows,
        v: Rows,
        norms: HeadNorms | None,
        angles: Rows,
        layout: Layout,
        cache: KvPages,
    ) -> None:
        """Normalizes and rotates the heads of `q` and `k` in place, then caches `k` and `v`."""

    def attention(
        self,
        q: Rows,
        layout: Layout,
        cache: KvPages,
        heads: range,
        group: int,
        scale: float,
        out: Rows,
        window: Window = ...,
        cap: float | None = None,
        sinks: torch.Tensor | None = None,
        chosen: ChosenGroups | None = None,
    ) -> None:
        """`q` holds this rank's query `heads`. Each `group` of the model's shares a KV head.

        With a `cap`, a scaled score becomes cap * tanh(score / cap). `sinks` has a score for each
        of `heads`, which joins its softmax and has no value.
        """

    def store_rows(self, x: Rows, layout: Layout, cache: RowPages) -> None:
        """Writes each row to its slot of the cache."""

    def hash_ngrams(
        self,
        tokens: torch.Tensor,
        count: Count,
        layout: Layout,
        recent: RowPages,
        hashing: NgramHashing,
    ) -> torch.Tensor:
        """Caches the tokens. Its ids for `embed`, [heads, rows], last until the next call."""

    def compress(self, tokens: RowPages, layout: Layout, bias: torch.Tensor, out: Rows) -> None:
        """`bias` is [tokens in a group, gates]. Groups overlap if `out` is half as wide."""

    def select_entries(
        self,
        q: Rows,
        weights: Rows,
        layout: Layout,
        entries: Entries,
        chosen: int,
        most_positions: int,
    ) -> torch.Tensor:
        """Each row's best entries, as [rows, chosen]. The next selection overwrites them."""

    def latent_attention(
        self,
        q: Rows,
        heads: int,
        layout: Layout,
        scale: float,
        out: Rows,
        *,
        entries: Entries | None = None,
        selection: torch.Tensor | None = None,
        recent: RowPages | None = None,
        window: Window = ...,
        sinks: torch.Tensor | None = None,
    ) -> None:
        """One softmax over the selected entries, or all, and over the window of `recent`."""

    def convolve_history(
        self,
        x: Rows,
        weights: torch.Tensor,
        layout: Layout,
        slots: Slots,
        pool: torch.Tensor,
        out: Rows,
        silu: bool = True,
    ) -> None:
        """`weights` is [taps, columns]. A slot of `pool` holds the inputs of the earlier taps."""

    def delta_rule(
        self,
        inputs: DeltaInputs,
        a_log: torch.Tensor,
        dt_bias: torch.Tensor,
        heads: range,
        group: int,
        layout: Layout,
        slots: Slots,
        pool: torch.Tensor,
        out: Rows,
    ) -> None:
        """`inputs` hold this rank's value `heads`. Each `group` of them shares a key head."""

    # Logits and sampling.

    def soft_cap(self, x: Rows, multiplier: float, cap: float | None) -> None:
        """Scales in place, and with a cap applies cap * tanh(x / cap)."""

    def rescore(self, kept: Rows, a: Rows, b: Rows, table: PackedMatrix, logits: Rows) -> None:
        """Adds sum(a * b * table[id]) to each logit, or masks it where `kept` is -infinity."""

    def process_logits(self, logits: Rows, params: LogitsTable, out: Rows) -> None:
        """Applies each row's penalties, biases, mask and filters. It needs gathered rows."""

    def pick(
        self,
        logits: Rows,
        first_id: int,
        temperature: torch.Tensor,
        noise_key: torch.Tensor,
        out: Rows,
    ) -> None:
        """Writes the sum of exp(score - best), then the best few noisy scores, each with its id."""

    def top_logits(self, logits: Rows, out: Rows) -> None:
        """Writes log(sum(exp(logit - best))), then the highest logits, each with its id."""
