"""A layer of any parts: one that mixes in earlier tokens, and then an MLP or a mixture."""

from truedraft_workers.batch import Batch
from truedraft_workers.checkpoint.reader import ShardReader
from truedraft_workers.kv_cache import LayerState
from truedraft_workers.layers.attention import Attention
from truedraft_workers.layers.compressed import CompressedAttention
from truedraft_workers.layers.delta import GatedDelta
from truedraft_workers.layers.latent import LatentAttention
from truedraft_workers.layers.mlp import Mixture, SwiGluMlp
from truedraft_workers.layers.norm import RmsNorm
from truedraft_workers.layers.residual import AmongStreams, BetweenNorms, PreNorm, StreamWeights
from truedraft_workers.ops.backends import Ops
from truedraft_workers.ops.operands import Rows
from truedraft_workers.ops.recorder import Placement
from truedraft_workers.parts.attention import AttentionPart
from truedraft_workers.parts.delta import DeltaPart
from truedraft_workers.parts.latent import CompressedPart, LatentPart
from truedraft_workers.parts.mlp import ExpertsPart
from truedraft_workers.parts.stack import Layer, MixerPart

Mixer = Attention | GatedDelta | LatentAttention | CompressedAttention


class DecoderLayer:
    def __init__(self, reader: ShardReader, name: str, layer: Layer) -> None:
        self.to_mixer, self.to_mlp = _connections(reader, name)
        self.mixer = _mixer(reader, f"{name}.{layer.mixer.name}", layer.mixer)
        self.mlp = (
            Mixture(reader, f"{name}.mlp", layer.mlp)
            if isinstance(layer.mlp, ExpertsPart)
            else SwiGluMlp(reader, f"{name}.mlp", layer.mlp)
        )

    def forward(self, ops: Ops, x: Rows, batch: Batch, state: LayerState) -> None:
        """Updates the residual stream `x` in place."""

        def mix(normed: Rows, out: Rows, epilogue: Placement) -> None:
            self.mixer.forward(ops, normed, batch, state, out, epilogue)

        self.to_mixer.around(ops, x, mix)
        self.feed_forward(ops, x, batch)

    def feed_forward(self, ops: Ops, x: Rows, batch: Batch) -> None:
        def mlp(normed: Rows, out: Rows, epilogue: Placement) -> None:
            self.mlp.forward(ops, normed, batch, out, epilogue)

        self.to_mlp.around(ops, x, mlp)

    def cache_only(self, ops: Ops, normed: Rows, batch: Batch, state: LayerState) -> None:
        """Stores what later rows attend to, for rows whose own outputs nothing reads."""
        assert not isinstance(self.mixer, GatedDelta), "no drafter has recurrent layers"
        self.mixer.cache_only(ops, normed, batch, state)


class FinalNorm:
    """What turns the residual streams into the LM head's input."""

    def __init__(self, reader: ShardReader, prefix: str = "") -> None:
        stack = reader.checkpoint.stack
        offset, streams = 0 if stack.plain_final_norm else None, stack.streams
        self.norm = RmsNorm.read(reader, f"{prefix}norm", offset=offset)
        self.hc_head = StreamWeights(reader, f"{prefix}hc_head", streams) if streams else None

    def collapse(self, ops: Ops, x: Rows) -> Rows:
        return self.hc_head.collapse(ops, x)[0] if self.hc_head else x

    def forward(self, ops: Ops, x: Rows) -> Rows:
        return self.norm.forward(ops, self.collapse(ops, x))


def _mixer(reader: ShardReader, name: str, part: MixerPart) -> Mixer:
    match part:
        case AttentionPart():
            return Attention(reader, name, part)
        case DeltaPart():
            return GatedDelta(reader, name, part)
        case LatentPart():
            return LatentAttention(reader, name, part)
        case CompressedPart():
            return CompressedAttention(reader, name, part)


def _connections(reader: ShardReader, name: str) -> tuple[PreNorm, PreNorm]:
    stack = reader.checkpoint.config.stack

    def norm(module: str, eps: float | None = None) -> RmsNorm:
        return RmsNorm.read(reader, f"{name}.{module}_layernorm", eps=eps)

    if eps := stack.post_norm_eps:
        return (
            BetweenNorms(norm("input"), norm("post_attention", eps)),
            BetweenNorms(norm("pre_feedforward"), norm("post_feedforward", eps)),
        )
    if streams := stack.streams:
        return (
            AmongStreams(norm("input"), StreamWeights(reader, f"{name}.attn_hc", streams)),
            AmongStreams(norm("post_attention"), StreamWeights(reader, f"{name}.ffn_hc", streams)),
        )
    return PreNorm(norm("input")), PreNorm(norm("post_attention"))
