"""The fusions that a workload's structure settles, on any target: free inlining, and epilogues."""

import math
from collections.abc import Set
from dataclasses import dataclass

from ...compiler.analysis.constants import constant_tensors, is_constant
from ...compiler.analysis.dataflow import Use, Uses, indices_allow_inlining
from ...compiler.language.expression import Operation, nodes
from ...compiler.language.linear import Variable
from ...compiler.language.ordered.recurrences import steps_among
from ...compiler.language.tensor import Tensor
from ...compiler.language.workload import Workload

# Inlining stops before one statement passes this many operations.
_LARGEST_STATEMENT = 300


@dataclass(frozen=True)
class Fusion:
    #: The stages that are always inlined, because that evaluates them no more often than storing them does.
    inlined: tuple[Tensor, ...]
    #: For an elementwise stage, a reduction that it alone reads, element for element.
    epilogues: dict[Tensor, Tensor]
    #: The constant inputs, and the stages that the rules always leave to be computed ahead of the calls.
    constants: frozenset[Tensor]
    #: Who reads whom once `inlined` are inlined.
    uses: Uses
    #: The stages that do no arithmetic, such as padding, even with what is inlined into them.
    copies: frozenset[Tensor]
    #: The stages that a recurrence computes in each of its steps, each with that recurrence.
    steps: dict[Tensor, Tensor]

    def step_of(self, recurrence: Tensor) -> list[Tensor]:
        return [stage for stage, owner in self.steps.items() if owner is recurrence]


def find_fusion(workload: Workload) -> Fusion:
    constants, uses, inlined = constant_tensors(workload), Uses(), []
    for tensor in workload.tensors[len(workload.inputs) :]:
        if not is_always_prepared(tensor, constants):
            constants.discard(tensor)
    epilogues: dict[Tensor, Tensor] = {}
    sizes: dict[Tensor, int] = {}
    steps = steps_among(workload.tensors)
    for tensor in reversed(workload.tensors[len(workload.inputs) :]):
        reads, sizes[tensor] = uses.of(tensor), len(nodes(*tensor.expressions))
        internal = tensor not in workload.outputs
        if internal and _inlines_freely(tensor, reads, constants, sizes):
            inlined.append(tensor)
            uses.add_inlined(tensor, tensor)
            for use in reads:
                sizes[use.reader] += sizes[tensor]
            continue
        uses.add_stored(tensor, tensor)
        if internal and tensor.reduction and len(reads) == 1 and _is_elementwise(reads[0], tensor):
            reader = reads[0].reader
            if not (tensor.is_ordered or reader.is_ordered) and steps.get(tensor) is steps.get(reader):
                epilogues.setdefault(reader, tensor)
    return Fusion(
        tuple(inlined), epilogues, frozenset(constants), uses, _copies(workload, set(inlined)), steps
    )


def _copies(workload: Workload, inlined: Set[Tensor]) -> frozenset[Tensor]:
    found: set[Tensor] = set()
    for tensor in workload.tensors[len(workload.inputs) :]:
        moves = tensor.reduction is None and all(
            node.name in ("select", "cast", "reinterpret", "and", "or", "not")
            for node in nodes(*tensor.expressions)
            if isinstance(node, Operation)
        )
        if moves and all(source in found or source not in inlined for source in tensor.sources):
            found.add(tensor)
    return frozenset(found)


def is_always_prepared(tensor: Tensor, constants: Set[Tensor]) -> bool:
    """Whether a stage is constant, and is not a table that is computed from its indices alone.

    Such a table, a mask for example, may be cheaper to recompute than to load. So it is placed like any other
    producer, and the estimate knows that at the root it costs a call nothing.
    """
    return bool(tensor.sources) and is_constant(tensor, constants)


def _inlines_freely(
    tensor: Tensor, reads: list[Use], constants: set[Tensor], sizes: dict[Tensor, int]
) -> bool:
    evaluations = sum(math.prod(axis.capacity for axis in _evaluated_over(use)) for use in reads)
    return (
        tensor.reduction is None
        and not tensor.is_ordered
        and evaluations <= math.prod(tensor.capacity)
        and indices_allow_inlining(tensor, reads)
        and all(sizes[use.reader] + sizes[tensor] <= _LARGEST_STATEMENT for use in reads)
        # A constant stage costs a call nothing, unless it is inlined into a stage that runs in each.
        # One that reads nothing, such as a mask, is inlined all the same, which saves loading a table.
        and (tensor not in constants or not tensor.sources or all(use.reader in constants for use in reads))
    )


def _evaluated_over(use: Use) -> tuple[Variable, ...]:
    """The axes of the loops around a read. A scatter's init lies outside its updates."""
    reader = use.reader
    if not reader.is_ordered:
        return reader.axes + reader.reduce_axes
    is_term = any(form is None or not form.variables.isdisjoint(reader.reduce_axes) for form in use.forms)
    return reader.term_axes if is_term else reader.axes


def _is_elementwise(use: Use, tensor: Tensor) -> bool:
    reader = use.reader
    same = reader.shape == tensor.shape and use.forms == tuple(axis.form for axis in reader.axes)
    return same and reader.reduction is None and math.prod(tensor.capacity) > 1
