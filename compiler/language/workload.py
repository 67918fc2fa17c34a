"""A workload: a graph of tensors with named inputs and outputs."""

from __future__ import annotations

import hashlib
import json
import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from ...runtime.errors import DefinitionError
from .. import limits
from ..diagnostics import explain
from ..documents import read_document, write_document
from . import serialization
from .expression import Load, Operation, nodes
from .reductions import checked_text
from .tensor import Tensor

_FORMAT, _VERSION = "kernelfarm workload", 1


class Workload:
    """What a kernel computes. Two workloads are equal if they differ at most in their names."""

    def __init__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], name: str = "kernel") -> None:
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

    @cached_property
    def structural_hash(self) -> str:
        """A digest of everything but the names, the same in every process and release."""
        return _digest(serialization.encode(self.tensors, self.outputs))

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
        """How much arithmetic the definition asks for. A multiply-add counts as two, moving data as none."""
        return sum(map(stage_operations, self.tensors))

    def to_json(self) -> str:
        names = [
            [tensor.name, *(axis.name for axis in tensor.axes + tensor.reduce_axes)]
            for tensor in self.tensors
        ]
        content = {"name": self.name, "names": names, **serialization.encode(self.tensors, self.outputs)}
        return write_document(_FORMAT, _VERSION, content)

    @staticmethod
    def from_json(text: str | bytes) -> Workload:
        """Load a saved workload. It passes the same checks as one defined in Python, and no code is run."""
        with read_document(text, _FORMAT, _VERSION) as content:
            return Workload(*serialization.decode(content), name=content["name"])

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
    return math.prod(axis.extent for axis in tensor.axes + tensor.reduce_axes) * _arithmetic(tensor)


def _arithmetic(tensor: Tensor) -> int:
    if tensor.body is None:
        return 0
    parts = nodes(tensor.body)
    addressing = {id(node) for load in parts if isinstance(load, Load) for node in nodes(*load.operands)}
    return bool(tensor.reduction) + sum(
        isinstance(node, Operation)
        and node.name not in ("cast", "reinterpret", "select", "lookup")
        and node.dtype != "bool"
        and id(node) not in addressing
        for node in parts
    )


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
