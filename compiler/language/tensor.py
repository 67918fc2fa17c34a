"""Tensors: inputs, and the stages computed from them."""

from __future__ import annotations

import inspect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NoReturn

from ...runtime.dtypes import DType
from ...runtime.errors import DefinitionError
from .. import limits
from ..diagnostics import explain
from .access import check_accesses, may_read_outside
from .checks import checked_text
from .expression import (
    Constant,
    Expression,
    Index,
    Load,
    NonNegative,
    Operand,
    load_at,
    loads,
    nodes,
    rewrite,
    substitute,
    variables,
)
from .functions import isnan, logical_and, logical_or, max_value
from .linear import Extent, Linear, SizeVariable, Variable
from .lookups import Lookup
from .operations import index, select
from .ordered.checks import checked_order, enough_terms, refuse_as_operand
from .ordered.nodes import Ordered, Recur, Scatter, Sort
from .ordered.recurrences import checked_recurrence
from .points import paths_to
from .promotion import as_dtype, as_expression, cast, constant
from .reductions import Reduce, Reduction, position, reductions_in
from .sizes import capacity, checked_extent, extent_form, is_size, is_sized, sizes_in
from .softmax_exp import mark_non_positive_exp
from .widths import check_widths

_unnamed = itertools.count(1)


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """An input if it has no `body`. Otherwise element `axes` is `body`, or the `reduction` of it."""

    name: str
    shape: tuple[Extent, ...]
    dtype: DType
    constant: bool = False
    axes: tuple[Variable, ...] = ()
    body: Expression | None = None
    reduction: Reduction | None = None
    #: Forms of sizes that must be at least 0 in every call, or a load would leave its tensor.
    requirements: tuple[Linear, ...] = ()

    def __getitem__(self, given: Operand | tuple[Operand, ...]) -> Expression:
        indices = given if isinstance(given, tuple) else (given,)
        if len(indices) != len(self.shape):
            cause = f"{self} takes {len(self.shape)} indices, not {len(indices)}."
            raise DefinitionError(explain(cause))
        return Load(self, tuple(self._index(as_expression(each)) for each in indices))

    def _index(self, value: Expression) -> Expression:
        if not value.dtype.is_integer:
            cause = f"an index of {self.name} must be an integer, but {value} is {value.dtype}."
            raise DefinitionError(explain(cause, 'Use // in place of /, or kf.cast(x, "int32").'))
        return index(Linear.of(value.value)) if isinstance(value, Constant) else value

    def astype(self, dtype: Any) -> Tensor:
        """A stage that holds this tensor's elements, converted as by `kf.cast`."""
        wanted = as_dtype(dtype)
        return compute(self.shape, lambda *index: cast(self[index], wanted), f"{self.name}_{wanted}")

    def __iter__(self) -> NoReturn:
        # Without this, Python would iterate by indexing for ever.
        raise DefinitionError(
            explain(f"tensor {self.name} is not a sequence.", "Index it, or put it in a list.")
        )

    @property
    def expressions(self) -> tuple[Expression, ...]:
        """The body and the reduction's init, leaving out those that it lacks."""
        parts = (self.body, self.reduction.init if self.reduction else None)
        return tuple(part for part in parts if part is not None)

    @cached_property
    def loads(self) -> tuple[Load, ...]:
        return tuple(loads(*self.expressions))

    @cached_property
    def sources(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(load.tensor for load in self.loads))

    @property
    def reduce_axes(self) -> tuple[Variable, ...]:
        return self.reduction.axes if self.reduction else ()

    @cached_property
    def capacity(self) -> tuple[int, ...]:
        """The shape, with each size at its most."""
        return tuple(map(capacity, self.shape))

    @cached_property
    def sizes(self) -> tuple[SizeVariable, ...]:
        """The sizes in its extents, and then those in its expressions."""
        extents = (*self.shape, *(axis.extent for axis in self.reduce_axes))
        forms = [node.form for node in nodes(*self.expressions) if isinstance(node, Index | NonNegative)]
        return sizes_in(*map(extent_form, filter(is_sized, extents)), *forms)

    @property
    def term_axes(self) -> tuple[Variable, ...]:
        """The axes over which the body is evaluated. A scatter or a sort takes each term only once."""
        placed = self.body.dimensions(self.axes) if isinstance(self.body, Scatter | Sort) else []
        return (*(axis for number, axis in enumerate(self.axes) if number not in placed), *self.reduce_axes)

    @property
    def is_ordered(self) -> bool:
        """Whether it is a scan, a recurrence or its carry, a scatter or a sort."""
        return isinstance(self.body, Ordered)

    def __repr__(self) -> str:
        return f"<tensor {self.name}: {self.dtype}{list(self.shape)}>"


def placeholder(
    shape: Extent | Sequence[Extent],
    dtype: Any = "float32",
    name: str | None = None,
    *,
    constant: bool = False,
) -> Tensor:
    """An input. A `constant` one is a weight: whatever depends on it alone can be prepared once."""
    name = checked_name(name, "input")
    tensor = _sized(Tensor(name, checked_shape(shape, name), as_dtype(dtype), bool(constant)))
    if constant and tensor.sizes:
        cause = f"{tensor} cannot be constant, because its shape changes from call to call."
        raise DefinitionError(explain(cause, "Give it a fixed shape, or leave out constant=True."))
    return tensor


def compute(
    shape: Extent | Sequence[Extent], function: Callable[..., Operand], name: str | None = None
) -> Tensor:
    """A tensor whose element at each index is `function(*index)`."""
    name = checked_name(name, "compute")
    extents = checked_shape(shape, name)
    axes = tuple(map(Variable, _axis_names(function, len(extents), name), extents))
    body = as_expression(function(*(Index(axis.form) for axis in axes)))
    stages = _ReductionStages(name)
    if isinstance(body, Reduce):
        return _define_reduction(name, axes, stages.without_inner(body, axes))
    return define(name, axes, stages.replace_in(cast(body, body.dtype), axes))


class _ReductionStages:
    """Gives each reduction inside an expression a stage of its own, and loads its result from there.

    That stage has only the axes on which the result depends, so a row's maximum is computed once for the row.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._kinds: Counter[str] = Counter()
        self._loads: dict[Reduce, Expression] = {}

    def replace_in(self, root: Expression, scope: tuple[Variable, ...]) -> Expression:
        """`scope` is the stage's axes, and then those of the reductions around `root`."""
        check_widths(root)
        if not (found := reductions_in(root)):
            return root
        loaded = {id(each): self._load(_guarded(each, root), scope) for each in found}
        return rewrite(root, lambda node: loaded.get(id(node), node))

    def without_inner(self, reduce: Reduce, scope: tuple[Variable, ...]) -> Reduce:
        term = self.replace_in(reduce.term, scope + tuple(axis.variable for axis in reduce.axes))
        init = None if reduce.init is None else self.replace_in(reduce.init, scope)
        return replace(reduce, term=term, init=init)

    def _load(self, given: Reduce, scope: tuple[Variable, ...]) -> Expression:
        if isinstance(given.term, Ordered):
            refuse_as_operand(self._name, given.term)
        if given not in self._loads:
            reduce = self.without_inner(given, scope)
            used = variables(*reduce.parts) - {axis.variable for axis in reduce.axes}
            own = {axis: Variable(axis.name, axis.extent) for axis in scope if axis in used}
            renamed = {old: new.form for old, new in own.items()}
            term, *init = (substitute(part, renamed) for part in reduce.parts)
            self._kinds[reduce.kind] += 1
            number = self._kinds[reduce.kind]
            name = f"{self._name}_{reduce.kind}{number if number > 1 else ''}"
            checked_shape([axis.extent for axis in own], name)
            reduce = replace(reduce, term=term, init=init[0] if init else None)
            stage = _define_reduction(name, tuple(own.values()), reduce)
            self._loads[given] = load_at(stage, [axis.form for axis in own])
        return self._loads[given]


def _guarded(reduce: Reduce, root: Expression) -> Reduce:
    """A reduction that takes along the conditions around it in `root`, if its loads may rely on them."""
    if not any(may_read_outside(part) for each in reduce.with_inner for part in each.parts):
        return reduce
    ways = []
    for _, path in paths_to(root, {id(reduce)}):
        tests = [test if outcome else ~test for test, outcome in path if not reductions_in(test)]
        ways.append(logical_and(True, *tests))
    term, *init = (select(logical_or(*ways), part, constant(0, part.dtype)) for part in reduce.parts)
    return replace(reduce, term=term, init=init[0] if init else None)


def _define_reduction(name: str, axes: tuple[Variable, ...], reduce: Reduce) -> Tensor:
    if reduce.kind in ("argmin", "argmax"):
        return _define_position(name, axes, reduce)
    reduced = tuple(axis.variable for axis in reduce.axes)
    return define(name, axes, reduce.term, Reduction(reduce.kind, reduced, reduce.init))


def define(
    name: str, axes: tuple[Variable, ...], body: Expression, reduction: Reduction | None = None
) -> Tensor:
    """Check a stage's definition, and make its tensor."""
    body = checked_order(name, axes, body, reduction)
    body, needs = _checked(body, name, axes + (reduction.axes if reduction else ()))
    if reduction and reduction.init is not None:
        init, more = _checked(reduction.init, name, axes)
        reduction, needs = Reduction(reduction.kind, reduction.axes, init), needs + more
    if reduction and isinstance(body, Sort):
        needs += enough_terms(name, axes, body, reduction)
    shape = tuple(axis.extent for axis in axes)
    stage = _sized(Tensor(name, shape, body.dtype, False, axes, body, reduction, needs))
    return checked_recurrence(stage) if isinstance(body, Recur) else stage


def _define_position(name: str, axes: tuple[Variable, ...], reduce: Reduce) -> Tensor:
    """Define argmin or argmax as two plain reductions: the best value, then the first position that has it.

    Every schedule that is legal for a min is then legal here, and ties cannot depend on the loop order.
    """
    reduced = tuple(axis.variable for axis in reduce.axes)
    own = tuple(Variable(axis.name, axis.extent) for axis in axes)
    renamed = {old: new.form for old, new in zip(axes, own, strict=True)}
    init = None if reduce.init is None else substitute(reduce.init, renamed)
    extreme = Reduction(reduce.kind.removeprefix("arg"), reduced, init)
    best = define(f"{name}_{extreme.kind}", own, substitute(reduce.term, renamed), extreme)
    value = best[tuple(Index(axis.form) for axis in axes)]
    place = position(reduce.axes)
    nowhere = max_value(place.dtype)
    unbeaten = (
        None if reduce.init is None else select((reduce.init == value) | isnan(reduce.init), -1, nowhere)
    )
    body = select((reduce.term == value) | isnan(reduce.term), place, nowhere)
    return define(name, axes, body, Reduction("min", reduced, unbeaten))


def _checked(
    expression: Expression, name: str, axes: tuple[Variable, ...]
) -> tuple[Expression, tuple[Linear, ...]]:
    """The expression with its loads settled, and what they require of the sizes."""
    if len(nodes(expression)) > limits.EXPRESSION_NODES:
        raise limits.LimitError(explain(f"stage {name} has more than {limits.EXPRESSION_NODES} operations."))
    if strays := sorted(
        variable.name for variable in variables(expression) - set(axes) if not is_size(variable)
    ):
        cause = f"stage {name} uses axis {strays[0]} where it is neither its own index nor reduced over."
        raise DefinitionError(
            explain(cause, "A reduction axis may only appear in the term of its reduction.")
        )
    settled, requirements = check_accesses(expression, name, axes)
    if any(isinstance(node, Lookup) for node in nodes(expression)):
        _, requirements = check_accesses(rewrite(expression, _as_load), name, axes)
    return mark_non_positive_exp(settled), requirements


def _as_load(node: Expression) -> Expression:
    """A table's indices are checked as a tensor's are."""
    if not isinstance(node, Lookup):
        return node
    return Load(Tensor(node.literals.name, node.literals.shape, node.dtype), node.operands)


def producers_first(roots: Iterable[Tensor]) -> list[Tensor]:
    """The roots and all that they read, in depth-first postorder, which keeps lifetimes short."""
    order: dict[Tensor, None] = {}
    stack = [(tensor, False) for tensor in reversed(list(roots))]
    while stack:
        tensor, sources_done = stack.pop()
        if sources_done:
            order[tensor] = None
        elif tensor not in order:
            stack += [(tensor, True), *((source, False) for source in reversed(tensor.sources))]
    return list(order)


def checked_name(name: str | None, default: str) -> str:
    return f"{default}{next(_unnamed)}" if name is None else checked_text(name, "a tensor's name")


def checked_shape(shape: Extent | Sequence[Extent], name: str) -> tuple[Extent, ...]:
    given = shape if isinstance(shape, tuple | list) else (shape,)
    if len(given) > limits.RANK:
        raise DefinitionError(explain(f"{name} has {len(given)} dimensions; the limit is {limits.RANK}."))
    extents = tuple(checked_extent(extent, f"each extent of {name}") for extent in given)
    if min(map(capacity, extents), default=1) < 1:
        raise DefinitionError(explain(f"{name} has shape {extents}, but each extent must be at least 1."))
    return extents


def _sized(tensor: Tensor) -> Tensor:
    if math.prod(tensor.capacity) * tensor.dtype.bytes > limits.TENSOR_BYTES:
        raise DefinitionError(
            explain(f"{tensor} is past the limit of {limits.TENSOR_BYTES >> 30} GiB a tensor.")
        )
    return tensor


def _axis_names(function: Callable[..., Operand], rank: int, name: str) -> list[str]:
    try:
        signature = inspect.signature(function)
        bound = signature.bind(*range(rank))
    except TypeError:
        cause = f"{name} has {rank} dimensions, so it needs a function of {rank} indices."
        raise DefinitionError(explain(cause)) from None
    named = [key for key, value in bound.arguments.items() if isinstance(value, int)]
    return named + [f"i{dimension}" for dimension in range(len(named), rank)]
