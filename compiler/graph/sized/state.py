"""State: an output that takes over the memory of an input.

Where it can, the kernel that computes the new value writes it there itself. For a concatenation that is only
the new part. If a later step still needs the old value, the new one goes to a pool and is copied at the end.
"""

from collections.abc import Mapping, Sequence

from ....runtime.errors import DefinitionError
from ...analysis.updates import appended_dimension
from ...diagnostics import explain
from ...language.expression import load_at
from ...language.linear import Extent, Variable
from ...language.proofs import implies
from ...language.sizes import extent_form, is_sized
from ...language.tensor import Tensor, define, producers_first
from ...language.workload import Workload


def checked_state(pairs: Sequence[tuple[Tensor, str, Tensor]]) -> Mapping[str, Tensor]:
    """A graph's `updates`, from each input with the name and the tensor of the output that replaces it."""
    updates: dict[str, Tensor] = {}
    for old, name, new in pairs:
        changes = [pair for pair in zip(old.shape, new.shape, strict=False) if pair[0] != pair[1]]
        remedy = ""
        if name in updates:
            fault = f"it replaces {updates[name].name} too"
        elif new.dtype is not old.dtype or len(new.shape) != len(old.shape):
            fault = "they must have the same dtype and rank"
        elif len(changes) > 1 or not all(_is_never_negative(b - a, new) for a, b in changes):
            fault = "they must have the same shape, except that the output may be longer in one dimension"
        elif changes and not is_sized(changes[0][0]):
            fault = f"the next call could not take an extent of {changes[0][1]} in place of {changes[0][0]}"
            remedy = "Make that dimension of the input a kf.size."
        else:
            updates[name] = old
            continue
        shown = (f"{label}: {each.dtype}{list(each.shape)}" for label, each in ((name, new), (old.name, old)))
        raise DefinitionError(explain(f"in state, {' cannot replace '.join(shown)}: {fault}.", remedy))
    return updates


def _is_never_negative(gain: Extent, new: Tensor) -> bool:
    """A model refuses a call in which any extent would be negative, such as that of an appended `x[1:]`."""
    form = extent_form(gain)
    extents = (extent_form(extent) for tensor in producers_first([new]) for extent in tensor.shape)
    return implies([], form) or implies([each for each in dict.fromkeys(extents) if each.low < 0], form)


def in_place(workload: Workload, old: Sequence[int]) -> Workload | None:
    """The workload with its output in the place of the inputs at these positions; None if it cannot be."""
    if len(old) != 1:
        return None if old else workload
    updates = {workload.outputs[0]: workload.inputs[old[0]]}
    try:
        return Workload(workload.inputs, workload.outputs, workload.name, updates=updates)
    except DefinitionError:  # The kernel sees the two in different shapes.
        return None


def only_appends(workload: Workload) -> bool:
    """Whether an update leaves every element of the old value as it was."""
    return any(appended_dimension(new, old) is not None for new, old in workload.updates.items())


def deferred_copy(tensor: Tensor) -> Tensor:
    axes = tuple(Variable(axis.name, axis.extent) for axis in tensor.axes)
    return define("state", axes, load_at(tensor, [axis.form for axis in axes]))
