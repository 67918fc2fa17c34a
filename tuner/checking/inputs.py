"""Random inputs that suit a workload, chosen by its structure and by the outputs that they give."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...compiler.language.expression import Expression, Load, Operation, loads
from ...compiler.language.ordered.nodes import Scatter
from ...compiler.language.ordered.recurrences import steps_among
from ...compiler.language.tensor import Tensor
from ...compiler.language.workload import Workload
from ...compiler.reference.arithmetic import Array
from ...runtime.dtypes import DType
from .comparisons import thresholds

_SAMPLE = 20_000
# An input with fewer elements than this cannot both reach the end of its range and lie inside it.
_FEW_ELEMENTS = 4
# How often a large input takes each value at a threshold. Far more often would make its timing untypical.
_DRAWS_FOR_A_VALUE = 32


@dataclass(frozen=True)
class ValueRange:
    """Floats are uniform from `low` to `high`. Integers go up to `integers`, and are signed if floats are."""

    low: float
    high: float
    integers: int

    @property
    def is_signed(self) -> bool:
        return self.low == -self.high


# Tried in order until the outputs are finite and varied.
VALUE_RANGES = (
    ValueRange(-2.0, 2.0, 127),
    ValueRange(0.5, 2.0, 15),  # For logarithms, roots and powers.
    ValueRange(-1 / 16, 1 / 16, 3),  # For long sums that feed something that saturates.
    ValueRange(1 / 16, 15 / 16, 2),  # For probabilities, and inverse sines.
    ValueRange(63 / 64, 65 / 64, 1),  # For long products.
    ValueRange(1.0, 64.0, 2**15),
)


class InputGenerator:
    """Seeded random inputs. Integers cover the dimension that they index, and what they are compared with."""

    def __init__(self, workload: Workload) -> None:
        self._tensors = workload.inputs
        self._extents = index_extents(workload.tensors)
        self._thresholds = thresholds(workload)
        self._spans = {tensor: each.span for tensor, each in self._thresholds.items() if each.span}
        self._scales, self._weight_of = _scales(workload), _later_weights(workload)
        #: The inputs that `rebalanced` may scale.
        self.later_weights = set(self._weight_of.values())

    def realistic(self, value_range: ValueRange) -> dict[Tensor, Array]:
        def draw(tensor: Tensor, random: np.random.Generator) -> Array:
            if tensor.dtype is DType.BOOL:
                return random.random(tensor.shape) < 0.5
            if tensor.dtype.is_float:
                unit = random.random(tensor.shape, np.float64 if tensor.dtype.bytes == 8 else np.float32)
                return (value_range.low + (value_range.high - value_range.low) * unit) * self._scales.get(
                    tensor, 1.0
                )
            lowest, highest = tensor.dtype.limits
            # Unsigned values span as much as signed ones do, so that the top bit of a byte is tested too.
            reach = value_range.integers if lowest else 2 * value_range.integers + 1
            start = max(lowest, -reach) if value_range.is_signed else 1
            return random.integers(int(start), int(min(highest, reach)), tensor.shape, endpoint=True)

        arrays = self._draw(draw, seed=0)
        random = np.random.default_rng(2)
        for tensor, known in self._thresholds.items():
            low, high = tensor.dtype.limits
            near = {value + step for value in known.constants for step in (-1, 0, 1)}
            if tensor not in self._spans and (near := {value for value in near if low <= value <= high}):
                chosen = random.choice(np.array(sorted(near), tensor.dtype.numpy), tensor.shape)
                share = min(0.25, _DRAWS_FOR_A_VALUE * len(near) / math.prod(tensor.shape))
                arrays[tensor] = np.where(random.random(tensor.shape) < share, chosen, arrays[tensor])
        return arrays

    def extremes(self) -> dict[Tensor, Array]:
        """The greatest value that matters, for each input that is too small to hold it beside others."""
        return {
            tensor: np.full(tensor.shape, high, tensor.dtype.numpy)
            for tensor, (_, high) in self._spans.items()
            if math.prod(tensor.shape) < _FEW_ELEMENTS and tensor not in self._extents
        }

    def rebalanced(self, stage: Tensor, values: Mapping[Tensor, Array], size: float) -> dict[Tensor, Array]:
        """The weights of a later layer, times the power of two that brings its results nearest to `size`.

        Otherwise a deep network's values would fade or overflow, and its first layers would leave no trace.
        """
        if (weight := self._weight_of.get(stage)) is None:
            return {}
        sample = _sample(values[stage]).astype(np.float64)
        with np.errstate(all="ignore"):
            exponent = np.round(np.log2(size / np.sqrt(np.mean(np.square(sample)))))
        if not np.isfinite(exponent) or exponent == 0:
            return {}
        scaled = values[weight].astype(np.float64) * 2.0 ** np.clip(exponent, -4, 4)
        return {weight: np.asarray(scaled).astype(weight.dtype.numpy)}

    def exact(self, value_range: ValueRange, density: float) -> dict[Tensor, Array]:
        """Values of 1 and -1, or 1 and 2, times a power of two: sums of their products are not rounded.

        `density` is the fraction of them that are not zero.
        """

        def draw(tensor: Tensor, random: np.random.Generator) -> Array:
            coins = random.integers(0, 2, tensor.shape, np.int8)
            if tensor.dtype is DType.BOOL:
                return coins
            values = 2 * coins - 1 if value_range.is_signed and tensor.dtype.limits[0] else coins + 1
            if density < 1:
                values = values * (random.random(tensor.shape, np.float32) < density)
            if not tensor.dtype.is_float:
                return np.asarray(values)
            scale = self._scales.get(tensor, 1.0) * 2.0 ** (math.ceil(math.log2(value_range.high)) - 1)
            return np.asarray(values * np.float32(scale))

        return self._draw(draw, seed=1)

    def _draw(self, draw: Callable[[Tensor, np.random.Generator], Array], seed: int) -> dict[Tensor, Array]:
        random = np.random.default_rng(seed)
        arrays = {}
        for tensor in self._tensors:
            if tensor in self._extents:
                values = random.integers(
                    0, int(min(self._extents[tensor], tensor.dtype.limits[1] + 1)), tensor.shape
                )
            elif tensor in self._spans:
                values = _spread(tensor.shape, *self._spans[tensor], random)
            else:
                values = draw(tensor, random)
            arrays[tensor] = np.asarray(values).astype(tensor.dtype.numpy, copy=False)
        return arrays

    def random_signs(self, value_range: ValueRange) -> set[Tensor]:
        """The inputs whose elements are as likely to be negative as positive, independently."""
        symmetric = (tensor for tensor in self._tensors if tensor.dtype.is_float or tensor.dtype.is_signed)
        lopsided = self._extents.keys() | {
            tensor for tensor, known in self._thresholds.items() if known.span or known.constants - {0}
        }
        return set(symmetric) - lopsided if value_range.is_signed else set()


def _spread(shape: tuple[int, ...], low: int, high: int, random: np.random.Generator) -> Array:
    """Integers from `low` to `high` in random order, with one from each equal part of that range."""
    count = math.prod(shape)
    # A few values keep to the upper part of their share, since a short length leaves most of a kernel unused.
    within = random.uniform(0.5, 0.9, count) if count < _FEW_ELEMENTS else random.random(count)
    values = low + ((np.arange(count) + within) / count * (high - low + 1)).astype(np.int64)
    if count >= _FEW_ELEMENTS:
        values[-1] = high
        # Some values repeat, as the rows of a scatter may.
        values[1:-1:8] = values[2::8]
    return random.permutation(np.minimum(values, high)).reshape(shape)


def input_quality(workload: Workload, values: Mapping[Tensor, Array]) -> float:
    """From 0 to 1. Finite, varied outputs expose a wrong kernel, and few denormals keep timings typical."""
    denormal = max(_denormal_share(tensor, values[tensor]) for tensor in workload.tensors)
    return min(_variety(_sample(values[tensor])) for tensor in workload.outputs) * max(0.0, 1 - 20 * denormal)


def _sample(array: Array) -> Array:
    flat = array.reshape(-1)
    return flat if flat.size <= _SAMPLE else flat[np.random.default_rng(0).integers(0, flat.size, _SAMPLE)]


def _variety(sample: Array) -> float:
    values = sample.astype(np.float64)
    finite = values[np.isfinite(values)]
    if finite.size < 8:
        return np.count_nonzero(finite) / values.size
    if sample.dtype == bool:
        varied = min(finite.mean(), 1 - finite.mean())
    else:
        varied = np.mean((finite != 0) & (finite != finite.min()) & (finite != finite.max()))
    # A ReLU zeroes half of its outputs, and that is as it should be.
    return finite.size / values.size * min(1.0, 4 * float(varied))


def _denormal_share(tensor: Tensor, array: Array) -> float:
    """Many processors are far slower on denormals. A float16 denormal is normal once widened to float32."""
    if not tensor.dtype.is_float or tensor.dtype is DType.FLOAT16:
        return 0.0
    sizes = np.abs(_sample(array).astype(np.float64))
    return float(np.mean((sizes > 0) & (sizes < float(tensor.dtype.finfo.smallest_normal))))


def index_extents(tensors: Sequence[Tensor]) -> dict[Tensor, int]:
    """The integer tensors that indices come from, each with the longest dimension that it indexes."""
    extents: dict[Tensor, int] = {}
    for stage in reversed(tensors):
        accesses = [(load.operands, load.tensor.shape) for load in stage.loads]
        accesses += [(stage.body.place, stage.shape)] if isinstance(stage.body, Scatter) else []
        for indices, shape in accesses:
            for index, extent in zip(indices, shape, strict=True):
                for source in loads(index):
                    if source.dtype.is_integer:
                        extents[source.tensor] = max(extent, extents.get(source.tensor, 1))
        for source_tensor in stage.sources if stage in extents else ():
            if source_tensor.dtype.is_integer:
                extents.setdefault(source_tensor, extents[stage])
    return extents


def _scales(workload: Workload) -> dict[Tensor, float]:
    """Scale one factor of each sum of n products by about 1 / sqrt(n), as weights are initialised."""
    scales: dict[Tensor, float] = {}
    for stage in workload.tensors:
        term = stage.body
        if stage.reduction and stage.reduction.kind == "sum" and isinstance(term, Operation):
            inputs = list(_input_factors(term)) if term.name == "multiply" else []
            if inputs and inputs.count(inputs[-1]) == 1 and not scales.keys() & set(inputs):
                length = math.prod(axis.extent for axis in stage.reduce_axes)
                scales[inputs[-1]] = 2.0 ** -min(8, length.bit_length() // 2)
    return scales


def _later_weights(workload: Workload) -> dict[Tensor, Tensor]:
    """Each sum of products that follows another, with its factor that is an input and has no other reader."""
    readers = Counter(source for stage in workload.tensors for source in stage.sources)
    after_products: set[Tensor] = set()
    weights, steps = {}, steps_among(workload.tensors)
    for stage in workload.tensors:
        term, follows = stage.body, any(source in after_products for source in stage.sources)
        is_sum = stage.reduction is not None and stage.reduction.kind == "sum"
        is_product = is_sum and isinstance(term, Operation) and term.name == "multiply"
        if follows or is_product:
            after_products.add(stage)
        # Larger weights could make a recurrence chaotic.
        if follows and is_product and term is not None and stage not in steps:
            for factor in _input_factors(term):
                if readers[factor] == 1:
                    weights[stage] = factor
    return weights


def _input_factors(product: Expression) -> Iterator[Tensor]:
    for factor in product.operands:
        plain = factor.operands[0] if isinstance(factor, Operation) and factor.name == "cast" else factor
        if isinstance(plain, Load) and plain.tensor.body is None and plain.dtype.is_float:
            yield plain.tensor
