"""DFlash2's layer, which filters what goes into and comes out of each sublayer along the block."""

from collections.abc import Callable

from truedraft_workers.batch import Batch
from truedraft_workers.checkpoint.reader import ShardReader
from truedraft_workers.kv_cache import LayerState
from truedraft_workers.layers.decoder import DecoderLayer
from truedraft_workers.layers.linear import Linear
from truedraft_workers.ops.backends import Ops
from truedraft_workers.ops.operands import Layout, Rows
from truedraft_workers.parts.stack import Layer
from truedraft_workers.sharding import split


class DynamicConvolution:
    """Two filters, whose weights are a fixed part plus one projected from the sublayer's input."""

    def __init__(self, reader: ShardReader, name: str) -> None:
        self._before, self._after = reader.floats(f"{name}.base_kernel").contiguous()
        self.kernel_projection = Linear(reader, f"{name}.kernel_projection")

    def around(
        self,
        ops: Ops,
        sublayer: Callable[[Rows, Rows], None],
        x: Rows,
        layout: Layout,
        residual: Rows,
    ) -> None:
        """`sublayer(x, out)` stores its result in `out`."""
        dynamic = ops.scratch("dynamic kernels", x.count, self.kernel_projection.width)
        before, after = map(dynamic.columns, split(dynamic.width, 2))
        filtered = ops.scratch("filtered", x.count, x.width)
        unfiltered = ops.scratch("unfiltered", x.count, x.width)
        self.kernel_projection.forward(ops, x, dynamic)
        ops.convolve(x, self._before, before, layout, filtered)
        sublayer(filtered, unfiltered)
        ops.convolve(unfiltered, self._after, after, layout, residual, "add")


class ConvolvedLayer(DecoderLayer):
    def __init__(self, reader: ShardReader, name: str, layer: Layer) -> None:
        super().__init__(reader, name, layer)
        self.attention_conv = DynamicConvolution(reader, f"{name}.attention_conv")
        self.mlp_conv = DynamicConvolution(reader, f"{name}.mlp_conv")

    def forward(self, ops: Ops, x: Rows, batch: Batch, state: LayerState) -> None:
        def attend(normed: Rows, out: Rows) -> None:
            self.mixer.forward(ops, normed, batch, state, out, "store")

        def mlp(normed: Rows, out: Rows) -> None:
            self.mlp.forward(ops, normed, batch, out, "store")

        self.attention_conv.around(ops, attend, self.to_mixer.read(ops, x), batch.layout, x)
        self.mlp_conv.around(ops, mlp, self.to_mlp.read(ops, x), batch.layout, x)
