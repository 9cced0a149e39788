"""Gemma 4's per-layer embeddings: a short vector for each layer, which that layer gates and adds.

Their table is about half of a small model. Like the embedding, it is split by token and packed.
"""

import math

from truedraft_workers.config.model import PerLayerInputs
from truedraft_workers.config.sharding import split
from truedraft_workers.layers.batch import Batch
from truedraft_workers.layers.linear import Linear, LookupTable
from truedraft_workers.layers.norm import RmsNorm
from truedraft_workers.loader.reader import ShardReader
from truedraft_workers.ops.interface import Ops
from truedraft_workers.ops.operands import Rows


class PerLayerEmbedding:
    def __init__(self, reader: ShardReader, config: PerLayerInputs) -> None:
        self.config, model = config, reader.checkpoint.config
        self.table = LookupTable(reader, "model.embed_tokens_per_layer")
        self.projection = Linear(reader, "model.per_layer_model_projection")
        # Dividing a norm's input by sqrt(hidden) comes to multiplying its epsilon by hidden.
        norm = RmsNorm.read(reader, "model.per_layer_projection_norm")
        self.norm = RmsNorm(norm.weight * math.sqrt(0.5), norm.eps * model.hidden_size)

    def forward(self, ops: Ops, embeddings: Rows, batch: Batch) -> list[Rows]:
        """Each layer's input: (sqrt(size) * table[token] + norm(projection)) / sqrt(2)."""
        size = self.config.size
        inputs = self.table.embed(ops, batch.tokens, batch.rows, math.sqrt(size / 2), "per layer")
        self.norm.forward(ops, self.projection.into(ops, embeddings, "projected"), inputs, "add")
        return [inputs.columns(each) for each in split(inputs.width, inputs.width // size)]


class PerLayerInput:
    """x + norm(projection(activation(gate(x)) * input))."""

    def __init__(self, reader: ShardReader, name: str, config: PerLayerInputs) -> None:
        self.config = config
        self.gate = Linear(reader, f"{name}.per_layer_input_gate")
        self.projection = Linear(reader, f"{name}.per_layer_projection")
        self.norm = RmsNorm.read(reader, f"{name}.post_per_layer_input_norm")

    def add_to(self, ops: Ops, x: Rows, own: Rows) -> None:
        gates = self.gate.into(ops, x, "input gates")
        assert self.config.activation != "swiglu_oai"
        ops.gate(own, gates, own, self.config.activation)
        self.norm.forward(ops, self.projection.into(ops, own, "update"), x, "add")
