"""What kind of stage a stage is, judged by its index expressions alone."""

import math
from collections.abc import Iterable, Sequence

from ..language.expression import Load, Operation
from ..language.linear import Division, Linear, Variable, row_major
from ..language.sizes import is_sized
from ..language.tensor import Tensor
from .graph import Graph

#: An innermost axis that is shorter than this leaves most lanes of a vector empty.
FEWEST_FEATURES = 8


def size(tensor: Tensor) -> int:
    """The most elements that it can have."""
    return math.prod(tensor.capacity)


def iterations(stage: Tensor) -> int:
    return size(stage) * math.prod(axis.capacity for axis in stage.reduce_axes)


def divisions(forms: Iterable[Linear | None]) -> list[Division]:
    """Every quotient and remainder in the forms, inner ones first."""
    atoms = [atom for form in forms if form for atom in form.terms if isinstance(atom, Division)]
    return divisions(atom.dividend for atom in atoms) + atoms if atoms else []


def wraps_around(load: Load) -> bool:
    """Whether an index takes a remainder, as it does where a reshape merges axes."""
    return any(division.remainder for division in divisions(load.forms))


def flat_offset(load: Load) -> Linear | None:
    """The position of the element in its tensor's memory, if that is an affine function of the axes.

    It takes each size at its capacity. What follows from it holds in every call only if `keeps_sized_axes`.
    """
    forms = [form for form in load.forms if form is not None]
    if load.conditional or len(forms) < len(load.forms) or divisions(forms):
        return None
    return row_major(forms, load.tensor.capacity)


def dense_offset(axes: Iterable[Variable]) -> Linear:
    listed = list(axes)
    return row_major((axis.form for axis in listed), (axis.capacity for axis in listed))


def keeps_sized_axes(load: Load, axes: Sequence[Variable]) -> bool:
    """Whether the sized axes and the tensor's sized dimensions pair up, in order and from end to end."""
    dimensions = [pair for pair in zip(load.forms, load.tensor.shape, strict=True) if is_sized(pair[1])]
    return dimensions == [(axis.form, axis.extent) for axis in axes if is_sized(axis.extent)]


def viewed(stage: Tensor) -> Load | None:
    """The load, if the stage is a view: a reshape, transpose, slice or broadcast."""
    load = stage.body
    if isinstance(load, Load) and not (stage.reduction or load.conditional or None in load.forms):
        return load
    return None


def gathered(graph: Graph) -> set[Tensor]:
    """The tensors that are read at an index which depends on data, and so must be stored."""
    return {load.tensor for stage in graph.stages for load in stage.loads if None in load.forms}


def is_statistic(stage: Tensor) -> bool:
    """Whether a stage reduces rows and reads no element twice, as the maximum in a softmax does."""
    reduced = frozenset(stage.reduce_axes)
    terms = [load for load in stage.loads if not reduced.isdisjoint(load.variables)]
    return (
        bool(reduced)
        and not stage.is_ordered
        and iterations(stage) <= max((size(load.tensor) for load in terms), default=0)
        and (not is_product(stage) or all(load.variables.issuperset(stage.axes) for load in terms))
    )


def is_heavy(stage: Tensor) -> bool:
    """Whether a stage is a reduction that reuses its operands: a matrix product, a convolution or a pool."""
    return stage.reduction is not None and not stage.is_ordered and not is_statistic(stage)


def is_product(stage: Tensor) -> bool:
    """Whether a stage is a sum of products."""
    is_sum = stage.reduction is not None and stage.reduction.kind == "sum"
    return is_sum and isinstance(stage.body, Operation) and stage.body.name == "multiply"


def weight_loads(graph: Graph, stage: Tensor) -> list[Load]:
    """The loads of weights that a reduction steps through."""
    reduced = frozenset(stage.reduce_axes)
    return [load for load in stage.loads if load.tensor in graph.weights and reduced & load.variables]
