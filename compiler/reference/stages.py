"""Evaluating a workload stage by stage, in blocks of bounded size."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ...runtime.errors import ArgumentError
from ...runtime.module.sizes import read_sizes
from ..interface import kernel_for
from ..language.expression import Expression, Index, Operation, nodes, substitute, variables
from ..language.linear import Division, Linear, Variable
from ..language.ordered.nodes import LAST, Previous, Recur, Scan, Scatter, Sort
from ..language.ordered.recurrences import needs
from ..language.tensor import Tensor
from ..language.workload import Workload
from . import ordered
from .arithmetic import Array
from .blocks import Block, blocks, evaluate_block, view
from .products import LONGEST_SUM, contract

# Enough to hide NumPy's overhead, and few enough to stay in cache.
_BLOCK_POINTS = 2**17

_REDUCERS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "all": np.logical_and,
    "any": np.logical_or,
}


def evaluate(workload: Workload, inputs: Sequence[Array], sizes: Mapping[str, int] = {}) -> list[Array]:
    """The workload's outputs. Each float reduction runs in float64 and is rounded once, at its end.

    Sizes are read from the inputs' shapes. `sizes` gives those that cannot be.
    """
    if len(inputs) != len(workload.inputs):
        raise ArgumentError(f"{workload.name} takes {len(workload.inputs)} inputs, not {len(inputs)}.")
    if workload.sizes:
        found = read_sizes(kernel_for(workload), list(map(np.asarray, inputs)), given=sizes)
        workload = workload.at(dict(zip(workload.usual_sizes, found, strict=True)))
    values = dict(zip(workload.inputs, map(np.asarray, inputs), strict=True))
    for tensor, array in values.items():
        if array.shape != tensor.shape or array.dtype != tensor.dtype.numpy:
            raise ArgumentError(f"{tensor} cannot take an array of {array.dtype}{list(array.shape)}.")
    stages = workload.tensors[len(inputs) :]
    last_reader = {source: stage for stage in stages for source in needs(stage)}
    for stage in stages:
        values[stage] = evaluate_stage(stage, values)
        for source in needs(stage):
            if last_reader[source] is stage and source not in workload.outputs:
                del values[source]
    return [values[tensor] for tensor in workload.outputs]


def evaluate_stage(stage: Tensor, sources: Mapping[Tensor, Array]) -> Array:
    """One stage, given the value of each tensor that it `needs`."""
    assert stage.body is not None
    if 0 in stage.shape:
        return np.empty(stage.shape, stage.dtype.numpy)
    with np.errstate(all="ignore"):
        if stage.is_ordered:
            return _ordered(stage, sources)
        if stage.reduction is None:
            return _elementwise(stage.body, stage.axes, sources)
        reducer = _REDUCERS[stage.reduction.kind]
        total = _reduce(stage.body, reducer, stage.axes, stage.reduction.axes, sources)
        if stage.reduction.init is not None:
            init = _elementwise(stage.reduction.init, stage.axes, sources)
            reducer(total, init.astype(total.dtype), out=total)
        return total.astype(stage.dtype.numpy)


def _ordered(stage: Tensor, sources: Mapping[Tensor, Array]) -> Array:
    """A float scan or scatter combines in float64, and rounds once."""
    wide = np.float64 if stage.dtype.is_float else stage.dtype.numpy
    match stage.body:
        case Previous(value=initial):
            # Only the first step's is right, and the recurrence makes the others for itself.
            return _elementwise(initial, stage.axes, sources)
        case Recur():
            return ordered.run_steps(stage, sources, evaluate_stage)
        case Sort(value=term):
            return ordered.sorted_positions(stage, _elementwise(term, stage.term_axes, sources))
        case Scan(value=term, reduction=reduction):
            total = np.full(stage.shape, reduction.identity(stage.dtype).value, wide)
            terms = _elementwise(term, stage.axes, sources).astype(wide)
            ordered.accumulate(stage, _REDUCERS[reduction.kind], total, terms)
        case Scatter(operands=operands):
            assert stage.reduction
            total = _elementwise(stage.expressions[1], stage.axes, sources).astype(wide)
            terms, *place = (_elementwise(each, stage.term_axes, sources) for each in operands)
            combine = None if stage.reduction.kind == LAST else _REDUCERS[stage.reduction.kind]
            ordered.scatter(place, combine, total, terms.astype(wide))
    return total.astype(stage.dtype.numpy)


def _elementwise(body: Expression, axes: Sequence[Variable], sources: Mapping[Tensor, Array]) -> Array:
    result = np.empty([axis.extent for axis in axes], body.dtype.numpy)
    for block in blocks(axes, [axes], _BLOCK_POINTS):
        _region(result, block)[...] = evaluate_block(body, block, sources)
    return result


def _reduce(
    term: Expression,
    reducer: np.ufunc,
    axes: Sequence[Variable],
    reduced: Sequence[Variable],
    sources: Mapping[Tensor, Array],
) -> Array:
    shape = [axis.extent for axis in axes]
    if reducer is np.add and isinstance(term, Operation) and term.name == "multiply":
        term, axes = _with_group_axes(term, axes)
        wide = np.dtype(np.float64 if term.dtype.is_float else np.uint64)
        parts = _product_sums(term.operands, axes, reduced, sources)
    else:
        wide = np.dtype(np.float64) if term.dtype.is_float else term.dtype.numpy
        parts = _partial_results(term, reducer, wide, axes, reduced, sources)
    total = np.empty([axis.extent for axis in axes], wide)
    for block, part in parts:
        region = _region(total, block)
        is_first = all(block[axis].start == 0 for axis in reduced)
        region[...] = part if is_first else reducer(region, part)
    return total.reshape(shape)


def _partial_results(
    term: Expression,
    reducer: np.ufunc,
    wide: np.dtype,
    axes: Sequence[Variable],
    reduced: Sequence[Variable],
    sources: Mapping[Tensor, Array],
) -> Iterator[tuple[Block, Array]]:
    space = [*axes, *reduced]
    for block in blocks(space, [space], _BLOCK_POINTS):
        terms = evaluate_block(term, block, sources).astype(wide)
        every = np.broadcast_to(terms, [len(span) for span in block.values()])
        yield block, reducer.reduce(every, tuple(range(len(axes), len(space))), wide)


def _product_sums(
    factors: Sequence[Expression],
    axes: Sequence[Variable],
    reduced: Sequence[Variable],
    sources: Mapping[Tensor, Array],
) -> Iterator[tuple[Block, Array]]:
    arrays = [axes, *(variables(factor) | set(reduced) for factor in factors)]
    for block in blocks([*axes, *reduced], arrays, LONGEST_SUM):
        left, right = (evaluate_block(factor, block, sources) for factor in factors)
        yield block, contract(left, right, tuple(len(block[axis]) for axis in reduced))


def _with_group_axes(term: Expression, axes: Sequence[Variable]) -> tuple[Expression, list[Variable]]:
    """Split each axis `f` that is read as `f // size`, making a grouped product a batch of plain ones."""
    sizes = {
        axis: atom.divisor
        for node in nodes(term)
        if isinstance(node, Index)
        for atom in node.form.terms
        if isinstance(atom, Division)
        for axis in axes
        if atom.dividend == axis.form and axis.extent % atom.divisor == 0
    }
    split: list[Variable] = []
    forms: dict[Variable, Linear] = {}
    for axis in axes:
        if axis in sizes:
            group, member = Variable("group", axis.extent // sizes[axis]), Variable("member", sizes[axis])
            forms[axis] = group.form * sizes[axis] + member.form
            split += [group, member]
        else:
            split.append(axis)
    return substitute(term, forms) if forms else term, split


def _region(array: Array, block: Block) -> Array:
    """A view of the part of a stage's result that a block contributes to."""
    return view(array, [slice(span.start, span.stop) for span in block.values()][: array.ndim])
