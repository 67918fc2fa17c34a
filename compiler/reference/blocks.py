"""Evaluating an expression at every point of a block of its stage's index space."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..language.expression import Constant, Expression, Index, Load, NonNegative, Operation, nodes
from ..language.linear import Variable
from ..language.lookups import Lookup
from ..language.tensor import Tensor
from .arithmetic import Array, apply

#: The values that each axis takes. Arrays have a dimension for each axis, of size 1 where they ignore it.
Block = dict[Variable, range]


def blocks(axes: Sequence[Variable], arrays: Sequence[Collection[Variable]], limit: int) -> Iterator[Block]:
    """Cover the space, so that none of `arrays`, each given by its axes, has over `limit` elements."""
    steps = {axis: axis.extent for axis in axes}
    for spanned in arrays:
        while math.prod(steps[axis] for axis in spanned) > limit:
            longest = max((axis for axis in axes if axis in spanned), key=lambda axis: steps[axis])
            steps[longest] = -(-steps[longest] // 2)
    for starts in itertools.product(*(range(0, axis.extent, steps[axis]) for axis in axes)):
        yield {
            axis: range(start, min(start + steps[axis], axis.extent))
            for axis, start in zip(axes, starts, strict=True)
        }


def evaluate_block(root: Expression, block: Block, tensors: Mapping[Tensor, Array]) -> Array:
    points = dict(
        zip(block, np.ix_(*(np.arange(span.start, span.stop) for span in block.values())), strict=True)
    )
    order = nodes(root)
    uses = Counter(id(operand) for node in order for operand in node.operands)
    values: dict[int, Array] = {}
    for node in order:
        operands = [values[id(operand)] for operand in node.operands]
        match node:
            case Constant():
                value = np.array(node.value, node.dtype.numpy)
            case Index():
                value = np.asarray(node.form.evaluate(points)).astype(node.dtype.numpy)
            case NonNegative():
                value = np.asarray(node.form.evaluate(points) >= 0)
            case Load():
                value = _load(node, operands, block, tensors[node.tensor])
            case Lookup():
                value = node.literals.at(operands)
            case Operation():
                value = apply(node.name, operands, node.dtype)
        values[id(node)] = value if value.ndim else value.reshape((1,) * len(block))
        for operand in node.operands:
            uses[id(operand)] -= 1
            if not uses[id(operand)]:
                del values[id(operand)]
    return values[id(root)]


def _load(load: Load, indices: list[Array], block: Block, source: Array) -> Array:
    forms = [form for form in load.forms if form and all(atom in block for atom in form.terms)]
    inside = all(form.low >= 0 and form.high < size for form, size in zip(forms, source.shape, strict=False))
    if len(forms) < source.ndim or not inside:
        # A gather is clamped by definition. Any other index that leaves its tensor is not selected.
        clamped = [
            np.clip(index.astype(np.float64), 0, size - 1).astype(np.intp)
            for index, size in zip(indices, source.shape, strict=True)
        ]
        return np.asarray(source[tuple(clamped)])
    corner = view(source, [slice(index.item(0), None) for index in indices])
    strides = [
        sum(form.terms.get(axis, 0) * stride for form, stride in zip(forms, source.strides, strict=True))
        for axis in block
    ]
    shape = [len(span) if stride else 1 for span, stride in zip(block.values(), strides, strict=True)]
    # The array interface, which as_strided goes through, cannot name bfloat16.
    return as_strided(corner.view(f"u{source.itemsize}"), shape, strides, writeable=False).view(source.dtype)


def view(array: Array, slices: Sequence[slice]) -> Array:
    """Part of an array, as a view even if it has no dimensions."""
    return array[tuple(slices)] if slices else array
