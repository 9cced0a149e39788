"""Undoes what a converter did to a tensor, as its `Conversion` describes it."""

import decimal
import math

import torch

from truedraft_workers.config.checkpoint import Reordering, TensorInfo
from truedraft_workers.utils.startup import SetupError


def stored_places(order: Reordering, indices: range) -> torch.Tensor:
    """Where the file has each of these rows or inputs of the model."""
    own = torch.arange(indices.start, indices.stop)
    run = (own - order.start) // order.unit
    within = run % (order.outer * order.inner)
    moved = within % order.inner * order.outer + within // order.inner
    return torch.where(own < order.start, own, own + (moved - within) * order.unit)


def input_places(info: TensorInfo) -> torch.Tensor | None:
    order = info.conversion.inputs if info.conversion else None
    return stored_places(order, range(info.shape[1])) if order else None


def original_dtype(values: torch.Tensor) -> torch.Tensor:
    """The values in bf16, if that holds them all exactly."""
    narrow = values.bfloat16()
    return narrow if torch.equal(narrow.to(values.dtype), values) else values


def original_values(info: TensorInfo, rows: range, values: torch.Tensor) -> torch.Tensor:
    """Takes rows that are already in the model's order. A norm's gains stay as they are."""
    if (places := input_places(info)) is not None:
        return values.index_select(1, places)
    match info.converted_values:
        case "ids":
            return values - torch.arange(rows.start, rows.stop)
        case "negated_exp":
            return torch.tensor([_logarithm(info, -each) for each in values.tolist()])
    return values


def _logarithm(info: TensorInfo, value: float) -> float:
    """Prefers a bf16 number whose exponential the converter could have rounded to `value`.

    Uses `decimal`, because the last bits of the maths library vary between platforms.
    """
    if not 0 < value < math.inf:
        raise SetupError(f"{info.stored_as} holds {-value}, and must be negative and finite")
    with decimal.localcontext(decimal.Context(prec=40)):
        logarithm = float(decimal.Decimal(value).ln())
    short = torch.tensor(logarithm).bfloat16().item()
    return short if abs(short - logarithm) <= torch.finfo(torch.float32).eps else logarithm
