"""Makes Triton's interpreter behave as a GPU does, where the kernels depend on that."""

from functools import cache
from typing import Any

import numpy as np


@cache
def repair_interpreter() -> None:
    _type_comparisons()
    _order_products()


def _type_comparisons() -> None:
    """The interpreter gives a comparison its operands' type, and a load refuses such a mask."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder

    binary_op = InterpreterBuilder.binary_op

    def typed(*arguments: Any) -> Any:
        result = binary_op(*arguments)
        if result.data.dtype == np.bool_:
            result.dtype = tl.int1
        return result

    InterpreterBuilder.binary_op = typed


def _order_products() -> None:
    """It multiplies with BLAS, which on some CPUs rounds a row by its place in the tile."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def dot(_: Any, a: Any, b: Any, sums: Any, *precision: Any) -> Any:
        dtype = sums.data.dtype
        terms = np.multiply(a.data[..., None], b.data[..., None, :, :], dtype=dtype, order="C")
        return TensorHandle(terms.sum(-2, dtype=dtype) + sums.data, sums.dtype.scalar)

    InterpreterBuilder.create_dot = dot
