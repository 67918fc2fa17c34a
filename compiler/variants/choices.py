"""Which definitions of a kernel are worth trying on a target, by a count of their work."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from ...runtime.dtypes import DType
from ...runtime.targets.target import Target
from ..analysis.vectors import vector_lanes
from ..backends.registry import backend_of
from ..graph.partition import Partition
from ..graph.structure import iterations, size
from ..intrinsics import TILE_BYTES, TILE_ROWS, available
from ..language.sizes import usual
from ..language.workload import Workload
from .matrices import Matrices, with_matrices
from .products import Product, find_product
from .seven_bits import with_seven_bits
from .transforms import TAPS
from .winograd import Convolution, find_convolution, with_winograd

# The bytes of weights that one core gets from main memory in a cycle.
_BYTES_A_CYCLE = 6
# The cycles of Winograd's two transforms, for each vector of a tile's points.
_TRANSFORM_CYCLES = 5
# The cycles of one product of matrix tiles, with its loads; and of splitting a vector of floats in two.
_TILE_CYCLES, _SPLIT_CYCLES = 22, 6
# Arithmetic overlaps with the wait for weights, except for this share of whichever is shorter.
_EXPOSED = 0.3
# A variant is worth measuring if it is estimated within this factor of the best.
_SHORTLIST = 1.3


@dataclass(frozen=True)
class Shortlist:
    #: The most promising first. The kernel's own definition is among them, unless it is clearly beaten.
    trusted: tuple[Workload, ...]
    #: One whose error some models amplify too much, so that it needs a measurement of the whole model's.
    approximate: Workload | None = None


def shortlists(partition: Partition, target: Target) -> dict[Workload, Shortlist]:
    fastest = next(iter(available(target, DType.UINT8, DType.INT8, small=True)), None)

    def of(kernel: Workload) -> Shortlist:
        if fastest and fastest.widening and (variant := with_seven_bits(partition, kernel)):
            return Shortlist((variant,))
        return shortlist(kernel, target, is_strict=partition.is_strict)

    return {kernel: of(kernel) for kernel in partition.workloads}


def shortlist(workload: Workload, target: Target, *, is_strict: bool = False) -> Shortlist:
    if not backend_of(target.kind).kernel_style.takes_variants or (product := find_product(workload)) is None:
        return Shortlist((workload,))
    lanes = vector_lanes(target, product.stage.dtype)
    rate = _multiply_adds_a_cycle(product, target)
    found: list[tuple[float, Callable[[], Workload]]] = [
        (_direct_cycles(product, lanes, rate), lambda: workload)
    ]
    if convolution := find_convolution(product):
        for tile in _winograd_tiles(convolution, target, is_strict):
            cycles = _winograd_cycles(convolution, tile, lanes, rate)
            found.append((cycles, functools.partial(with_winograd, convolution, tile)))
    approximate, matrices = None, Matrices.of(product) if target.matrix_tiles else None
    if matrices and usual(matrices.rows) >= 2 * TILE_ROWS and not (is_strict and matrices.dtype.is_float):
        if not matrices.splits_floats:
            found.append((_matrix_cycles(matrices), functools.partial(with_matrices, matrices)))
        elif _matrix_cycles(matrices) < min(cycles for cycles, _ in found):
            approximate = with_matrices(matrices)
    found.sort(key=lambda pair: pair[0])
    return Shortlist(
        tuple(make() for cycles, make in found if cycles <= _SHORTLIST * found[0][0]), approximate
    )


def _overlapped(arithmetic: float, weight_bytes: float) -> float:
    waiting = weight_bytes / _BYTES_A_CYCLE
    return max(arithmetic, waiting) + _EXPOSED * min(arithmetic, waiting)


def _sums_bytes_as_words(target: Target) -> bool:
    return any(dot.group == 2 for dot in available(target, DType.UINT8, DType.INT8)[:1])


def _multiply_adds_a_cycle(product: Product, target: Target) -> float:
    """In each lane: two instructions a cycle, of four terms if they are bytes. Words need an addition too."""
    return 2 if product.stage.dtype.is_float else 2.7 if _sums_bytes_as_words(target) else 8


def _winograd_tiles(convolution: Convolution, target: Target, is_strict: bool) -> tuple[int, ...]:
    """Integers are exact, but become 16 bits wide. That pays only where bytes are widened anyway."""
    if convolution.stage.dtype.is_float:
        return () if is_strict else (2, 4)
    return (2,) if _sums_bytes_as_words(target) else ()


def _direct_cycles(product: Product, lanes: int, rate: float) -> float:
    features, weight = product.stage.shape[-1], product.weight
    vectors = usual(iterations(product.stage)) / features * -(-features // lanes)
    return _overlapped(vectors / rate, size(weight.tensor) * weight.dtype.bytes)


def _winograd_cycles(convolution: Convolution, tile: int, lanes: int, rate: float) -> float:
    channels, filters, points = convolution.channel.extent, convolution.filters, (tile + TAPS - 1) ** 2
    rows = usual(math.prod(convolution.tiles(tile))) * points
    vectors_in, vectors_out = -(-channels // lanes), -(-filters // lanes)
    weight_bytes = points * channels * filters * convolution.transformed_dtype.bytes
    transforms = rows * (vectors_in + vectors_out) * _TRANSFORM_CYCLES
    return _overlapped(rows * channels * vectors_out / rate, weight_bytes) + transforms


def _matrix_cycles(matrices: Matrices) -> float:
    steps, product = matrices.depth * matrices.dtype.bytes / TILE_BYTES, matrices.product
    results = -(-usual(matrices.rows) // TILE_ROWS) * matrices.columns / TILE_ROWS
    copying = usual(matrices.rows) * steps * (2 * _SPLIT_CYCLES if product.data.dtype.bytes == 4 else 1)
    # Storing a tile of results, and reading it again, takes about as long as two products.
    arithmetic = results * (steps * matrices.products + 2) * _TILE_CYCLES
    return _overlapped(arithmetic, matrices.depth * matrices.columns * product.weight.dtype.bytes) + copying
