"""Declares kernels so that their compiled code, and with it every order of summation, is fixed.

Triton would compile a variant for each alignment of each argument, and lay out its sums by that.
Strides and offsets change with the TP size, so here only constants select a variant. No constant
may depend on the row count or the TP size.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl


@dataclass(frozen=True)
class Kernel:
    function: Any
    parameters: tuple[str, ...]
    aligned: tuple[str, ...]
    """The pointers that are always multiples of 16, and so can be read in wide loads."""
    warps: int
    pipelined: bool
    """Its loop fetches ahead into shared memory."""


def kernel(
    *aligned: str, warps: int = 4, pipelined: bool = False
) -> Callable[[Callable[..., None]], Kernel]:
    def declare(source: Callable[..., None]) -> Kernel:
        parameters = inspect.signature(source).parameters
        loose = [
            name
            for name, each in parameters.items()
            if each.annotation is not tl.constexpr and name not in aligned
        ]
        function = triton.jit(source, do_not_specialize=loose)
        return Kernel(function, tuple(parameters), aligned, warps, pipelined)

    return declare


def helper(source: Callable[..., Any]) -> Any:
    """A function that kernels call."""
    return triton.jit(source)
