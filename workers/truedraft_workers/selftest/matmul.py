"""Checks of the ops that read weights, in every format, and of routing."""

import math
from dataclasses import replace
from functools import partial
from typing import Literal, get_args

import torch

from truedraft_workers.config.model import Router
from truedraft_workers.ops.kernel_sets import PORTABLE
from truedraft_workers.protocol.rank_config import Dtype
from truedraft_workers.quantization.packed import (
    CodedRows,
    Coding,
    Fp4Rows,
    Fp8Rows,
    MatrixShard,
    PackedMatrix,
    Quantizer,
    pack,
)
from truedraft_workers.selftest.harness import Bench, Check
from truedraft_workers.utils.arena import Arena

Format = Literal["f32", "f16", "bf16", "int8", "int4", "fp8", "mxfp4"]

_DEPTH = 296
"""It fills neither its last block, nor the last turn of a product's splits."""
_OUTPUTS = 40
_FLOATS = {"f32": torch.float32, "f16": torch.float16}


def _shard(bench: Bench, form: Format, depth: int, biased: bool) -> MatrixShard:
    dense = (bench.normal(_OUTPUTS, depth) / math.sqrt(depth)).to(_FLOATS.get(form, torch.bfloat16))
    bias = bench.normal(_OUTPUTS) if biased else None
    shard = MatrixShard(range(_OUTPUTS), depth, dense.dtype, lambda _: dense, bias)
    coded: CodedRows
    if form == "fp8":
        codes = (dense * 1000).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        scales = (3 + bench.normal(2, -(-depth // 128)).abs()) / 4000
        coded = Fp8Rows(codes, scales, 120, 128, 128)
    elif form == "mxfp4":
        powers = bench.integers(119, 122, _OUTPUTS, -(-depth // 32)).to(torch.uint8)
        coded = Fp4Rows(bench.integers(0, 256, _OUTPUTS, depth // 2).to(torch.uint8), powers)
    else:
        return shard
    return replace(shard, coding=form, read_codes=lambda _: coded)


def _matrix(
    bench: Bench,
    form: Format,
    parts: int = 1,
    depth: int = _DEPTH,
    *,
    alternate: bool = False,
    biased: bool = False,
) -> PackedMatrix:
    shards = [_shard(bench, form, depth, biased) for _ in range(parts)]
    quantizer = None
    if form == "int8" or form == "int4":
        quantizer = Quantizer(form, bench.ops.cores, PORTABLE)
    return pack(shards, Arena(), alternate=alternate, quantizer=quantizer)


def _matmul(bench: Bench, form: Format) -> None:
    count = bench.count(17)
    x, weight = bench.rows(count, _DEPTH), _matrix(bench, form)
    with bench.run() as ops:
        ops.matmul(x, weight, bench.rows(count, _OUTPUTS))


def _epilogues(bench: Bench, form: Format) -> None:
    count = bench.count(3)
    x, gate_up = bench.rows(count, _DEPTH), _matrix(bench, form, 2, alternate=True, biased=True)
    with bench.run() as ops:
        ops.matmul(x, _matrix(bench, form, biased=True), bench.rows(count, _OUTPUTS), "add")
        ops.matmul(x, gate_up, bench.rows(count, _OUTPUTS), "swiglu", 1.5)


def _matmul_by_group(bench: Bench, form: Format) -> None:
    count = bench.count(3)
    x, out = bench.rows(count, 3 * 72), bench.rows(count, 3 * _OUTPUTS)
    with bench.run() as ops:
        ops.matmul_by_group(x, _matrix(bench, form, 3, 72), 3, out)


def _experts(bench: Bench, form: Format) -> None:
    """One expert has more rows than a tile, and one has none."""
    count, logits = bench.count(18), bench.normal(18, 4) + torch.tensor([0, 9, -9, 0])
    x, gate_up = bench.rows(count, 72), _matrix(bench, form, 8, 72, alternate=True)
    with bench.run() as ops:
        routes = ops.route(bench.rows(count, 4, logits), Router(4, 2))
        gated, inner, placed = (bench.rows(routes.pairs, _OUTPUTS) for _ in range(3))
        ops.expert_matmul(x, gate_up, routes, gated, "swiglu")
        # From `gated`, a last bit could change how an activation is rounded.
        ops.expert_matmul(inner, _matrix(bench, form, 4, _OUTPUTS), routes, placed)
        ops.mix_experts(placed, routes, bench.rows(count, _OUTPUTS), "add")


def _route(bench: Bench, router: Router) -> None:
    count, logits = bench.count(4), bench.normal(4, router.experts)
    logits[0] = 0.5
    bias = bench.normal(router.experts) / 9 if router.choice == "with_bias" else None
    by_token = None
    if router.choice == "by_token":
        table = bench.normal(5, router.experts).argsort()[:, : router.chosen].sort().values
        by_token = table.to(torch.int32), torch.tensor([4, -1, 5, 2], dtype=torch.int32)
    with bench.run() as ops:
        routes = ops.route(bench.rows(count, router.experts, logits), router, bias, by_token)
    for by_pair in (routes.experts, routes.weights, routes.places, routes.rows):
        bench.watch(by_pair[: 4 * router.chosen])
    bench.watch(routes.starts)


def _embed(bench: Bench, form: Format) -> None:
    tokens = torch.tensor([64, 63, 103, 104, -1, 96, 70, 95, 80], dtype=torch.int32)
    table, out = _matrix(bench, form), bench.rows(bench.count(9), _DEPTH)
    with bench.run() as ops:
        ops.embed(tokens, table, range(64, 64 + _OUTPUTS), 7.0, out)


def _rescore(bench: Bench, form: Format) -> None:
    count, kept = bench.count(2), bench.normal(2, _OUTPUTS)
    kept[kept < 0], kept[1, :32] = -math.inf, -math.inf
    a, b, table = bench.rows(count, _DEPTH), bench.rows(count, _DEPTH), _matrix(bench, form)
    with bench.run() as ops:
        ops.rescore(bench.rows(count, _OUTPUTS, kept), a, b, table, bench.rows(count, _OUTPUTS))


_IN_BF16 = "bf16 by bf16"
_FORMATS: tuple[Format, ...] = get_args(Format)
_TABLES = [form for form in _FORMATS if form not in get_args(Coding)]
_PRODUCTS: list[tuple[str, Format, Dtype]] = [(form, form, "float32") for form in _FORMATS]
_PRODUCTS += [(_IN_BF16, "bf16", "auto"), ("mxfp4 by int8", "mxfp4", "auto")]
_ROUTERS = (
    Router(6, 2, "softmax", normalized=False),
    Router(20, 3, "sigmoid", True, 1.5, "with_bias", groups=5, kept_groups=2),
    Router(6, 3, "sqrt_softplus", choice="by_token"),
)

CHECKS = (
    *(
        Check(f"{op}, {name}", partial(run, form=form), dtype, multiplies_bf16=name == _IN_BF16)
        for op, run in (
            ("matmul", _matmul),
            ("matmul with add and swiglu", _epilogues),
            ("matmul_by_group", _matmul_by_group),
            ("expert_matmul and mix_experts", _experts),
        )
        for name, form, dtype in _PRODUCTS
    ),
    *(Check(f"route, {each.choice}", partial(_route, router=each)) for each in _ROUTERS),
    *(Check(f"embed, {form}", partial(_embed, form=form)) for form in _TABLES),
    *(Check(f"rescore, {form}", partial(_rescore, form=form)) for form in _TABLES),
)
