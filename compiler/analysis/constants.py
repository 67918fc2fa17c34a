"""Which stages have the same value in every call, and so can be computed once, ahead of the calls."""

from collections.abc import Set

from ..language.ordered.nodes import Previous
from ..language.tensor import Tensor
from ..language.workload import Workload
from ..stages.stage import Stages


def is_constant(definition: Tensor, constants: Set[Tensor]) -> bool:
    """Whether a stage with this definition reads nothing but the given constants.

    A table that is computed from its indices alone reads nothing at all, and so is constant too, unless it
    uses a size. The carry of a recurrence never is, as it has no value outside the steps.
    """
    is_whole = definition.body is not None and not isinstance(definition.body, Previous)
    return is_whole and all(source in constants for source in definition.sources) and not definition.sizes


def constant_tensors(workload: Workload, stages: Stages | None = None) -> set[Tensor]:
    """The constant inputs and the constant stages, as defined or as a schedule's `stages` have them.

    An output is never among them, because every call must write it. Being constant does not make a stage
    worth storing: one that is cheap to compute from its indices, such as a mask, is better inlined.
    """
    found = {tensor for tensor in workload.inputs if tensor.constant}
    for tensor in stages or workload.tensors:
        if is_constant(stages[tensor].op if stages else tensor, found) and tensor not in workload.outputs:
            found.add(tensor)
    return found
