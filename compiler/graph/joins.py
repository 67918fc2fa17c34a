"""Concatenating without a copy: each piece is written straight into its place in the whole.

A piece that is not the outermost part of the whole then has gaps between its rows. The kernels that write and
read it are tuned as if it had none, and are lowered with the whole's strides. The extents before
the joined dimension may be run-time sizes. From it on they are fixed, so that a piece's place is too.
"""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from ..language.expression import Expression, Load, NonNegative, Operation
from ..language.linear import Variable
from ..language.sizes import is_sized
from ..language.tensor import Tensor
from .graph import Graph
from .structure import gathered


@dataclass(frozen=True)
class Place:
    """Where a tensor lies in a larger one, from which it differs in one dimension."""

    whole: Tensor
    dimension: int
    start: int

    @property
    def offset(self) -> int:
        """In bytes."""
        return self.start * math.prod(self.whole.shape[self.dimension + 1 :]) * self.whole.dtype.bytes

    @property
    def inner_extents(self) -> tuple[int, ...]:
        """The whole's, from the joined dimension on."""
        return self.whole.shape[self.dimension :]


@dataclass(frozen=True)
class Joins:
    #: The concatenations that need no kernel.
    wholes: frozenset[Tensor]
    places: Mapping[Tensor, Place]

    @cached_property
    def with_gaps(self) -> frozenset[Tensor]:
        return frozenset(piece for piece, place in self.places.items() if place.dimension)


def find_joins(
    graph: Graph, aliases: Container[Tensor], written_whole: Container[Tensor], alignment: int
) -> Joins:
    """Those in `written_whole` stay copies. Each piece must start at a multiple of `alignment` bytes."""
    fixed = {*graph.results, *gathered(graph), *graph.steps}

    def can_move(tensor: Tensor) -> bool:
        around = (tensor, *graph.readers[tensor])
        is_plain = not any(each in aliases or each.is_ordered or each in graph.steps for each in around)
        return tensor.body is not None and tensor not in fixed and is_plain

    wholes: set[Tensor] = set()
    places: dict[Tensor, Place] = {}
    # An earlier concatenation may be a part of a later one: as a piece, or as a run of its pieces.
    for stage in reversed(graph.stages):
        if stage in graph.steps or stage in written_whole or not (pieces := _pieces(stage)):
            continue
        first = next(iter(pieces))
        dimension = pieces[first].dimension
        own = places.get(stage) or places.get(first) or Place(stage, dimension, 0)
        wanted = {piece: replace(own, start=own.start + place.start) for piece, place in pieces.items()}
        if own.whole is not stage:
            wanted[stage] = own
        # A run of another's pieces may take no room that is not theirs.
        is_run = first in places and stage not in places
        fits = all(
            can_move(each) and places.get(each, None if is_run and each is not stage else place) == place
            for each, place in wanted.items()
        )
        is_aligned = not any(place.offset % alignment for place in wanted.values())
        if fits and own.dimension == dimension and is_aligned:
            wholes.add(stage)
            places |= wanted
    return Joins(frozenset(wholes), places)


def _pieces(stage: Tensor) -> dict[Tensor, Place]:
    """If the stage is a concatenation of distinct tensors, where each lies in it."""
    match stage.body:
        case Operation(name="select", operands=(NonNegative(form=form), *_)) if len(form.variables) == 1:
            (axis,) = form.variables
        case _:
            return {}
    if stage.reduction or axis not in stage.axes:
        return {}
    dimension, pieces, start = stage.axes.index(axis), {}, 0
    if is_sized(*stage.shape[dimension:]):
        return {}
    while start < axis.extent:
        load = _chosen(stage.body, axis, start, start)
        if not isinstance(load, Load) or load.tensor in pieces or len(load.forms) != len(stage.axes):
            return {}
        if is_sized(length := load.tensor.shape[dimension]):
            return {}
        forms = tuple(each.form - start * (each is axis) for each in stage.axes)
        shape = tuple(length if each is axis else each.extent for each in stage.axes)
        is_unbroken = _chosen(stage.body, axis, start, start + length - 1) is load
        if (load.forms, load.tensor.shape) != (forms, shape) or not is_unbroken:
            return {}
        pieces[load.tensor], start = Place(stage, dimension, start), start + length
    return pieces if start == axis.extent else {}


def _chosen(value: Expression, axis: Variable, first: int, last: int) -> Expression:
    """What a tree of comparisons of one axis selects at every position from the first to the last."""
    while isinstance(value, Operation) and value.name == "select":
        test, then, otherwise = value.operands
        if not isinstance(test, NonNegative) or test.form.terms.keys() != {axis}:
            break
        at_first, at_last = (test.form.evaluate({axis: position}) >= 0 for position in (first, last))
        if at_first != at_last:
            break
        value = then if at_first else otherwise
    return value
