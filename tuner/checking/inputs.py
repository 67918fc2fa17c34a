"""Random inputs that suit a workload, chosen by its structure and by the outputs that they give."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ...compiler.language.expression import Expression, Load, Operation, loads
from ...compiler.language.tensor import Tensor
from ...compiler.language.workload import Workload
from ...compiler.reference.arithmetic import Array
from ...runtime.dtypes import DType

_SAMPLE = 20_000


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
    """Seeded random inputs. An integer input that is used as an index covers the dimension it indexes."""

    def __init__(self, workload: Workload) -> None:
        self._tensors = workload.inputs
        self._extents = _index_extents(workload)
        self._scales = _scales(workload)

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

        return self._draw(draw, seed=0)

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
            else:
                values = draw(tensor, random)
            arrays[tensor] = np.asarray(values).astype(tensor.dtype.numpy, copy=False)
        return arrays

    def random_signs(self, value_range: ValueRange) -> set[Tensor]:
        """The inputs whose elements are as likely to be negative as positive, independently."""
        symmetric = (tensor for tensor in self._tensors if tensor.dtype.is_float or tensor.dtype.is_signed)
        return set(symmetric) - self._extents.keys() if value_range.is_signed else set()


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


def _index_extents(workload: Workload) -> dict[Tensor, int]:
    """The integer tensors that indices come from, each with the longest dimension that it indexes."""
    extents: dict[Tensor, int] = {}
    for stage in reversed(workload.tensors):
        for load in stage.loads:
            for index, extent in zip(load.operands, load.tensor.shape, strict=True):
                for source in loads(index):
                    if source.dtype.is_integer:
                        extents[source.tensor] = max(extent, extents.get(source.tensor, 0))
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


def _input_factors(product: Expression) -> Iterator[Tensor]:
    for factor in product.operands:
        plain = factor.operands[0] if isinstance(factor, Operation) and factor.name == "cast" else factor
        if isinstance(plain, Load) and plain.tensor.body is None and plain.dtype.is_float:
            yield plain.tensor
