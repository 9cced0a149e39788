"""A gated MLP, alone or as a mixture of experts. Every rank holds its columns of every expert."""

import math
from dataclasses import replace

import torch

from truedraft_workers.config.model import BRANCH_NORMS, BY_TOKEN, Activation, MlpConfig, MoeConfig
from truedraft_workers.config.sharding import shifted, split, split_columns
from truedraft_workers.layers.batch import Batch
from truedraft_workers.layers.linear import Linear, LocalLinear
from truedraft_workers.layers.norm import RmsNorm
from truedraft_workers.loader.reader import ShardReader
from truedraft_workers.ops.interface import Ops
from truedraft_workers.ops.operands import Glu, Placement, Rows
from truedraft_workers.utils.startup import SetupError

_EPILOGUES: dict[Activation, Glu] = {
    "silu": "swiglu",
    "gelu_tanh": "geglu",
    "swiglu_oai": "swiglu_oai",
}


class GatedMlp:
    def __init__(self, reader: ShardReader, name: str, config: MlpConfig) -> None:
        self.config = config
        kinds = ("gate_up",) if config.fused else ("gate", "up")
        names = [f"{name}.{kind}_proj" for kind in kinds]
        # Exact GELU is no epilogue of a product, so its projections stay apart.
        if config.activation == "gelu":
            self.gate_up = [Linear(reader, each) for each in names]
        else:
            self.gate_up = [Linear(reader, *names, fused=config.fused)]
        self.down_proj = Linear(reader, f"{name}.down_proj")

    def forward(self, ops: Ops, batch: Batch, x: Rows, out: Rows, epilogue: Placement) -> None:
        self.down_proj.forward(ops, self.gated(ops, x), out, epilogue)

    def gated(self, ops: Ops, x: Rows) -> Rows:
        config = self.config
        if config.activation == "gelu":
            both = ops.scratch("gated", x.count, 2 * config.size)
            for linear, place in zip(
                self.gate_up, split(both.width, len(self.gate_up)), strict=True
            ):
                linear.forward(ops, x, both.columns(place))
            gates, up = map(both.columns, split(both.width, 2))
            ops.gate(up, gates, up, "gelu")
            return up
        gated = ops.scratch("gated", x.count, config.size)
        self.gate_up[0].forward(ops, x, gated, _EPILOGUES[config.activation], config.limit)
        return gated


class Moe:
    """Every rank holds the whole router, so they all choose alike without a gather."""

    def __init__(self, reader: ShardReader, name: str, config: MoeConfig) -> None:
        self.config, router = config, config.router
        self.gate = LocalLinear(reader, f"{name}.gate", small=True)
        biased, by_token = router.choice == "with_bias", router.choice == "by_token"
        self._bias = reader.tensor(f"{name}.gate.e_score_correction_bias") if biased else None
        self._table = (
            _read_table(reader, f"{name}.{BY_TOKEN}", router.experts) if by_token else None
        )
        self._gains = reader.tensor(f"{name}.per_expert_scale") if config.scaled_experts else None
        self._inner = split_columns(config.expert.size, reader.ranks)
        self._outer = split_columns(reader.checkpoint.config.hidden_size, reader.ranks)
        inner, outer = self._inner[reader.index], self._outer[reader.index]
        experts = [f"{name}.experts.{index}" for index in range(router.experts)]
        halves = [("gate", inner), ("up", inner)]
        if config.expert.fused:
            halves = [("gate_up", rows) for rows in (inner, shifted(inner, config.expert.size))]
        gate_up = [(f"{each}.{kind}_proj", rows) for each in experts for kind, rows in halves]
        down = [(f"{each}.down_proj", outer) for each in experts]
        share = router.chosen / router.experts
        self.gate_up_proj = reader.matrix(
            gate_up, alternate=True, experts=len(experts), share=share
        )
        self.down_proj = reader.matrix(down, experts=len(experts), share=share)
        shared = f"{name}.{config.shared_name}"
        self.shared = GatedMlp(reader, shared, config.shared) if config.shared else None
        self.shared_gate = (
            LocalLinear(reader, f"{shared}_gate", small=True) if config.gated_shared else None
        )

    def forward(
        self,
        ops: Ops,
        batch: Batch,
        x: Rows,
        out: Rows,
        epilogue: Placement,
        routed: Rows | None = None,
    ) -> None:
        """`routed` is the router's input, if that differs from the experts'."""
        expert, own = self.config.expert, out.columns(self._outer[ops.comm.index])
        by_token = None if self._table is None else (self._table, batch.tokens)
        logits = self.gate.into(ops, routed or x, "router")
        routes = ops.route(logits, self.config.router, self._bias, by_token, self._gains)
        self.starts = routes.starts
        gated = ops.scratch("gated pairs", routes.pairs, expert.size)
        own_gated = gated.columns(self._inner[ops.comm.index])
        gating = _EPILOGUES[expert.activation], expert.limit
        ops.expert_matmul(x, self.gate_up_proj, routes, own_gated, *gating)
        ops.all_gather(gated, self._inner)
        placed = ops.scratch("placed", routes.pairs, own.width)
        ops.expert_matmul(gated, self.down_proj, routes, placed)
        ops.mix_experts(placed, routes, own, epilogue)
        if self.shared and self.shared_gate:
            ungated = ops.scratch("shared", x.count, own.width)
            ops.matmul(self.shared.gated(ops, x), self.shared.down_proj.weight, ungated)
            ops.gate(ungated, self.shared_gate.into(ops, x, "gates"), own, epilogue="add")
        elif self.shared:
            ops.matmul(self.shared.gated(ops, x), self.shared.down_proj.weight, own, "add")
        ops.all_gather(out, self._outer)

    def count_active(self) -> int:
        """How many experts the last pass used."""
        return int(self.starts.diff().count_nonzero())


class DenseBesideExperts:
    """Gemma 4's two branches, which read the stream through different norms, and are summed."""

    def __init__(self, reader: ShardReader, name: str, config: MlpConfig, moe: Moe) -> None:
        self.dense, self.moe = GatedMlp(reader, f"{name}.mlp", config), moe
        self.after_dense, router, self.before_experts, self.after_experts = (
            RmsNorm.read(reader, f"{name}.{each}") for each in BRANCH_NORMS
        )
        self.router_norm = replace(router, weight=router.weight / math.sqrt(len(router.weight)))

    def forward(
        self, ops: Ops, batch: Batch, stream: Rows, x: Rows, out: Rows, epilogue: Placement
    ) -> None:
        branch = ops.scratch("branch", x.count, x.width)
        self.dense.forward(ops, batch, x, branch, "store")
        self.after_dense.forward(ops, branch, out, epilogue)
        routed = self.router_norm.forward(ops, stream, ops.scratch("routed", x.count, x.width))
        normed = self.before_experts.forward(ops, stream)
        self.moe.forward(ops, batch, normed, branch, "store", routed)
        self.after_experts.forward(ops, branch, out, "add")


def _read_table(reader: ShardReader, name: str, experts: int) -> torch.Tensor:
    table = reader.tensor(name)
    if not bool(((table >= 0) & (table < experts)).all()):
        raise SetupError(f"{name} names an expert outside 0 to {experts - 1}")
    return table.sort(dim=1).values.to(torch.int32).contiguous()
