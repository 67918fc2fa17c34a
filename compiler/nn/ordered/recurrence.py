"""A recurrence from a function that defines one step, with any number of states.

The function is called once, on placeholders. Each stage that depends on them then gets the steps as a first
axis. The language's recurrence has a single state, so the states are joined along a second axis.
"""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from ....runtime.dtypes import DType
from ...language.expression import Expression, Index, Load, Operand, Operation, rewrite
from ...language.functions import cast, if_then_else, reinterpret
from ...language.linear import Extent, Variable
from ...language.operations import OPERATIONS, index_arithmetic
from ...language.ordered.functions import previous, recur
from ...language.ordered.nodes import Scan
from ...language.tensor import Tensor, define, placeholder, producers_first
from .. import arguments
from ..arguments import operator
from ..indexing import clamped
from ..stages import Indices, stage


@operator
def recurrence(
    length: Extent,
    initial: Sequence[Tensor],
    step: Callable[..., Sequence[Tensor]],
    *,
    reverse: bool = False,
    name: str = "recurrence",
) -> list[Tensor]:
    """Run `step(t, *states)` for each t below `length`, starting from the `initial` states.

    It returns the new states, and then any other tensors to keep. For each of those, the result has a tensor
    with the steps as a first axis. With `reverse`, t counts down.
    """
    if not isinstance(initial, tuple | list) or not callable(step):
        arguments.refuse("initial must be a list of tensors, and step a function.")
    starts, reverse = (
        arguments.tensors("initial", initial) if initial else [],
        arguments.flag("reverse", reverse),
    )
    counter = placeholder((), DType.INT32, "t")
    states = [placeholder(each.shape, each.dtype, each.name) for each in starts]
    try:
        inspect.signature(step).bind(counter, *states)
    except TypeError as error:
        arguments.refuse(f"step must take t and {len(states)} state{'s' * (len(states) != 1)}: {error}.")
    results = arguments.tensors("the result of step", step(counter[()], *states))
    if [(each.shape, each.dtype) for each in results[: len(states)]] != [
        (each.shape, each.dtype) for each in states
    ]:
        arguments.refuse(f"step must first return states like {starts}, but returns {results}.")

    # A result that needs no state, such as a check of an index, is computed for all steps at once.
    following = set(states)
    for tensor in producers_first(results):
        following |= {tensor} if following.intersection(tensor.sources) else set()
    kept = [number for number, each in enumerate(results) if number < len(states) or each in following]
    readers: dict[int, _Reader] = {}
    steps = _Steps(length, counter)
    if kept:
        readers = dict(
            zip(
                kept,
                _run(steps, starts, states, [results[each] for each in kept], reverse, name),
                strict=True,
            )
        )
    steps.lift([each for number, each in enumerate(results) if number not in kept])

    def unpacked(number: int) -> Tensor:
        read = readers.get(number, functools.partial(steps.read, results[number]))
        return stage(
            (length, *results[number].shape), lambda index: read(index[0], index[1:]), f"{name}{number}"
        )

    return list(map(unpacked, range(len(results))))


def _run(
    steps: "_Steps",
    starts: list[Tensor],
    states: list[Tensor],
    results: list[Tensor],
    reverse: bool,
    name: str,
) -> list["_Reader"]:
    """Define the carry, the step and the recurrence. Returns a reader of each result's history."""
    joint = _Joint(results)
    shape = (steps.length, *joint.shape)

    def start(number: int, index: Sequence[Operand]) -> Expression:
        return starts[number][tuple(index)] if number < len(starts) else cast(0, results[number].dtype)

    carry = stage(shape, lambda index: previous(joint.joined(index[1:], start)), f"{name}_previous", ["t"])
    steps.readers |= {state: joint.reader(carry, number) for number, state in enumerate(states)}
    steps.lift(results)

    def element(index: Indices) -> Expression:
        t = index[0]
        return recur(
            joint.joined(index[1:], lambda number, own: steps.read(results[number], t, own)),
            t,
            reverse=reverse,
        )

    history = stage(shape, element, name, ["t"])
    return [joint.reader(history, number) for number in range(len(results))]


#: An element of some tensor of a step, given the step and the element's own index.
_Reader = Callable[[Expression, Sequence[Operand]], Expression]


class _Steps:
    """The stages of a step, each redefined for all steps at once."""

    def __init__(self, length: Extent, counter: Tensor) -> None:
        self.length = length
        self.readers: dict[Tensor, _Reader] = {counter: lambda t, index: t}

    def read(self, tensor: Tensor, t: Expression, index: Sequence[Operand]) -> Expression:
        return self.readers[tensor](t, index) if tensor in self.readers else tensor[tuple(index)]

    def lift(self, results: Sequence[Tensor]) -> None:
        for tensor in producers_first(results):
            if tensor not in self.readers and any(source in self.readers for source in tensor.sources):
                self._lift(tensor)

    def _lift(self, tensor: Tensor) -> None:
        if tensor.is_ordered and not isinstance(tensor.body, Scan):
            arguments.refuse(
                f"a step cannot hold a scatter, a sort or another recurrence, as stage {tensor.name} is."
            )
        axis = Variable("t", self.length)

        def change(node: Expression) -> Expression:
            if isinstance(node, Load):
                return self.read(node.tensor, Index(axis.form), node.operands)
            # The step was data until now, so arithmetic on it may have become linear.
            if isinstance(node, Operation) and node.name in OPERATIONS:
                linear = index_arithmetic(node.name, list(node.operands))
                return node if linear is None or linear.dtype is not node.dtype else linear
            return node

        body, *init = (rewrite(part, change) for part in tensor.expressions)
        reduction = tensor.reduction and replace(tensor.reduction, init=init[0] if init else None)
        lifted = define(tensor.name, (axis, *tensor.axes), body, reduction)
        self.readers[tensor] = lambda t, index: lifted[t, *index]


class _Joint:
    """Tensors as one: stacked if they have one shape, and else flattened and joined. If their dtypes differ,
    it holds their bits.
    """

    def __init__(self, parts: Sequence[Tensor]) -> None:
        self._parts, self._is_stacked = parts, all(each.shape == parts[0].shape for each in parts)
        self._holds_bits = any(each.dtype is not parts[0].dtype for each in parts)
        rows = (1 if self._is_stacked else math.prod(each.shape) for each in parts)
        self._starts = list(itertools.accumulate(rows, initial=0))
        self.shape = (self._starts[-1], *(parts[0].shape if self._is_stacked else ()))

    def joined(self, index: Indices, element: Callable[[int, Sequence[Operand]], Expression]) -> Expression:
        """The joint's element, from a function that gives a numbered part's."""

        def of_part(number: int) -> Expression:
            shape, offset = self._parts[number].shape, index[0] - self._starts[number]
            unravelled = (
                offset // math.prod(shape[axis + 1 :]) % extent for axis, extent in enumerate(shape)
            )
            value = element(number, index[1:] if self._is_stacked else list(unravelled))
            return _bits(value) if self._holds_bits else value

        value = of_part(len(self._parts) - 1)
        for number in reversed(range(len(self._parts) - 1)):
            value = if_then_else(index[0] < self._starts[number + 1], of_part(number), value)
        return value

    def reader(self, joint: Tensor, number: int) -> _Reader:
        """Reads a numbered part from a tensor that holds the joint for each step."""
        part, start = self._parts[number], self._starts[number]

        def read(t: Expression, index: Sequence[Operand]) -> Expression:
            if self._is_stacked:
                value = joint[t, start, *index]
            else:
                # A gather is clamped to its own axis, which the joint lacks.
                own = [_inside(each, extent) for each, extent in zip(index, part.shape, strict=True)]
                value = joint[
                    t, start + sum(each * math.prod(part.shape[axis + 1 :]) for axis, each in enumerate(own))
                ]
            return _from_bits(value, part.dtype) if self._holds_bits else value

        return read


def _inside(position: Operand, extent: int) -> Operand:
    return position if isinstance(position, Index) else clamped(cast(position, DType.INT64), extent)


def _bits(value: Expression) -> Expression:
    return cast(reinterpret(value, f"int{value.dtype.bits}") if value.dtype.is_float else value, DType.INT64)


def _from_bits(bits: Expression, dtype: DType) -> Expression:
    return reinterpret(cast(bits, f"int{dtype.bits}"), dtype) if dtype.is_float else cast(bits, dtype)
