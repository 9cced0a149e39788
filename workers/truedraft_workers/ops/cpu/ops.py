"""The ops on our own CPU kernels. Calling one records it; `Program.run` does the arithmetic.

Ops on several residual streams in a row. `csrc/ops/streams.h` gives the mathematics.

torch's matrix product in place of ours. Its order of summation changes with the row count.
"""

import ctypes
import math
from typing import Literal

import torch

from truedraft_workers import _native
from truedraft_workers.config.attention import NO_WINDOW, Window
from truedraft_workers.config.model import Streams
from truedraft_workers.config.sharding import PANEL_COLUMNS
from truedraft_workers.ops.cpu.attention import LatentOps, RecurrentOps
from truedraft_workers.ops.cpu.matmul import Epilogue, ProductOps
from truedraft_workers.ops.cpu.recorder import (
    CACHE_FORMATS,
    Placement,
    Recorder,
    native_window,
    require,
)
from truedraft_workers.ops.operands import HeadNorms, KvPages, Layout, LogitsParams, Rows
from truedraft_workers.protocol.rank_config import Matmul
from truedraft_workers.quantization.packed import PackedMatrix


class StreamOps(Recorder):
    def stream_weights(
        self, x: Rows, scales: torch.Tensor, base: torch.Tensor, streams: Streams
    ) -> None:
        count = streams.count
        forms = (count, 1), ((2 + count) * count, 3)
        require((x.width, len(scales)) in forms and len(base) == x.width, "stream_weights")
        p = self._program
        p.native.stream_weights(
            p.rows(x), p.address(scales), p.address(base), count, streams.iterations, streams.eps
        )

    def blend_streams(
        self, x: Rows, streams: int, mix: Rows, out: Rows, added: tuple[Rows, Rows] | None = None
    ) -> None:
        """`added` is an update, and its gain for each stream of `out`."""
        width, nothing = x.width // streams, x.columns(range(0))
        require(
            streams <= _native.MAX_STREAMS and mix.width * width == streams * out.width,
            "blend_streams",
        )
        update, gains = added or (nothing, nothing)
        require(
            not added or (update.width, gains.width * width) == (width, out.width), "blend_streams"
        )
        p = self._program
        p.native.blend_streams(
            p.rows(x), streams, p.rows(mix), p.rows(update), p.rows(gains), p.rows(out)
        )


PICK_WIDTH = 1 + 2 * _native.PICK_CHOICES
LIKELIEST_WIDTH = 1 + 2 * _native.TOP_LOGPROBS
_MOST_RESCORE_DEPTH = 1 << 18
"""A row of the table must fit in a thread's scratch memory."""


class CpuOps(ProductOps, LatentOps, RecurrentOps, StreamOps):
    def rms_norm(
        self,
        x: Rows,
        weight: torch.Tensor,
        eps: float,
        out: Rows,
        epilogue: Placement = "store",
        bias: torch.Tensor | None = None,
    ) -> None:
        """Each run of columns as wide as `weight` is normed alone. A bias makes it a LayerNorm."""
        require(x.width == out.width and x.width % len(weight) == 0, "rms_norm")
        require(bias is None or (len(bias) == len(weight) and epilogue == "store"), "rms_norm")
        p = self._program
        scaling = len(weight), p.address(weight), p.address(bias), eps
        p.native.rms_norm(p.rows(x), *scaling, _native.Epilogue[epilogue], p.rows(out))

    def gate(
        self,
        x: Rows,
        gates: Rows,
        out: Rows,
        activation: Literal["sigmoid", "silu"] = "sigmoid",
        epilogue: Placement = "store",
    ) -> None:
        """Multiplies by the activation of `gates`, which may have one column for several."""
        require(x.width == out.width and x.width % max(gates.width, 1) == 0, "gate")
        p, silu = self._program, activation == "silu"
        p.native.gate(p.rows(x), p.rows(gates), silu, _native.Epilogue[epilogue], p.rows(out))

    def embed(
        self, tokens: torch.Tensor, table: PackedMatrix, ids: range, scale: float, out: Rows
    ) -> None:
        """Looks tokens up in a table that holds `ids`. Any other token gives zero bits."""
        require(out.width == table.depth and len(ids) <= table.padded_outputs, "embed")
        p = self._program
        p.native.embed(
            p.address(tokens), self._packed(table), ids.start, len(ids), scale, p.rows(out)
        )

    def merge_owned(self, copies: Rows, out: Rows) -> None:
        """Keeps, of several copies side by side, the one that is not zero bits."""
        require(copies.width % out.width == 0, "merge_owned")
        p = self._program
        p.native.merge_owned(p.rows(copies), p.rows(out))

    def select_rows(self, x: Rows, indices: torch.Tensor | None, out: Rows) -> None:
        """Copies the rows at `indices`, or all rows."""
        require(x.width == out.width, "select_rows")
        p = self._program
        p.native.select_rows(p.rows(x), p.address(indices), p.rows(out))

    def select_columns(self, x: Rows, indices: torch.Tensor, out: Rows) -> None:
        """Copies the columns at `indices`. A negative index gives -infinity."""
        require(len(indices) == out.width and bool((indices < x.width).all()), "select_columns")
        p = self._program
        p.native.select_columns(p.rows(x), p.address(indices), p.rows(out))

    def convolve(
        self,
        x: Rows,
        base: torch.Tensor,
        dynamic: Rows,
        layout: Layout,
        out: Rows,
        epilogue: Placement = "store",
    ) -> None:
        """Filters each sequence's rows. `base` is [taps, columns], and a row of `dynamic`
        [taps, groups of columns]."""
        taps, groups = len(base), dynamic.width // len(base)
        require(x.width == base.shape[1] == out.width and x.tensor is not out.tensor, "convolve")
        require(dynamic.width == taps * groups and x.width % groups == 0, "convolve")
        p = self._program
        filters = p.address(base), taps, p.rows(dynamic)
        p.native.convolve(
            p.rows(x), *filters, self._layout(layout), _native.Epilogue[epilogue], p.rows(out)
        )

    def rope_angles(
        self, positions: torch.Tensor, frequencies: torch.Tensor, out: Rows, back: int = 0
    ) -> None:
        """Of the positions `back` before these."""
        require(out.width == 2 * len(frequencies), "rope_angles")
        p = self._program
        p.native.rope_angles(p.address(positions), back, p.address(frequencies), p.rows(out))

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
        """Norms `q` and `k` and rotates their heads' leading columns, then caches `k` and `v`."""
        kv_width = cache.tensor.shape[1] * cache.head_dim
        require(k.width == v.width == kv_width and angles.width <= cache.head_dim, "rope")
        p = self._program
        p.native.rope_and_cache(
            p.rows(q),
            p.rows(k),
            p.rows(v),
            p.address(norms.q if norms else None),
            p.address(norms.k if norms else None),
            norms.eps if norms else 0.0,
            p.rows(angles),
            self._layout(layout, cache.windowed),
            self._kv_pages(cache),
        )

    def attention(
        self,
        q: Rows,
        layout: Layout,
        cache: KvPages,
        heads: range,
        group: int,
        scale: float,
        out: Rows,
        window: Window = NO_WINDOW,
    ) -> None:
        """`q` holds the query heads `heads`, and each `group` of all heads shares a KV head."""
        require(q.width == out.width == len(heads) * cache.head_dim, "attention")
        p = self._program
        p.native.attention(
            p.rows(q),
            self._layout(layout, cache.windowed),
            native_window(window),
            self._kv_pages(cache),
            group,
            heads.start % group,
            scale,
            p.address(self._partials),
            len(self._partials),
            p.rows(out),
        )

    def soft_cap(self, x: Rows, multiplier: float, cap: float | None) -> None:
        self._program.native.soft_cap(self._program.rows(x), multiplier, cap or 0.0)

    def rescore(self, kept: Rows, a: Rows, b: Rows, table: PackedMatrix, logits: Rows) -> None:
        """Adds sum(a * b * table[id]) to each logit, or rules it out where `kept` is -infinity."""
        require(a.width == b.width == table.depth <= _MOST_RESCORE_DEPTH, "rescore")
        require(kept.width == logits.width <= table.padded_outputs, "rescore")
        p = self._program
        p.native.rescore(p.rows(kept), p.rows(a), p.rows(b), self._packed(table), p.rows(logits))

    def pick(
        self,
        logits: Rows,
        first_id: int,
        temperature: torch.Tensor,
        noise_key: torch.Tensor,
        out: Rows,
    ) -> None:
        """Writes the sum of exp(score - best), then the best few noisy scores, each with its id."""
        require(out.width == PICK_WIDTH, "pick")
        p = self._program
        p.native.pick(
            p.rows(logits), first_id, p.address(temperature), p.address(noise_key), p.rows(out)
        )

    def likeliest(self, logits: Rows, out: Rows) -> None:
        """Writes log(sum(exp(logit - best))), then the highest logits, each with its id."""
        require(out.width == LIKELIEST_WIDTH, "likeliest")
        self._program.native.likeliest(self._program.rows(logits), self._program.rows(out))

    def shape(self, logits: Rows, shapings: ctypes.Array[LogitsParams], out: Rows) -> None:
        """Applies each row's penalties, biases, mask and filters. Rows must be whole."""
        require(logits.width == out.width and len(shapings) >= logits.count.capacity, "shape")
        work = torch.empty(*logits.tensor.shape, _native.CANDIDATE_BYTES, dtype=torch.uint8)
        options = torch.frombuffer(shapings, dtype=torch.uint8)
        p = self._program
        p.native.shape(p.rows(logits), p.address(options), p.address(work), p.rows(out))

    def _kv_pages(self, cache: KvPages) -> _native.KvPages:
        pages = cache.tensor
        address = self._program.address(pages)
        form = CACHE_FORMATS[pages.dtype]
        return _native.KvPages(address, form, pages.shape[1], cache.head_dim, cache.first_slot)


def product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.linear(x.to(weight.dtype), weight).float()


class VendorOps(CpuOps):
    """Holds a dense copy of every matrix that it multiplies. Quantized ones stay with us."""

    matmul_kind: Matmul = "vendor"

    def matmul(
        self,
        x: Rows,
        weight: PackedMatrix,
        out: Rows,
        epilogue: Epilogue = "store",
        limit: float = math.inf,
    ) -> None:
        if weight.quantization:
            super().matmul(x, weight, out, epilogue, limit)
            return
        dense = weight.unpack().float() if self.dtype == "float32" else weight.unpack()
        threads = len(self.cores.ids)

        def multiply() -> None:
            torch.set_num_threads(threads)
            y = product(x.used(), dense)
            if weight.bias is not None:
                y += weight.bias.flatten()
            if epilogue == "swiglu":
                gate, up = y.view(len(y), len(weight.panels) // 2, 2, PANEL_COLUMNS).unbind(2)
                y = (
                    torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
                ).flatten(1)
            if epilogue == "add":
                out.used().add_(y[:, : out.width])
            else:
                out.used().copy_(y[:, : out.width])

        self._program.call(multiply)
