"""The primitive that makes any sum of products a plain matrix product, for a GPU's tensor cores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...analysis.matrices import MatrixProduct, find_matrix_product
from ...language.expression import Expression, Index, Load, Operation, load_at, loads, substitute
from ...language.linear import Extent, Linear, Variable, row_major, within
from ...language.reductions import Reduction
from ...language.sizes import capacity, is_size, is_sized
from ...language.tensor import Tensor
from ...stages.refusal import checked_count, refuse
from ...stages.stage import Loop, Stage
from ..instruction import instruction
from .adding import add_stage, fresh, redefine, rewritable, zero_unless

if TYPE_CHECKING:
    from ..schedule import Schedule

_VECTOR_BYTES = 16


@instruction
def flatten_product(
    schedule: Schedule, loop: Loop, tile: Sequence[int] = (1, 1, 1)
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Make a sum of products a matrix product, whose terms run along a reduction loop first.

        C[f, y] = sum(X[c, y + r] * W[f, c, r])   ->   W_packed[f, r, c]    X_packed[y, c]
                                                       W_matrix[row, k]     X_matrix[column, k]
                                                       C_matrix[row, column] = sum(W_matrix * X_matrix)
                                                       C[f, y] = C_matrix[f, y]

    Returns the product, the two matrices and the two packed copies, those of the rows first. A copy has the
    loop's axis last, filled up with zeros to 16 bytes; inline it if the operand already lies so. The matrices
    are filled up with zeros to multiples of `tile`, which is (rows, columns, terms). Attached to the product,
    they make a convolution an implicit matrix product. Axes that index both factors come first, as a batch.
    """
    old = rewritable(schedule, schedule._owner(loop), "flatten_product")
    if (found := find_matrix_product(old.op)) is None:
        refuse(
            f"cannot flatten stage {old.name}: it is no matrix product of half floats, TF32 or bytes.",
            "Each factor must be made from one load, with an axis that the other lacks.",
        )
    inner = dict(zip(old.roots, old.op.axes + old.op.reduce_axes, strict=True)).get(loop)
    if inner not in found.terms:
        refuse(
            f"cannot flatten along {loop}.", "Name one of the reduction's own loops, of several iterations."
        )
    if is_sized(inner.extent) and len(found.terms) > 1:
        refuse(
            f"cannot flatten along {loop}: its extent is a size.", "Name another of the reduction's loops."
        )
    if not isinstance(tile, tuple) or len(tile) != 3:
        refuse(f"{tile!r:.80} is not a tile for stage {old.name}.", "Give (rows, columns, terms).")
    height, width, depth = (checked_count(each, "each side of a tile") for each in tile)

    padded = Variable(inner.name, _rounded_up(inner.extent, _VECTOR_BYTES // found.left.dtype.bytes))
    terms = (*(axis for axis in found.terms if axis is not inner), padded)
    row = Variable("row", _rounded_up(math.prod(axis.capacity for axis in found.rows), height))
    column = Variable("column", _rounded_up(math.prod(axis.capacity for axis in found.columns), width))
    k = Variable("k", _rounded_up(math.prod(axis.extent for axis in terms), depth))

    copies, matrices = [], {}
    for factor, axes, own in ((found.left, found.rows, row), (found.right, found.columns, column)):
        element = _packed(schedule, old, found, factor, inner, padded)
        copies.append(element.tensor)
        name = f"{schedule.stage(next(loads(factor)).tensor).name}_matrix"
        matrices[id(factor)] = _matrix(schedule, old, name, element, found.batch, {own: axes, k: terms})
    batch = fresh(found.batch)
    term = substitute(
        _replaced(found.term, matrices),
        {axis: new.form for axis, new in zip(found.batch, batch, strict=True)},
    )
    total = Reduction("sum", (k,))
    product = add_stage(
        schedule, f"{old.name}_matrix", (*batch, row, column), term, total, before=old, like=old
    )

    place = [*(axis.form for axis in found.batch), _joined(found.rows), _joined(found.columns)]
    values: dict[Variable, Linear] = {}
    for axis, (group, member) in found.groups.items():
        values |= {group: axis.form // member.extent, member: axis.form % member.extent}
    result: Expression = load_at(product, [form.substitute(values) for form in place])
    for init in old.op.expressions[1:]:
        result = Operation("add", (init, result), result.dtype)
    redefine(schedule, schedule.stage(old), result, None)
    left, right = (load.tensor for load in matrices.values())
    return product, left, right, copies[0], copies[1]


def _packed(
    schedule: Schedule,
    old: Stage,
    found: MatrixProduct,
    factor: Expression,
    inner: Variable,
    padded: Variable,
) -> Load:
    """The factor as an element of a new copy, which `padded` indexes last.

    The copy is indexed by the product's axes, except along a window, where that would repeat elements.
    """
    (load,) = loads(factor)
    tested = {inner, *(each for form in found.conditions for each in form.variables)}
    order = [*found.batch, *found.rows, *found.columns, *found.terms]
    places: dict[Variable, Linear] = {}
    indices = []
    for form, extent in zip(load.forms, load.tensor.shape, strict=True):
        assert form is not None
        used = [axis for axis in order if axis in form.variables]
        if tested.isdisjoint(used) and math.prod(axis.capacity for axis in used) > capacity(extent):
            places[whole := Variable(used[0].name, extent)] = form
            indices.append(whole.form)
        else:
            places |= {axis: axis.form for axis in used}
            indices.append(form)
    places |= {axis: axis.form for axis in order if axis in tested and not is_size(axis)}
    del places[inner]
    places[padded] = padded.form
    axes = fresh(list(places))
    values = {axis: new.form for axis, new in zip(places, axes, strict=True)} | {inner: axes[-1].form}
    source = Load(load.tensor, tuple(map(Index, indices)), load.conditional)
    body = substitute(_replaced(factor, {id(load): source}), values)
    inside = [*(form.substitute(values) for form in found.conditions), *within(axes[-1].form, inner.extent)]
    name = f"{schedule.stage(load.tensor).name}_packed"
    copy = add_stage(schedule, name, axes, zero_unless(inside, body), before=old, like=old)
    return load_at(copy, list(places.values()))


def _matrix(
    schedule: Schedule,
    old: Stage,
    name: str,
    element: Load,
    batch: Sequence[Variable],
    parts: dict[Variable, Sequence[Variable]],
) -> Load:
    """The same element of a new stage, in which each key of `parts` counts through its axes."""
    outer = [*(axis for axis in batch if axis in element.variables), *parts]
    axes = dict(zip(outer, fresh(outer), strict=True))
    values, inside = {axis: new.form for axis, new in axes.items()}, list[Linear]()
    for whole, (first, *others) in parts.items():
        rest = axes[whole].form
        inside += within(rest, first.extent * math.prod(axis.extent for axis in others))
        for axis in reversed(others):
            values[axis], rest = rest % axis.extent, rest // axis.extent
        values[first] = rest
    body = zero_unless(inside, substitute(element, values))
    matrix = add_stage(schedule, name, tuple(axes.values()), body, before=old, like=old)
    return load_at(matrix, [axis.form for axis in outer])


def _replaced(root: Expression, new: dict[int, Load]) -> Expression:
    """The expression with some nodes, given by their ids, replaced. None of them lies within another."""
    if id(root) in new:
        return new[id(root)]
    return (
        root.with_operands(tuple(_replaced(each, new) for each in root.operands)) if root.operands else root
    )


def _joined(axes: Sequence[Variable]) -> Linear:
    return row_major((axis.form for axis in axes), (axis.capacity for axis in axes))


def _rounded_up(extent: Extent, multiple: int) -> Extent:
    return (extent + (multiple - 1)) // multiple * multiple
