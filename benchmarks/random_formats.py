"""A model's layers with random weights in any format, packed in memory without a checkpoint."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from truedraft_workers.config.checkpoint import Checkpoint, TensorInfo
from truedraft_workers.config.sharding import PANEL_COLUMNS
from truedraft_workers.loader.reader import ShardReader
from truedraft_workers.loader.shapes import EMBEDDING, model_shapes
from truedraft_workers.loader.weight_files import total_bytes
from truedraft_workers.quantization.formats import FORMAT_OF_DTYPE, FORMATS, size_in_memory
from truedraft_workers.quantization.packed import MatrixShard, PackedMatrix, pack
from truedraft_workers.utils.arena import Arena
from truedraft_workers.utils.startup import SetupError

_VOCABULARY = 256
"""With a few layers, the real LM head would be much of what is measured."""


@dataclass(frozen=True)
class Layout:
    """Formats that the same kernels run on the same bytes."""

    name: str
    dtype: str
    act_order: bool = False


def layouts() -> list[Layout]:
    """One for every format in the table, and one for GPTQ with its inputs reordered."""
    found = []
    for native, stored in {each.native: each for each in FORMAT_OF_DTYPE.values()}.items():
        assert stored.storage
        names = ", ".join(name for name, each in FORMATS.items() if each.native == native)
        found.append(Layout(names, stored.storage.dtype))
    return [*found, Layout("int4_g128 in act-order", "INT4_G128", act_order=True)]


def random_layers(like: Checkpoint, layout: Layout, least_bytes: int) -> Checkpoint:
    """As many layers in the shapes of `like` as take `least_bytes`. No file holds them."""
    if like.config.model_type != "llama":
        raise SetupError(f"random layers take a Llama's shapes, which {like.name} does not have")

    def of_depth(layers: int) -> Checkpoint:
        config = replace(
            like.config, num_hidden_layers=layers, vocab_size=_VOCABULARY, tie_word_embeddings=True
        )
        tensors = {
            name: TensorInfo(
                like.folder, layout.dtype if len(size) == 2 and name != EMBEDDING else "BF16", size
            )
            for name, size in model_shapes(config).items()
        }
        return Checkpoint(layout.name, like.folder, config, tensors, total_bytes(tensors))

    layer = [tensor for name, tensor in of_depth(1).tensors.items() if ".layers." in name]
    return of_depth(math.ceil(least_bytes / sum(map(size_in_memory, layer))))


class RandomReader(ShardReader):
    """Each matrix repeats one random panel, in memory of its own."""

    def __init__(self, checkpoint: Checkpoint, layout: Layout) -> None:
        super().__init__(checkpoint, 0, 1)
        self._layout, self._memory = layout, Arena()
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator)

    def integers(self, low: int, high: int, /, *shape: int) -> torch.Tensor:
        return torch.randint(low, high, shape, generator=self._generator)

    def tensor(self, name: str, rows: range | None = None) -> torch.Tensor:
        """The gains of a norm."""
        return torch.ones(self.checkpoint.tensors[name].shape)

    def matrix(self, slices: Sequence[tuple[str, range]], **_: Any) -> PackedMatrix:
        tensor = self.checkpoint.tensors[f"{slices[0][0]}.weight"]
        form, depth = FORMAT_OF_DTYPE[tensor.dtype], tensor.shape[1]
        if form.is_quantized:
            panel = form.codec.example(PANEL_COLUMNS, depth, self)
        else:
            dense = (self.normal(PANEL_COLUMNS, depth) / math.sqrt(depth)).to(form.codec.dtype)
            shard = MatrixShard(range(PANEL_COLUMNS), depth, dense.dtype, lambda _: dense)
            panel = pack([shard], self._memory).panels
        count = sum(math.ceil(len(outputs) / PANEL_COLUMNS) for _, outputs in slices)
        panels = self._memory.zeros((count, *panel.shape[1:]), panel.dtype).copy_(panel)
        order = None
        if self._layout.act_order and form.is_quantized:
            order = torch.randperm(depth, generator=self._generator, dtype=torch.int32)[None]
        self.matrices.append(PackedMatrix(panels, None, depth, form, order))
        return self.matrices[-1]
