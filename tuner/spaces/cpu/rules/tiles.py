"""The register tiles that suit a reduction: which axes to vectorise and unroll, and at what sizes."""

import functools
import itertools
import math
from collections.abc import Container, Sequence
from dataclasses import dataclass

from .....compiler.intrinsics import DotProduct, available_for, sum_factors
from .....compiler.language.expression import Load
from .....compiler.language.linear import Division, Variable
from .....compiler.language.sizes import is_sized
from .....compiler.language.tensor import Tensor
from .....runtime.targets.target import Target
from ...extents import iterations, length

# Positions among a stage's axes, spatial ones first. Two of them mean a pair that is fused.
Axes = tuple[int, ...]

_MOST_VECTORS = 8


@dataclass(frozen=True)
class Tile:
    """`rows` unrolled along `row_axes`, by `columns` in vectors along `column_axes`."""

    row_axes: tuple[Variable, ...]
    column_axes: tuple[Variable, ...]
    rows: int
    columns: int
    #: The longest reduction axis: the one to block, and to group for a dot product.
    depth: Variable
    dot: DotProduct | None
    #: The columns in one panel of a packed constant. A tile that is wider reads several panels side by side.
    panel: int


def axis_groups(op: Tensor, pinned: Container[Variable]) -> list[list[int]]:
    """Runs of neighbouring spatial axes that the same loads depend on, like an image's height and width."""
    used = [load.variables for load in op.loads]
    wide = [position for position, axis in enumerate(op.axes) if axis.capacity > 1 and axis not in pinned]
    runs = itertools.groupby(wide, key=lambda position: [op.axes[position] in each for each in used])
    return [list(run) for _, run in runs]


def axis_options(op: Tensor, pinned: Container[Variable], lanes: int) -> list[tuple[Axes, Axes]]:
    """Pairs of axes for the columns and the rows of a tile."""
    runs, options = axis_groups(op, pinned), []
    for run in reversed(runs):
        others = [ends for other in reversed(runs) if other is not run for ends in _ends(op, other)]
        for columns in _ends(op, run):
            neighbour = [(run[-2],)] if len(run) > 1 and columns == (run[-1],) else []
            options += [(columns, rows) for rows in others[:3] + neighbour] or [(columns, ())]
    for position, axis in enumerate(op.reduce_axes, start=len(op.axes)):
        if axis.capacity > 1 and any(_is_contiguous(load, axis) for load in op.loads):
            lengthwise = ((position,), (runs[-1][-1],) if runs else ())
            # With long rows and nothing to reuse, it is best to vectorise the reduction axis itself.
            natural = length(axis) >= 2 * lanes and all(
                _is_contiguous(load, axis) for load in _varying(op, axis)
            )
            options.insert(0 if natural and len(runs) < 2 else len(options), lengthwise)
    return options or [((), ())]


def _ends(op: Tensor, run: list[int]) -> list[Axes]:
    """A group's last axis, and its last two fused. One of run-time extent would leave gaps in the pair."""
    if not is_sized(op.axes[run[-1]].extent):
        return [(run[-1],), *[tuple(run[-2:])] * (len(run) > 1)]
    # Where the last is usually 1, as in a batch of single tokens, the one before it has to fill the tile.
    return [
        (position,) for position in run[-2:][::-1] if position == run[-1] or length(op.axes[run[-1]]) == 1
    ]


def _varying(op: Tensor, axis: Variable) -> list[Load]:
    return [load for load in op.loads if axis in load.variables]


def _is_contiguous(load: Load, axis: Variable) -> bool:
    return bool(load.forms and load.forms[-1] and load.forms[-1].stride(axis) == 1)


def group_size(op: Tensor, axes: Sequence[Variable]) -> int | None:
    """How many steps along a side share the other operand, if only some do, as a group's filters do."""
    atoms = (atom for load in op.loads for form in load.forms if form for atom in form.terms)
    divisors = {
        atom.divisor
        for atom in atoms
        if isinstance(atom, Division)
        and not atom.remainder
        and [atom.dividend] == [each.form for each in axes]
    }
    return divisors.pop() if len(divisors) == 1 else None


def is_read_once_by_rows(op: Tensor, load: Load, tile: Tile) -> bool:
    """Whether the operand is a matrix of which one tile alone takes a short piece of each row.

    That is the matrix of a vector-matrix product. Going down its columns, the prefetcher could follow no row.
    """
    if len(tile.column_axes) != 1 or (along := tile.column_axes[0]) not in op.axes or tile.dot:
        return False
    is_matrix = tile.depth in load.variables and _is_contiguous(load, along) and len(op.reduce_axes) == 1
    return is_matrix and uses_of_element(op, load) <= tile.rows and length(along) > 2 * tile.columns


def uses_of_element(op: Tensor, load: Load) -> int:
    """For how many results the stage reads each element of the operand."""
    return iterations(axis for axis in op.axes if axis not in load.variables)


@functools.lru_cache(maxsize=256)
def size_options(height: int, width: int, lanes: int, registers: int) -> list[tuple[int, int]]:
    """`(rows, vectors)` that fit the register file beside their operands, most efficient first."""
    widths = range(1, min(_MOST_VECTORS, -(-width // lanes)) + 1)
    fitting = [
        (rows, vectors)
        for vectors in widths
        for rows in range(1, min(height, registers) + 1)
        # With no register to spare, LLVM overlaps two steps at the price of loading operands again.
        if rows * vectors + (vectors if rows > 1 else 0) + 2 <= registers
    ]

    def cycles(size: tuple[int, int]) -> float:
        def step(rows: int, vectors: int) -> float:
            # Two multiply-adds and two loads a cycle, four cycles of latency, and a little for the loop.
            return (
                max(rows * vectors, rows + vectors, 8) / 2 + (rows + vectors) / 32 if rows and vectors else 0
            )

        (down, low), (across, narrow) = divmod(height, size[0]), divmod(-(-width // lanes), size[1])
        return sum(
            high_count * wide_count * step(rows, vectors)
            for rows, high_count in ((size[0], down), (low, 1))
            for vectors, wide_count in ((size[1], across), (narrow, 1))
        )

    ranked = sorted(fitting, key=lambda size: (cycles(size), -size[1]))
    # Tiles of one or two rows read fewer streams, which suits a memory-bound stage.
    return list(
        dict.fromkeys(ranked[:12] + [size for size in ranked if size[0] <= 2 and math.log2(size[1]) % 1 == 0])
    )


def dot_axis(op: Tensor, constants: Container[Tensor]) -> Variable:
    """The terms that a dot product should take side by side: those that already are, or else the most."""
    computed = [load for load in op.loads if load.tensor not in constants]
    return max(
        op.reduce_axes,
        key=lambda axis: (
            length(axis) % 4 == 0 and all(_is_contiguous(each, axis) for each in computed),
            length(axis),
        ),
    )


def dot_product(op: Tensor, target: Target, depth: Variable) -> DotProduct | None:
    fitting = available_for(target, op.body) if sum_factors(op) else []
    return next(
        (dot for dot in fitting if dot.group <= depth.capacity and dot.lanes * 4 <= target.vector_bytes), None
    )


@functools.lru_cache(maxsize=256)
def block_sizes(extent: int, unit: int, *, near: int) -> tuple[int, ...]:
    """Multiples of `unit` that cut an extent into nearly equal blocks, those nearest to `near` first."""
    units = -(-extent // unit)
    counts = [
        count for power in range(units.bit_length()) for count in (2**power, 3 * 2**power) if count <= units
    ]
    sizes = {-(-units // count) * unit for count in (*counts, units)}
    if units <= 64:
        sizes |= {size * unit for size in range(1, units) if units % size == 0}
    return tuple(sorted(sizes, key=lambda size: (max(size / near, near / size), size)))
