"""Definitions with their sizes replaced: by numbers, or by other sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...runtime.dtypes import DType
from .expression import Constant, Expression, Index, Load, NonNegative, Operation, non_negative, rewrite
from .functions import maximum, minimum
from .linear import Extent, Linear, Variable
from .operations import index_arithmetic
from .points import is_static
from .promotion import cast, constant
from .sizes import Size, extent_form, extent_of, with_sizes
from .tensor import Tensor, define


def specialize(tensors: Sequence[Tensor], values: Mapping[str, Extent]) -> dict[Tensor, Tensor]:
    """A copy of each tensor, given after those that it reads. A size that `values` does not name stays.

    An extent that comes to 0 gives an empty tensor or reduction. That can be evaluated, but not scheduled.
    """
    copies: dict[Tensor, Tensor] = {}
    for tensor in tensors:
        sizes: dict[Variable, Linear] = {
            size: extent_form(values[size.name]) for size in tensor.sizes if size.name in values
        }
        if sizes or any(copies[source] is not source for source in tensor.sources):
            copies[tensor] = _copy(tensor, sizes, copies)
        else:
            copies[tensor] = tensor
    return copies


def _copy(tensor: Tensor, values: dict[Variable, Linear], copies: Mapping[Tensor, Tensor]) -> Tensor:
    def resized(extent: Extent) -> Extent:
        new = extent_of(with_sizes(extent_form(extent), values))
        return new if isinstance(new, Size) else max(new, 0)

    if tensor.body is None:
        return replace(tensor, shape=tuple(map(resized, tensor.shape)))
    axes, reduced = (
        tuple(Variable(axis.name, resized(axis.extent)) for axis in group)
        for group in (tensor.axes, tensor.reduce_axes)
    )
    values |= {
        old: new.form for old, new in zip(tensor.axes + tensor.reduce_axes, axes + reduced, strict=True)
    }
    gathered = {
        (load.tensor, dimension)
        for load in tensor.loads
        for dimension, index in enumerate(load.operands)
        if not is_static(index)
    }

    def changed(node: Expression) -> Expression:
        if isinstance(node, Load):
            # An index that depends on data is clamped. At some sizes it no longer does, and must stay so.
            indices = (
                _clamped(index, copies[node.tensor].shape[dimension])
                if (node.tensor, dimension) in gathered and is_static(index)
                else index
                for dimension, index in enumerate(node.operands)
            )
            node = Load(node.tensor, tuple(indices))
        return _changed(node, values, copies)

    body, *init = (rewrite(part, changed) for part in tensor.expressions)
    reduction = tensor.reduction and replace(tensor.reduction, axes=reduced, init=init[0] if init else None)
    if any(axis.extent == 0 for axis in axes):
        body, reduction = constant(0, tensor.dtype), None
    elif reduction and any(axis.extent == 0 for axis in reduced):
        body, reduction = init[0] if init else reduction.identity(tensor.dtype), None
    return define(tensor.name, axes, body, reduction)


def _clamped(index: Expression, extent: Extent) -> Expression:
    last = extent_form(extent) - 1
    if isinstance(index, Index) and index.form.low >= 0 and (last - index.form).low >= 0:
        return index
    return maximum(minimum(cast(index, DType.INT64), Index(last)), 0)


def _changed(node: Expression, values: dict[Variable, Linear], copies: Mapping[Tensor, Tensor]) -> Expression:
    match node:
        case Index():
            return Index(with_sizes(node.form, values), node.dtype)
        case NonNegative():
            return non_negative(with_sizes(node.form, values))
        case Load() if 0 in copies[node.tensor].shape:
            return constant(0, node.dtype)
        case Load():
            operands = (
                Index(Linear.of(int(each))) if isinstance(each, Constant) else each for each in node.operands
            )
            return Load(copies[node.tensor], tuple(operands))
        case Operation(name="cast", operands=(Index(form=form),)) if not form.terms:
            return cast(Constant(form.constant, DType.INT64), node.dtype)
        case Operation():
            # With a size fixed, `i // n` and the like become linear.
            linear = index_arithmetic(node.name, list(node.operands))
            return linear if linear is not None and linear.dtype is node.dtype else node
    return node
