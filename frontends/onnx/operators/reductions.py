"""Reductions, and the operators that are defined by one."""

import math
from collections.abc import Callable, Sequence

from ....compiler import nn
from ....compiler.language import functions
from ....compiler.language.expression import Expression
from ....compiler.language.functions import cast, if_then_else
from ....compiler.language.tensor import Tensor
from ....compiler.nn.arguments import axis_numbers
from ....compiler.nn.precision import widened, working_dtype
from ....compiler.nn.stages import stage
from ....runtime.dtypes import DType
from ....runtime.module.arguments import Array
from ..builder import size_of
from ..registry import NodeContext, lowering, refuse
from .common import filled

_Reducer = Callable[[Tensor, Sequence[int], bool], Tensor]


def _plain(reduce: Callable[..., Tensor]) -> _Reducer:
    return lambda x, axes, keepdims: reduce(x, axis=axes, keepdims=keepdims)


def _summing(
    term: Callable[[Expression], Expression], finish: Callable[[Expression], Expression] | None = None
) -> _Reducer:
    def reduce(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
        total = nn.sum(
            nn.elementwise(lambda x: term(widened(x)), x, name="term"), axis=axes, keepdims=keepdims
        )
        return total if finish is None else nn.elementwise(finish, _real(total), name="reduced")

    return reduce


def _real(x: Tensor) -> Tensor:
    return nn.cast(x, working_dtype(x.dtype) if x.dtype.is_float else DType.FLOAT64)


def _mean(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    return nn.mean(x if x.dtype.is_float else _real(x), axis=axes, keepdims=keepdims)


def _log_sum_exp(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    x = _real(x)
    peak = nn.max(x, axis=axes, keepdims=True)
    # An infinite peak, less itself, would be NaN.
    shift = nn.elementwise(lambda peak: if_then_else(functions.isfinite(peak), peak, 0), peak, name="shift")
    powers = nn.elementwise(lambda x, shift: functions.exp(x - shift), x, shift, name="powers")
    total = nn.sum(powers, axis=axes, keepdims=True)
    result = nn.elementwise(lambda total, shift: functions.log(total) + shift, total, shift, name="reduced")
    return result if keepdims else nn.squeeze(result, axes)


#: Each reduction, and its result over no elements.
_REDUCTIONS: dict[str, tuple[_Reducer, float]] = {
    "ReduceL1": (_summing(abs), 0),
    "ReduceL2": (_summing(lambda x: x * x, functions.sqrt), 0),
    "ReduceLogSum": (_summing(lambda x: x, functions.log), -math.inf),
    "ReduceLogSumExp": (_log_sum_exp, -math.inf),
    "ReduceMax": (_plain(nn.max), -math.inf),
    "ReduceMean": (_mean, math.nan),
    "ReduceMin": (_plain(nn.min), math.inf),
    "ReduceProd": (_plain(nn.prod), 1),
    "ReduceSum": (_plain(nn.sum), 0),
    "ReduceSumSquare": (_summing(lambda x: x * x), 0),
}


def _register(name: str, reducer: _Reducer, of_nothing: float) -> None:
    @lowering(name, takes_empty=True)
    def reduce(
        node: NodeContext,
        x: Tensor,
        axes: list[int] | None = None,
        *,
        keepdims: bool = True,
        noop_with_empty_axes: bool = False,
    ) -> Tensor | Array:
        over = axis_numbers("axes", axes or ([] if noop_with_empty_axes else None), len(x.shape))
        if size_of(x):
            result = nn.cast(reducer(x, over, keepdims), x.dtype)
            if name == "ReduceSum" and over:
                node.builder.sums[result] = x, over, keepdims
            return result
        shape = [1 if axis in over else n for axis, n in enumerate(x.shape) if keepdims or axis not in over]
        value = of_nothing > 0 if x.dtype is DType.BOOL else of_nothing
        return filled(stage((), lambda _: cast(value, x.dtype), "identity"), shape)


for _name, _entry in _REDUCTIONS.items():
    _register(_name, *_entry)


@lowering("Log")
def logarithm(node: NodeContext, x: Tensor) -> Tensor:
    """In a log-softmax that is written out, a term of the sum is 1, which would round the small ones away.

    So the logarithm of a sum counts its terms of 1 apart from the others.
    """
    if x not in node.builder.sums:
        return nn.elementwise(functions.log, x, name="log")
    terms, axes, keepdims = node.builder.sums[x]
    ones = _summing(lambda term: cast(term == 1, term.dtype))(terms, axes, keepdims)
    others = _summing(lambda term: if_then_else(term == 1, 0, term))(terms, axes, keepdims)

    def element(ones: Expression, others: Expression) -> Expression:
        return cast(
            if_then_else(ones > 0, functions.log1p(others + (ones - 1)), functions.log(others)), x.dtype
        )

    return nn.elementwise(element, ones, others, name="log")


def _position(find: Callable[..., Tensor], x: Tensor, axis: int, keepdims: bool, last: bool) -> Tensor:
    found = find(nn.slice(x, step=-1, axis=axis) if last else x, axis=axis, keepdims=keepdims)
    return nn.cast(nn.subtract(x.shape[axis] - 1, found) if last else found, DType.INT64)


@lowering("ArgMax")
def argmax(x: Tensor, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False) -> Tensor:
    return _position(nn.argmax, x, axis, keepdims, select_last_index)


@lowering("ArgMin")
def argmin(x: Tensor, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False) -> Tensor:
    return _position(nn.argmin, x, axis, keepdims, select_last_index)


def p_norm(x: Tensor, p: int, axes: Sequence[int]) -> Tensor:
    if p < 1:
        refuse(f"p must be at least 1, but is {p}.")
    reducers = {1: _REDUCTIONS["ReduceL1"][0], 2: _REDUCTIONS["ReduceL2"][0]}
    reducer = reducers.get(p) or _summing(lambda x: abs(x) ** p, lambda total: total ** (1 / p))
    return nn.cast(reducer(x, axes, True), x.dtype)
