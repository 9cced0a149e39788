"""Ops on several residual streams in a row. `csrc/ops/streams.h` gives the mathematics."""

import torch

from truedraft_workers import _native
from truedraft_workers.ops.operands import Rows
from truedraft_workers.ops.recorder import Recorder, require
from truedraft_workers.parts.stack import Streams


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
