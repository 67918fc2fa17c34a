"""A workload: a graph of tensors with named inputs and outputs."""

from __future__ import annotations

import hashlib
import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from ...runtime.errors import ArgumentError, DefinitionError, suggest
from .. import limits
from ..diagnostics import explain
from ..documents import read_document, write_document
from . import serialization
from .checks import checked_text
from .expression import Load, Operation, nodes
from .linear import Extent, Linear
from .ordered.recurrences import check_steps_are_private
from .printing import requirement_text
from .proofs import implies
from .sizes import Size, checked_extent, extent_form, usual, value_at
from .specializing import specialize
from .tensor import Tensor

_FORMAT, _VERSION = "kernelfarm workload", 2

_MOVES = ("cast", "reinterpret", "select", "lookup", "previous", "recur", "scatter", "argsort")


class Workload:
    """What a kernel computes. Two workloads are equal if they differ at most in their names.

    `updates` maps an output to the input whose memory it takes over. The output may be the longer of the two
    in one dimension.
    """

    def __init__(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        name: str = "kernel",
        *,
        updates: Mapping[Tensor, Tensor] | None = None,
    ) -> None:
        self.name = checked_text(name, "a workload's name")
        self.inputs = _parameters(inputs, "input")
        self.outputs = _parameters(outputs, "output")
        if not self.outputs:
            raise DefinitionError(explain(f"workload {name} has no outputs."))
        for repeated, count in Counter(tensor.name for tensor in self.inputs + self.outputs).items():
            if count > 1:
                cause = f"workload {name} has {count} inputs or outputs named {repeated}."
                raise DefinitionError(explain(cause, "List each tensor once, and give each its own name."))
        #: The inputs, then every stage after the stages that it reads.
        self.tensors = _in_order(self.inputs, self.outputs)
        check_steps_are_private(self.outputs, self.tensors)
        self.updates = _checked_updates(self, updates)
        #: What `kf.size` declared, in order of first use. A call from C gives their values in this order.
        self.sizes = _sizes(self)

    @property
    def usual_sizes(self) -> dict[str, int]:
        return {size.name: size.usual for size in self.sizes}

    @cached_property
    def requirements(self) -> tuple[Linear, ...]:
        """Forms of sizes that each call must keep at 0 or above, as `x[n - 1]` needs of `n - 1`."""
        return tuple(dict.fromkeys(form for tensor in self.tensors for form in tensor.requirements))

    def allows(self, sizes: Mapping[str, int]) -> bool:
        """Whether a call may have these sizes. Those that are not named have their usual values."""
        return self._objection(self._checked_sizes(sizes)) is None

    def at(self, sizes: Mapping[str, Extent]) -> Workload:
        """A copy with each size replaced by a number, by default its usual one, or by another size."""
        values = self._checked_sizes(sizes)
        if objection := self._objection(values):
            raise ArgumentError(objection)
        copies = specialize(self.tensors, values)
        inputs, outputs = ([copies[tensor] for tensor in side] for side in (self.inputs, self.outputs))
        updates = {copies[new]: copies[old] for new, old in self.updates.items()}
        return Workload(inputs, outputs, self.name, updates=updates)

    def _checked_sizes(self, sizes: Mapping[str, Extent]) -> dict[str, Extent]:
        """Every size's value: the given one, or else the usual."""
        if not isinstance(sizes, Mapping):
            raise ArgumentError(f"the sizes of {self.name} must map names to values, but are {sizes!r:.80}.")
        values: dict[str, Extent] = dict(self.usual_sizes)
        for name, value in sizes.items():
            if name not in values:
                raise ArgumentError(f"{self.name} has no size {name!r}. {suggest(str(name), values)}")
            values[name] = checked_extent(value, f"size {name}")
        return values

    def _objection(self, sizes: Mapping[str, Extent]) -> str | None:
        values = {name: usual(value) for name, value in sizes.items()}
        for size in self.sizes:
            if not size.least <= (value := values[size.name]) <= size.most:
                return f"size {size} of {self.name} must be from {size.least} to {size.most}, not {value}."
        for form in self.requirements:
            if value_at(form, values) < 0:
                return f"{self.name} needs {requirement_text(form)}, or it would read outside a tensor."
        return None

    @cached_property
    def structural_hash(self) -> str:
        """A digest of everything but the names, the same in every process and release."""
        return _digest(serialization.encode(self.tensors, self.outputs, self.updates))

    @cached_property
    def family_hash(self) -> str:
        """A digest that is shared by workloads which differ only in their sizes."""
        position = {tensor: number for number, tensor in enumerate(self.tensors)}
        return _digest(
            [
                [
                    (tensor.dtype, tensor.constant, len(tensor.shape), len(tensor.reduce_axes)),
                    tensor.reduction and tensor.reduction.kind,
                    [position[source] for source in tensor.sources],
                ]
                for tensor in self.tensors
            ]
        )

    @cached_property
    def operations(self) -> int:
        """How much arithmetic the definition asks for. A multiply-add counts as two, moving data as none.

        Sizes have their usual values.
        """
        return sum(map(stage_operations, self.tensors))

    def to_json(self) -> str:
        names = [
            [tensor.name, *(axis.name for axis in tensor.axes + tensor.reduce_axes)]
            for tensor in self.tensors
        ]
        content = {
            "name": self.name,
            "names": names,
            **serialization.encode(self.tensors, self.outputs, self.updates),
        }
        if self.sizes:
            content["size_names"] = [size.name for size in self.sizes]
        # What version 1 can hold is written as that, for the releases that read no other.
        is_new = self.sizes or self.updates or any(tensor.is_ordered for tensor in self.tensors)
        return write_document(_FORMAT, _VERSION if is_new else 1, content)

    @staticmethod
    def from_json(text: str | bytes) -> Workload:
        """Load a saved workload. It passes the same checks as one defined in Python, and no code is run."""
        with read_document(text, _FORMAT, _VERSION) as content:
            inputs, outputs, updates = serialization.decode(content)
            return Workload(inputs, outputs, content["name"], updates=updates)

    def to_text(self) -> str:
        """The Python that defines this workload. `from_text` reads it back, with the same hash."""
        from .text.writing import write_text  # which imports this module

        return write_text(self)

    @staticmethod
    def from_text(text: str | bytes) -> Workload:
        """Read what `to_text` writes, or an edit of it. It is parsed, never run; errors name their line."""
        from .text.reading import read_text  # which imports this module

        return read_text(text)

    def __reduce__(self) -> tuple[Any, ...]:
        return Workload.from_json, (self.to_json(),)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Workload) and self.structural_hash == other.structural_hash

    def __hash__(self) -> int:
        return hash(self.structural_hash)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{tensor.name}: {tensor.dtype}{list(tensor.shape)}" for tensor in side)
            for side in (self.inputs, self.outputs)
        )
        return f"{self.name}({inputs}) -> {outputs}"


def _parameters(given: Sequence[Tensor], role: str) -> tuple[Tensor, ...]:
    tensors = tuple(given) if isinstance(given, list | tuple) else (given,)
    for tensor in tensors:
        if not isinstance(tensor, Tensor) or (tensor.body is None) != (role == "input"):
            maker = "kf.placeholder" if role == "input" else "kf.compute"
            raise DefinitionError(explain(f"an {role} must come from {maker}, but {tensor!r:.80} does not."))
    return tensors


def _checked_updates(workload: Workload, given: Mapping[Tensor, Tensor] | None) -> dict[Tensor, Tensor]:
    if not isinstance(given, Mapping | None):
        raise DefinitionError(explain(f"updates must map outputs to inputs, but is {given!r:.80}."))
    updates = dict(given or {})
    for new, old in updates.items():
        if new not in workload.outputs or old not in workload.inputs:
            fault = "updates maps the workload's outputs to its inputs"
        elif old.constant:
            fault = "a constant never changes"
        elif list(updates.values()).count(old) > 1:
            fault = "another output updates it too"
        elif new.dtype is not old.dtype or len(new.shape) != len(old.shape):
            fault = "they must have the same dtype and rank"
        else:
            gains = [
                extent_form(a) - extent_form(b) for a, b in zip(new.shape, old.shape, strict=True) if a != b
            ]
            if len(gains) < 2 and all(implies([], gain) for gain in gains):
                continue
            fault = "they must have the same shape, except that the output may be longer in one dimension"
        raise DefinitionError(explain(f"{new!r:.80} cannot update {old!r:.80}: {fault}."))
    return updates


def _sizes(workload: Workload) -> tuple[Size, ...]:
    variables = dict.fromkeys(size for tensor in workload.tensors for size in tensor.sizes)
    names = Counter([each.name for each in variables] + [each.name for each in workload.inputs])
    for variable in variables:
        if names[variable.name] > 1:
            cause = f"{workload.name} has a size named {variable.name}, and another size or an input too."
            raise DefinitionError(explain(cause, "Declare each size once, and give it a name of its own."))
    return tuple(Size(variable.form) for variable in variables)


def _in_order(inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    order = dict.fromkeys(inputs)
    stack = [(tensor, False) for tensor in reversed(outputs)]
    while stack:
        tensor, ready = stack.pop()
        if ready or tensor in order:
            order[tensor] = None
        elif tensor.body is None:
            cause = f"placeholder {tensor.name} is read, but is not among the workload's inputs."
            raise DefinitionError(explain(cause))
        else:
            stack += [(tensor, True), *((source, False) for source in reversed(tensor.sources))]
    if len(order) > limits.STAGES:
        raise DefinitionError(
            explain(f"the workload has {len(order)} tensors; the limit is {limits.STAGES}.")
        )
    return tuple(order)


def stage_operations(tensor: Tensor) -> int:
    return math.prod(usual(axis.extent) for axis in tensor.term_axes) * operations_per_point(tensor)


def operations_per_point(tensor: Tensor) -> int:
    if tensor.body is None:
        return 0
    parts = nodes(tensor.body)
    addressing = {id(node) for load in parts if isinstance(load, Load) for node in nodes(*load.operands)}
    return bool(tensor.reduction) + sum(
        isinstance(node, Operation)
        and node.name not in _MOVES
        and node.dtype != "bool"
        and id(node) not in addressing
        for node in parts
    )


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
