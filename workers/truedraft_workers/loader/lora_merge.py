"""Adds the product of a LoRA's factors to rows of a matrix, with the same bits on any machine.

A library's matmul promises no order of sums. So each row of one factor and each column of the other
is first rounded to a grid on which every partial sum is exact in fp64, and order cannot matter. The
grid keeps about as many bits as fp32 has: 23 at rank 64.
"""

import torch

_ELEMENTS_AT_ONCE = 1 << 18
_FP64_BITS = 53
_FP64_EXPONENT = 0x7FF << 52


def add_product(
    weights: torch.Tensor, left: torch.Tensor, right: torch.Tensor, scale: float, dtype: torch.dtype
) -> torch.Tensor:
    """`weights + scale * left @ right`, added in fp32. No row depends on the other rows."""
    bits = (_FP64_BITS - (len(right) - 1).bit_length()) // 2
    left, right = left.double(), right.double()
    # A component may be tiny in one factor and huge in the other, which would waste the grid.
    balance = _power_of_two_above(right, dim=1)
    left = _on_grid(left * balance.T, bits, dim=1)
    right = _on_grid(right / balance, bits, dim=0)

    merged = torch.empty(weights.shape, dtype=dtype)
    step = max(1, _ELEMENTS_AT_ONCE // weights.shape[1])
    for start in range(0, len(weights), step):
        rows = slice(start, start + step)
        # The sign of a sum of zeros does depend on the order, until 0 is added.
        change = (left[rows] @ right).mul_(scale).float().add_(0.0)
        merged[rows] = change.add_(weights[rows].to(dtype))
    return merged


def _on_grid(values: torch.Tensor, bits: int, dim: int) -> torch.Tensor:
    unit = _power_of_two_above(values, dim) / (1 << bits)
    return (values / unit).round_().mul_(unit)


def _power_of_two_above(values: torch.Tensor, dim: int) -> torch.Tensor:
    largest = values.abs().amax(dim, keepdim=True).clamp_(min=2.0**-300)
    return 2 * (largest.view(torch.int64) & _FP64_EXPONENT).view(torch.float64)
