"""Sums of products as matrix multiplications, which BLAS does a hundred times faster than NumPy's loops."""

import math

import numpy as np

from .arithmetic import Array

#: The most terms in one sum. With 16-bit digits for factors, it stays below 2**53 and so is exact in float64.
LONGEST_SUM = 2**21
_DIGIT_BITS = 16


def contract(left: Array, right: Array, summed: tuple[int, ...]) -> Array:
    """Sum `left * right` over their last dimensions, of sizes `summed`: in float64, or modulo 2**64."""
    kept = range(left.ndim - len(summed))
    rows = [axis for axis in kept if right.shape[axis] == 1]
    columns = [axis for axis in kept if right.shape[axis] > 1 and left.shape[axis] == 1]
    batch = [axis for axis in kept if axis not in rows + columns]
    is_integer = left.dtype.kind in "iu"

    def matrices(factor: Array, own: list[int], absent: list[int]) -> Array:
        whole = np.broadcast_to(factor, factor.shape[: len(kept)] + summed)
        ordered = whole.transpose(*batch, *own, *absent, *range(len(kept), factor.ndim))
        packed = ordered.astype(factor.dtype if is_integer else np.float64, order="C")
        return packed.reshape(math.prod(left.shape[axis] for axis in batch), -1, math.prod(summed))

    a, b = matrices(left, rows, columns), matrices(right, columns, rows).swapaxes(1, 2)
    product = _integer_product(a, b) if is_integer else a @ b
    order = batch + rows + columns
    shaped = product.reshape([max(left.shape[axis], right.shape[axis]) for axis in order])
    return shaped.transpose([order.index(axis) for axis in kept])


def _integer_product(a: Array, b: Array) -> Array:
    if _magnitude(a) * _magnitude(b) * a.shape[-1] <= 2**53:
        exact: Array = a.astype(np.float64) @ b.astype(np.float64)
        return exact.astype(np.int64).view(np.uint64)
    shifts = range(0, 8 * a.itemsize, _DIGIT_BITS)
    left, right = (
        {shift: (x.astype(np.uint64) >> shift).astype(np.uint16).astype(np.float64) for shift in shifts}
        for x in (a, b)
    )
    total = np.zeros((*a.shape[:2], b.shape[2]), np.uint64)
    for i in shifts:
        # Digits whose product lies wholly above the dtype's width would only wrap away.
        for j in range(0, shifts.stop - i, _DIGIT_BITS):
            total += (left[i] @ right[j]).astype(np.uint64) << (i + j)
    return total


def _magnitude(values: Array) -> int:
    return max(-int(values.min()), int(values.max()))
