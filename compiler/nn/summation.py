"""Sums that stay accurate however long they are, and whatever their schedule.

A float32 total that has grown large drops the low bits of each new term: at 2**24, adding 1 changes nothing.
A schedule may add a stage's terms in any order, but cannot merge two stages. So a long sum is defined as
partial sums over blocks of terms, and then the sum of those.
"""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from ...runtime.dtypes import DType
from ..language import reductions
from ..language.expression import Expression
from ..language.functions import cast, if_then_else
from ..language.linear import Extent
from ..language.reductions import reduce_axis
from ..language.sizes import capacity, is_sized
from ..language.tensor import Tensor
from .precision import working_dtype
from .stages import Indices, stage

#: A term of a sum, given the indices of the result and those that are summed over.
Term = Callable[[Indices, Indices], Expression]

#: The most terms that one stage adds up.
LONGEST_SUM = 2**14
#: The same for matrix products and convolutions. It lies above the layers of real networks, which are tiled
#: best as one reduction.
LONGEST_CONTRACTION = 2**16

_in_blocks = contextvars.ContextVar("in_blocks", default=True)


@contextlib.contextmanager
def single_stage_sums() -> Iterator[None]:
    """Keep every sum in one stage. kf.ops does, since stored records are found by its structural hashes."""
    token = _in_blocks.set(False)
    try:
        yield
    finally:
        _in_blocks.reset(token)


def summed(
    shape: Sequence[Extent],
    over: Mapping[str, Extent],
    term: Term,
    name: str,
    axis_names: Sequence[str] = (),
    longest: int = LONGEST_SUM,
) -> Tensor:
    """The sum of `term` over axes with the given names and extents, in the term's dtype."""
    if not over:
        return stage(shape, lambda index: term(index, ()), name, axis_names)
    axes = tuple(reduce_axis(extent, label) for label, extent in over.items())
    whole = stage(shape, lambda index: reductions.sum(term(index, axes), axes), name, axis_names)
    if (
        math.prod(map(capacity, over.values())) <= longest
        or whole.dtype is not DType.FLOAT32
        or not _in_blocks.get()
    ):
        return whole
    partial = _partial_sums(shape, over, term, f"{name}_partial", longest // 4)
    blocks = dict(zip(over, partial.shape[len(shape) :], strict=False))
    return summed(shape, blocks, lambda index, block: partial[*index, *block], name, axis_names)


def _partial_sums(
    shape: Sequence[Extent], over: Mapping[str, Extent], term: Term, name: str, most: int
) -> Tensor:
    """Sums of at most `most` terms each: over the last axes whole, and a block of the one before them."""
    labels, extents, capacities = list(over), list(over.values()), list(map(capacity, over.values()))
    cut = max(axis for axis in range(len(extents)) if math.prod(capacities[axis:]) > most)
    extent, room = extents[cut], most // math.prod(capacities[cut + 1 :])
    # A length that divides the extent needs no guard.
    lengths = () if is_sized(extent) else range(room, room // 4, -1)
    length = next((length for length in lengths if extent % length == 0), room)
    axes = tuple(map(reduce_axis, [length, *extents[cut + 1 :]], labels[cut:]))

    def element(index: Indices) -> Expression:
        position = index[-1] * length + axes[0]
        value = term(index[: len(shape)], (*index[len(shape) : -1], position, *axes[1:]))
        return reductions.sum(if_then_else(position < extent, value, 0), axes)

    return stage((*shape, *extents[:cut], (extent + length - 1) // length), element, name)


def rounded_once(define: Callable[[str], Tensor], dtype: DType, name: str) -> Tensor:
    """The stage `name`, from the reduction of widened terms that `define` makes under a given name."""
    if not dtype.is_float or working_dtype(dtype) is dtype:
        return define(name)
    wide = define(f"{name}_wide")
    return stage(wide.shape, lambda index: cast(wide[index], dtype), name)
