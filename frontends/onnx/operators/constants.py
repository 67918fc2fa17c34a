"""Operators whose results follow from shapes and constants alone."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ....compiler.language.functions import cast
from ....compiler.language.linear import Extent
from ....compiler.language.sizes import capacity, is_sized
from ....compiler.language.tensor import Tensor, compute
from ....compiler.nn.precision import working_dtype
from ....runtime.dtypes import DType
from ....runtime.module.arguments import Array
from ..registry import NodeContext, lowering, refuse
from ..symbolic.evaluation import tensor_of
from .common import filled


@lowering("Constant")
def constant(
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
) -> Array:
    forms: list[tuple[Any, Any]] = [(value, None), (sparse_value, None)]
    forms += [(value_int, np.int64), (value_ints, np.int64)]
    forms += [(value_float, np.float32), (value_floats, np.float32)]
    given = [np.asarray(each, dtype) for each, dtype in forms if each is not None]
    return given[0] if len(given) == 1 else refuse(f"it must have one value, but has {len(given)}.")


@lowering("Shape", takes_empty=True)
def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor | Array:
    extents = x.shape[start:end]
    return _of_extents(extents, (len(extents),))


@lowering("Size", takes_empty=True)
def size(x: Tensor) -> Tensor | Array:
    return _of_extents([math.prod(x.shape)], ())


def _of_extents(extents: Sequence[Extent], shape: tuple[int, ...]) -> Tensor | Array:
    values = np.fromiter(extents, object, len(extents)).reshape(shape)
    return tensor_of(values, DType.INT64) if is_sized(*extents) else values.astype(np.int64)


@lowering("ConstantOfShape")
def constant_of_shape(node: NodeContext, shape: list[int], *, value: Array | None = None) -> Tensor | Array:
    return filled(
        node.builder.weight(np.zeros((), np.float32) if value is None else value.reshape(())), shape
    )


@lowering("Range")
def range_(
    node: NodeContext, start: Tensor, limit: Tensor, delta: Array, *, stash_type: DType = DType.FLOAT32
) -> Tensor | Array:
    first, last = (
        node.needed(tensor, f"its input {name}", takes_sizes=True).item()
        for name, tensor in (("start", start), ("limit", limit))
    )
    if not (step := delta.item()):
        refuse("its delta is 0.")
    if is_sized(first, last):
        if any(each != int(each) for each in (first, last, step) if not is_sized(each)):
            refuse("with a size among them, its start, limit and delta must be whole numbers.")
        first, last, step = (each if is_sized(each) else int(each) for each in (first, last, step))
        span = node.builder.comparer.larger(last - first if step > 0 else first - last, 0)
        count = (span + abs(step) - 1) // abs(step)
    else:
        count = math.ceil((last - first) / step) if start.dtype.is_float else -((first - last) // step)
    if capacity(count) <= 0:
        return np.empty(0, start.dtype.numpy)
    wide = stash_type if start.dtype.is_float and start.dtype.bits < 32 else working_dtype(start.dtype)
    return compute(
        count,
        lambda i: cast(cast(i, wide) * cast(step, wide) + cast(first, wide), start.dtype),
        "range",
    )


@lowering("EyeLike")
def eye_like(x: Tensor, *, dtype: DType | None = None, k: int = 0) -> Tensor:
    return compute(x.shape, lambda i, j: cast(j - i == k, dtype or x.dtype), "eye")
