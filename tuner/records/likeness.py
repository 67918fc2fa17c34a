"""Which workloads are so alike that the best schedule of one is worth trying for the other.

A workload's `family_hash` says only which tensors read which. A 1x1 and a 3x3 convolution share it, and so do
a matrix product and a matrix-vector product, though they want quite different schedules.
"""

from ...compiler import Workload
from ...compiler.language.expression import Operation, nodes
from ...compiler.language.linear import Linear, Variable
from ...compiler.language.sizes import usual
from ...compiler.language.tensor import Tensor

# A coefficient up to this is a window's stride or dilation. A larger one is the extent of a flattened axis.
_LARGEST_STRIDE = 4
# An axis this long holds any register tile. Shorter ones are alike only within this factor of each other.
_LONG, _FACTOR = 64, 4


def are_alike(first: Workload, second: Workload) -> bool:
    """Whether the two have the same access patterns, windows and reduced terms, and the same short axes.

    Elementwise arithmetic is left out: another activation does not change how a product is best tiled.
    """
    return first.family_hash == second.family_hash and all(
        _pattern(one) == _pattern(other) and _have_alike_extents(one, other)
        for one, other in zip(first.tensors, second.tensors, strict=True)
    )


def _have_alike_extents(first: Tensor, second: Tensor) -> bool:
    pairs = zip(first.axes + first.reduce_axes, second.axes + second.reduce_axes, strict=True)
    lengths = ([min(usual(axis.extent), _LONG) for axis in pair] for pair in pairs)
    return all(max(pair) <= _FACTOR * min(pair) for pair in lengths)


def _pattern(stage: Tensor) -> object:
    positions = {axis: position for position, axis in enumerate(stage.axes + stage.reduce_axes)}

    def term(form: Linear, axis: Variable) -> tuple[int, int | None, int | None]:
        stride = form.stride(axis)
        is_window = axis in stage.reduce_axes and not form.variables.isdisjoint(stage.axes)
        return (
            positions[axis],
            stride if stride and abs(stride) <= _LARGEST_STRIDE else None,
            axis.capacity if is_window and stride == 1 else None,
        )

    def index(form: Linear | None) -> object:
        return form and frozenset(term(form, axis) for axis in form.variables if axis in positions)

    reads = {(stage.sources.index(load.tensor), *map(index, load.forms)) for load in stage.loads}
    reduced = nodes(*stage.expressions[:1]) if stage.reduction else ()
    return reads, [node.name for node in reduced if isinstance(node, Operation)]
