"""Self-test checks of the ops that read weights, in every format, and of expert routing."""

import math
from dataclasses import replace
from functools import partial

import torch

from truedraft_workers.config.model import Dtype, Router
from truedraft_workers.config.sharding import PANEL_COLUMNS
from truedraft_workers.quantization.formats import FORMATS, WeightFormat
from truedraft_workers.quantization.packed import MatrixShard, PackedMatrix, pack
from truedraft_workers.selftest.harness import Check, OpTester
from truedraft_workers.utils.arena import Arena

_DEPTH = 296
"""It fills neither its last block nor the last step of the GPU's loop over blocks."""
_OUTPUTS = 40
_IN_BF16 = "bf16 by bf16"
_ROUTERS = (
    Router(6, 2, "softmax", normalized=False),
    Router(20, 3, "sigmoid", True, 1.5, "with_bias", groups=5, kept_groups=2),
    Router(6, 3, "sqrt_softplus", choice="by_token"),
)


def _matrix(
    tester: OpTester,
    form: WeightFormat,
    parts: int = 1,
    depth: int = _DEPTH,
    *,
    biased: bool = False,
) -> PackedMatrix:
    """As many random panels as `parts` shards would have."""
    outputs = parts * -(-_OUTPUTS // PANEL_COLUMNS) * PANEL_COLUMNS
    bias = tester.normal(outputs).view(-1, PANEL_COLUMNS) if biased else None
    if form.is_quantized:
        panels = form.codec.example(outputs, depth, tester).contiguous()
    else:
        dense = (tester.normal(outputs, depth) / math.sqrt(depth)).to(form.codec.dtype)
        shard = MatrixShard(range(outputs), depth, dense.dtype, lambda _: dense)
        panels = pack([shard], Arena()).panels
    return PackedMatrix(panels, bias, depth, form)


def _matmul(tester: OpTester, form: WeightFormat, rows: int = 17) -> None:
    count = tester.count(rows)
    x, weight = tester.rows(count, _DEPTH), _matrix(tester, form)
    with tester.run() as ops:
        ops.matmul(x, weight, tester.rows(count, _OUTPUTS))


def _fp8_by_bf16(tester: OpTester, form: WeightFormat) -> None:
    """Only AMX rounds the inputs of FP8 weights to bf16, so these are rounded already."""
    count, inputs = tester.count(17), tester.normal(17, _DEPTH).bfloat16().float()
    x, weight = tester.rows(count, _DEPTH, inputs), _matrix(tester, form)
    with tester.run() as ops:
        ops.matmul(x, weight, tester.rows(count, _OUTPUTS))


def _epilogues(tester: OpTester, form: WeightFormat) -> None:
    count = tester.count(3)
    x, gate_up = tester.rows(count, _DEPTH), _matrix(tester, form, 2, biased=True)
    with tester.run() as ops:
        ops.matmul(x, _matrix(tester, form, biased=True), tester.rows(count, _OUTPUTS), "add")
        ops.matmul(x, gate_up, tester.rows(count, _OUTPUTS), "swiglu", 1.5)


def _matmul_by_group(tester: OpTester, form: WeightFormat) -> None:
    count = tester.count(3)
    x, out = tester.rows(count, 3 * 72), tester.rows(count, 3 * _OUTPUTS)
    with tester.run() as ops:
        ops.matmul_by_group(x, _matrix(tester, form, 3, 72), 3, out)


def _experts(tester: OpTester, form: WeightFormat) -> None:
    """One expert has more rows than a tile, and one has none."""
    count, logits = tester.count(18), tester.normal(18, 4) + torch.tensor([0, 9, -9, 0])
    x, gate_up = tester.rows(count, 72), _matrix(tester, form, 8, 72)
    with tester.run() as ops:
        routes = ops.route(tester.rows(count, 4, logits), Router(4, 2))
        gated, inner, placed = (tester.rows(routes.pairs, _OUTPUTS) for _ in range(3))
        ops.expert_matmul(x, gate_up, routes, gated, "swiglu")
        # Its input is not `gated`, whose last bit could change how an activation is rounded.
        ops.expert_matmul(inner, _matrix(tester, form, 4, _OUTPUTS), routes, placed)
        ops.mix_experts(placed, routes, tester.rows(count, _OUTPUTS), "add")


def _other_glus(tester: OpTester, form: WeightFormat) -> None:
    count, experts = tester.count(3), _matrix(tester, form, 6, 72, biased=True)
    x, gate_up = tester.rows(count, 72), _matrix(tester, form, 2, 72)
    with tester.run() as ops:
        ops.matmul(x, gate_up, tester.rows(count, _OUTPUTS), "geglu")
        routes = ops.route(tester.rows(count, 3), Router(3, 2))
        gated = tester.rows(routes.pairs, _OUTPUTS)
        ops.expert_matmul(x, experts, routes, gated, "swiglu_oai", 1.5)


def _mixed(tester: OpTester) -> None:
    """Matrices in two parts, of which one takes its inputs in another order."""
    count, order = tester.count(3), tester.normal(1, _DEPTH).argsort().to(torch.int32)
    second = replace(_matrix(tester, FORMATS["q6_k"], biased=True), input_order=order)
    x, both = tester.rows(count, _DEPTH), replace(_matrix(tester, FORMATS["q4_k"]), rest=second)
    with tester.run() as ops:
        ops.matmul(x, both, tester.rows(count, 2 * PANEL_COLUMNS + _OUTPUTS), "add")
        ops.matmul(x, both, tester.rows(count, _OUTPUTS), "swiglu", 1.5)
        ops.matmul(x, both, tester.rows(count, _OUTPUTS), "geglu")


def _route(tester: OpTester, router: Router) -> None:
    count, logits = tester.count(4), tester.normal(4, router.experts)
    logits[0] = 0.5
    bias = tester.normal(router.experts) / 9 if router.choice == "with_bias" else None
    by_token, gains = None, tester.normal(router.experts) if bias is not None else None
    if router.choice == "by_token":
        table = tester.normal(5, router.experts).argsort()[:, : router.chosen].sort().values
        by_token = table.to(torch.int32), torch.tensor([4, -1, 5, 2], dtype=torch.int32)
    with tester.run() as ops:
        routes = ops.route(
            tester.rows(count, router.experts, logits), router, bias, by_token, gains
        )
    for by_pair in (routes.experts, routes.weights, routes.places, routes.rows):
        tester.watch(by_pair[: 4 * router.chosen])
    tester.watch(routes.starts)


def _embed(tester: OpTester, form: WeightFormat) -> None:
    tokens = torch.tensor([64, 63, 103, 104, -1, 96, 70, 95, 80], dtype=torch.int32)
    table, out = _matrix(tester, form), tester.rows(tester.count(9), _DEPTH)
    with tester.run() as ops:
        ops.embed(tokens, table, range(64, 64 + _OUTPUTS), 7.0, out)


def _rescore(tester: OpTester, form: WeightFormat) -> None:
    count, kept = tester.count(2), tester.normal(2, _OUTPUTS)
    kept[kept < 0], kept[1, :32] = -math.inf, -math.inf
    a, b, table = tester.rows(count, _DEPTH), tester.rows(count, _DEPTH), _matrix(tester, form)
    with tester.run() as ops:
        ops.rescore(tester.rows(count, _OUTPUTS, kept), a, b, table, tester.rows(count, _OUTPUTS))


def _activations(form: WeightFormat) -> list[tuple[str, Dtype]]:
    """Each way in which a product with such weights takes its activations, with a name for it."""
    ways: list[tuple[str, Dtype]] = [(form.name, "float32")]
    if form.codec.dtype == torch.bfloat16:
        ways.append((_IN_BF16, "auto"))
    elif form.int8_activations == ("auto",):
        ways.append((f"{form.name} by int8", "auto"))
    return ways


_LAYOUTS = list(
    {(form.native, form.int8_activations): form for form in reversed(FORMATS.values())}.values()
)[::-1]
_KINDS = [form for form in _LAYOUTS if not form.coding or form.name in ("int8", "int4", "q4_k")]
"""What surrounds the inner loop is the same for all layouts with a coding."""

CHECKS = (
    *(
        Check(
            f"{op}, {name}",
            partial(run, form=form),
            dtype,
            on_tiles="product" if name == _IN_BF16 else None,
        )
        for op, run, forms in (
            ("matmul", _matmul, _LAYOUTS),
            ("matmul with add and swiglu", _epilogues, _KINDS),
            ("geglu and experts with biases", _other_glus, _KINDS),
            ("matmul_by_group", _matmul_by_group, _KINDS),
            ("expert_matmul and mix_experts", _experts, _KINDS),
        )
        for form in forms
        for name, dtype in _activations(form)
    ),
    *(
        Check(
            f"matmul, {name} by bf16",
            partial(_fp8_by_bf16, form=FORMATS[name]),
            "auto",
            on_tiles="product",
        )
        for name in ("fp8", "fp8_channel")
    ),
    *(
        Check(f"matmul of many rows, {name}", partial(_matmul, form=FORMATS[name], rows=35), "auto")
        for name in ("int8", "q4_1", "q4_k", "q6_k")
    ),
    Check("matmul, mixed formats", _mixed, "auto"),
    *(Check(f"route, {each.choice}", partial(_route, router=each)) for each in _ROUTERS),
    *(
        Check(f"{op}, {form.name}", partial(run, form=form))
        for op, run, forms in (("embed", _embed, _LAYOUTS), ("rescore", _rescore, _KINDS))
        for form in forms
        if form.has_row_decoder
    ),
)
