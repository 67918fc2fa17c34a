"""Showing in a kernel's definition that its weights take only seven bits.

Without VNNI, x86's fastest byte product sums pairs in 16 bits, which such weights cannot overflow. Quantisers
offer them for that reason, as onnxruntime's `reduce_range` does. The variant clamps each weight when it is
packed. That changes none of them, and proves the instruction exact from the definition alone.
"""

from collections.abc import Iterable

from ...runtime.dtypes import DType
from ...runtime.module.arguments import Array
from ..graph.partition import Partition
from ..graph.rewriting import rebuilt, redefined
from ..intrinsics import sum_factors
from ..language.expression import Expression, Load, load_at, rewrite
from ..language.functions import maximum, minimum
from ..language.linear import Variable
from ..language.tensor import Tensor, define
from ..language.workload import Workload

_BOUNDS = {DType.INT8: (-64, 64), DType.UINT8: (0, 127)}


def with_seven_bits(partition: Partition, kernel: Workload) -> Workload | None:
    """None unless it has a product whose weights are that small in every call."""
    factors = {
        each.tensor for stage in kernel.tensors for each in sum_factors(stage) if isinstance(each, Load)
    }
    calls = [call for call in partition.calls if call.workload is kernel]
    clamped = {
        weight: _clamped(weight)
        for position, weight in enumerate(kernel.inputs)
        if weight in factors and weight.constant and weight.dtype in _BOUNDS
        if _are_small(weight.dtype, (partition.weights[call.inputs[position]] for call in calls))
    }

    def redirected(node: Expression) -> Expression:
        if isinstance(node, Load) and node.tensor in clamped:
            return Load(clamped[node.tensor], node.operands)
        return node

    def changed(stage: Tensor) -> Tensor:
        return redefined(stage, lambda part: rewrite(part, redirected)) if sum_factors(stage) else stage

    if not clamped:
        return None
    return Workload(kernel.inputs, rebuilt(kernel, changed).outputs, f"{kernel.name}_7bit")


def _are_small(dtype: DType, weights: Iterable[Array]) -> bool:
    low, high = _BOUNDS[dtype]
    return all(low <= each.min(initial=0) and each.max(initial=0) <= high for each in weights)


def _clamped(weight: Tensor) -> Tensor:
    low, high = _BOUNDS[weight.dtype]
    axes = tuple(Variable(f"i{number}", extent) for number, extent in enumerate(weight.shape))
    value = load_at(weight, [axis.form for axis in axes])
    return define(f"{weight.name}_clamped", axes, minimum(maximum(value, low), high))
