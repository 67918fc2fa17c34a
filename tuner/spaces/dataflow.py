"""What reads what, seen through inlined stages, and what follows from that alone."""

import math
from collections import defaultdict
from dataclasses import dataclass

from ...compiler.language.expression import nodes
from ...compiler.language.linear import Linear
from ...compiler.language.tensor import Tensor
from ...compiler.language.workload import Workload

# Inlining stops before one statement passes this many operations.
_LARGEST_STATEMENT = 300


@dataclass(frozen=True)
class Use:
    """A stored stage reads a tensor at these indices, which are over the reader's own axes."""

    reader: Tensor
    forms: tuple[Linear | None, ...]

    @property
    def is_linear(self) -> bool:
        return None not in self.forms


class Uses:
    """Collects the uses of each tensor while the stages are visited, consumers first."""

    def __init__(self) -> None:
        self._uses: dict[Tensor, dict[Use, None]] = defaultdict(dict)

    def of(self, tensor: Tensor) -> list[Use]:
        return list(self._uses[tensor])

    def add_stored(self, tensor: Tensor, definition: Tensor) -> None:
        for load in definition.loads:
            self._uses[load.tensor][Use(tensor, load.forms)] = None

    def add_inlined(self, tensor: Tensor, definition: Tensor) -> None:
        for use in self.of(tensor):
            values = {
                axis: form for axis, form in zip(definition.axes, use.forms, strict=True) if form is not None
            }
            for load in definition.loads:
                forms = tuple(form and form.substitute(values) for form in load.forms)
                self._uses[load.tensor][Use(use.reader, forms)] = None


@dataclass(frozen=True)
class Dataflow:
    #: Stages that cost nothing to inline, because no element of them is read twice.
    inlined: tuple[Tensor, ...]
    #: Stages that depend on constant inputs alone, and those inputs.
    constant: frozenset[Tensor]
    #: For an elementwise stage, a reduction that it alone reads, element for element.
    epilogues: dict[Tensor, Tensor]


def analyse(workload: Workload) -> Dataflow:
    constant = {tensor for tensor in workload.inputs if tensor.constant}
    for tensor in workload.tensors:
        if tensor.sources and constant.issuperset(tensor.sources) and tensor not in workload.outputs:
            constant.add(tensor)
    uses, inlined = Uses(), []
    epilogues: dict[Tensor, Tensor] = {}
    sizes: dict[Tensor, int] = {}
    for tensor in reversed(workload.tensors[len(workload.inputs) :]):
        reads, sizes[tensor] = uses.of(tensor), len(nodes(*tensor.expressions))
        internal = tensor not in workload.outputs
        if internal and _inlines_freely(tensor, reads, constant, sizes):
            inlined.append(tensor)
            uses.add_inlined(tensor, tensor)
            for use in reads:
                sizes[use.reader] += sizes[tensor]
            continue
        uses.add_stored(tensor, tensor)
        if internal and tensor.reduction and len(reads) == 1 and _is_elementwise(reads[0], tensor):
            epilogues.setdefault(reads[0].reader, tensor)
    return Dataflow(tuple(inlined), frozenset(constant), epilogues)


def _inlines_freely(
    tensor: Tensor, reads: list[Use], constant: set[Tensor], sizes: dict[Tensor, int]
) -> bool:
    evaluations = sum(
        math.prod(axis.extent for axis in use.reader.axes + use.reader.reduce_axes) for use in reads
    )
    return (
        tensor.reduction is None
        and evaluations <= math.prod(tensor.shape)
        and all(use.is_linear and sizes[use.reader] + sizes[tensor] <= _LARGEST_STATEMENT for use in reads)
        # Work on constants is free as long as it stays apart from the rest.
        and (tensor not in constant or all(use.reader in constant for use in reads))
    )


def _is_elementwise(use: Use, tensor: Tensor) -> bool:
    reader = use.reader
    same = reader.shape == tensor.shape and use.forms == tuple(axis.form for axis in reader.axes)
    return same and reader.reduction is None and math.prod(tensor.shape) > 1
