"""A definition's inputs, outputs and sizes, as a module's manifest describes them."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..runtime.module.formulas import Formula, Requirement, SizeRange
from ..runtime.module.manifest import Kernel, Parameter
from .language.linear import Atom, Division, Extent, Linear, SizeProduct
from .language.printing import requirement_text
from .language.sizes import Size, extent_form, is_sized
from .language.tensor import Tensor
from .language.workload import Workload, operations_per_point


def kernel_for(workload: Workload, symbol: str = "") -> Kernel:
    """The part of a manifest entry that does not depend on the schedule or the target."""
    fields = interface_of(
        workload.inputs, workload.outputs, workload.sizes, workload.requirements, workload.updates
    )
    work = work_of(workload.tensors, workload.sizes) if workload.sizes else None
    return Kernel(workload.name, symbol, work=work, **fields)


def work_of(stages: Sequence[Tensor], sizes: Sequence[Size]) -> Formula:
    """How much arithmetic the stages ask for, as `Workload.operations` counts it."""
    counts = ([operations_per_point(stage), *(axis.extent for axis in stage.term_axes)] for stage in stages)
    products = (
        Formula("*", 0, tuple(formula_of(each, sizes) for each in count)) for count in counts if count[0]
    )
    return Formula("+", 0, (Formula("number", 0), *products))


def interface_of(
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    sizes: Sequence[Size],
    requirements: Sequence[Linear] = (),
    updates: Mapping[Tensor, Tensor] = {},
) -> dict[str, Any]:
    """The fields of a `Kernel` that say how to call it."""

    def parameter(tensor: Tensor) -> Parameter:
        extents = (
            tuple(formula_of(extent, sizes) for extent in tensor.shape) if is_sized(*tensor.shape) else ()
        )
        pitched = pitched_dimensions(tensor, updates)
        return Parameter(tensor.name, tensor.capacity, tensor.dtype, tensor.constant, extents, pitched)

    return {
        "inputs": tuple(map(parameter, inputs)),
        "outputs": tuple(map(parameter, outputs)),
        "sizes": tuple(SizeRange(size.name, size.least, size.most, size.usual) for size in sizes),
        "requirements": tuple(
            Requirement(formula_of(form, sizes), requirement_text(form)) for form in requirements
        ),
        "updates": tuple(sorted((outputs.index(new), inputs.index(old)) for new, old in updates.items())),
    }


def pitched_dimensions(tensor: Tensor, updates: Mapping[Tensor, Tensor]) -> tuple[int, ...]:
    """The dimensions of an input or an output whose extent in memory each call gives."""
    new, old = next((pair for pair in updates.items() if tensor in pair), (tensor, tensor))
    return tuple(
        dimension
        for dimension, (after, before) in enumerate(zip(new.shape, old.shape, strict=True))
        if dimension and (is_sized(after) or after != before)
    )


def formula_of(extent: Extent | Linear, sizes: Sequence[Size]) -> Formula:
    """An extent, or any form of sizes, over the positions in `sizes`."""
    form = extent if isinstance(extent, Linear) else extent_form(extent)
    terms = [
        _atom(atom, sizes)
        if factor == 1
        else Formula("*", 0, (Formula("number", factor), _atom(atom, sizes)))
        for atom, factor in form.terms.items()
    ]
    if form.constant or not terms:
        terms.append(Formula("number", form.constant))
    return terms[0] if len(terms) == 1 else Formula("+", 0, tuple(terms))


def _atom(atom: Atom, sizes: Sequence[Size]) -> Formula:
    if isinstance(atom, Division):
        return Formula("%" if atom.remainder else "//", atom.divisor, (formula_of(atom.dividend, sizes),))
    if isinstance(atom, SizeProduct):
        return Formula("*", 0, tuple(formula_of(factor, sizes) for factor in atom.factors))
    return Formula("size", [size.form for size in sizes].index(atom.form))
