"""The DFlash network: a few layers that fill in a block of masked tokens in one pass.

Its context is not tokens but the target's tapped states, and it borrows the target's embedding
and LM head.
"""

from truedraft_workers.batch import Batch
from truedraft_workers.checkpoint.reader import ShardReader
from truedraft_workers.checkpoint.types import DecoderConfig, DFlashConfig
from truedraft_workers.kv_cache import KvCache
from truedraft_workers.layers.decoder import DecoderLayer
from truedraft_workers.layers.linear import Linear
from truedraft_workers.layers.norm import RmsNorm
from truedraft_workers.layers.rope import Rope
from truedraft_workers.models.llama import Llama
from truedraft_workers.ops.cpu import CpuOps
from truedraft_workers.ops.operands import Rows


class DFlash:
    def __init__(
        self, reader: ShardReader, config: DecoderConfig, dflash: DFlashConfig, target: Llama
    ) -> None:
        self.config = config
        self.dflash = dflash
        self.rope = Rope(config)
        self.embed_tokens = target.embed_tokens
        self.fc = Linear(reader, "fc")
        self.hidden_norm = RmsNorm(reader, "hidden_norm", config.rms_norm_eps)
        self.layers = [
            DecoderLayer(reader, f"layers.{index}", config)
            for index in range(config.num_hidden_layers)
        ]
        self.norm = RmsNorm(reader, "norm", config.rms_norm_eps)
        self.lm_head = target.lm_head

    def add_context(self, ops: CpuOps, tapped: Rows, batch: Batch, cache: KvCache) -> None:
        """Every layer reads the same context, without its own input norm."""
        fused = ops.scratch("residual", tapped.count, self.fc.width)
        self.fc.forward(ops, tapped, fused)
        context = self.hidden_norm.forward(ops, fused)
        angles = self.rope.angles(ops, batch.layout.position, batch.rows)
        for layer, pages in zip(self.layers, cache.layers, strict=True):
            layer.self_attn.cache_only(ops, context, angles, batch.layout, pages)

    def forward(self, ops: CpuOps, batch: Batch, cache: KvCache) -> Rows:
        """A row's logits are for its own position, not the next."""
        dflash = self.dflash
        x = self.embed_tokens.embed(ops, batch.tokens, batch.rows, dflash.input_embedding_scale)
        angles = self.rope.angles(ops, batch.layout.position, batch.rows)
        for layer, pages in zip(self.layers, cache.layers, strict=True):
            layer.forward(ops, x, angles, batch.layout, pages)
        logits = self.lm_head.logits(ops, self.norm.forward(ops, batch.select_outputs(ops, x)))
        own = logits.columns(self.lm_head.own)
        ops.soft_cap(own, dflash.output_multiplier, dflash.final_logit_softcapping)
        return logits
