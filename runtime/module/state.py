"""A module that keeps its state between calls, as a decoder does its cache."""

from __future__ import annotations

import mmap
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, TypeVar

import numpy as np

from ..errors import ArgumentError, suggest
from ..text import escaped
from . import arguments
from .arguments import Array, prefix
from .manifest import Kernel, Parameter
from .profile import Profile
from .sizes import Shape, sizes_from_shapes, with_own_sizes
from .timing import Timing

if TYPE_CHECKING:
    from .module import Module

Buffer = TypeVar("Buffer")
Result = TypeVar("Result")


class StatefulModule(ABC, Generic[Buffer]):
    """What `with_state` returns. A call takes and returns only the tensors that are not state.

    Each tensor of the state lies in a buffer with room for it to grow to its capacity, and is updated there.
    A call that is refused leaves the state as it was. Calls from several threads take turns.
    """

    def __init__(self, module: Any, kernel: Kernel, bound: Mapping[str, Array]) -> None:
        if not kernel.updates:
            raise ArgumentError(
                f"{kernel.name} has no state. Name it with state= when you make a model, or with updates= "
                "when you make a workload."
            )
        self._module, self._kernel, self._bound, self._lock = module, kernel, bound, threading.Lock()
        self._slots = {kernel.inputs[old].name: _Slot(kernel, old, new) for new, old in kernel.updates}
        updaters = {new for new, _ in kernel.updates}
        #: The kernel as a caller sees it.
        self._outer = replace(
            kernel,
            inputs=tuple(each for each in kernel.inputs if each.name not in self._slots),
            outputs=tuple(each for number, each in enumerate(kernel.outputs) if number not in updaters),
            updates=(),
        )
        self._buffers: dict[str, Buffer] = {}
        self._shapes: dict[str, Shape] = {}

    def __call__(
        self, /, *inputs: object, out: object = None, threads: int | None = None, **named: object
    ) -> Any:
        """Run on the inputs that are not state, and update that. Return the other output, or a tuple."""
        return self._call(inputs, named, out, threads=threads)

    def reset(self, values: Mapping[str, object] = {}, /, **named: object) -> None:
        """Start again from copies of these values. The rest are empty if they grow, and otherwise zeros."""
        kernel, buffers, shapes = self._kernel, {}, {}
        if not isinstance(values, Mapping):
            raise ArgumentError(
                f"the state of {kernel.name} is given by name, as in {next(iter(self._slots))}=..., or as a "
                f"dictionary; got {type(values).__name__}."
            )
        for name, value in {**values, **named}.items():
            if name not in self._slots:
                raise ArgumentError(f"{kernel.name} has no state {name!r}. {suggest(str(name), self._slots)}")
            slot = self._slots[name]
            parameter = with_own_sizes(kernel, slot.old, arguments.shape_of(kernel, slot.old, value))
            array = arguments.check_input(kernel, parameter, value)
            buffers[name], shapes[name] = self._allocate(slot.room_for(array.shape), array), array.shape
        with self._lock:
            self._buffers, self._shapes = buffers, shapes

    @property
    def state(self) -> dict[str, Array]:
        """A copy of the state, by the names of its inputs. What no call or `reset` has set is left out."""
        with self._lock:
            return {name: self._value(name).copy() for name in self._shapes}

    def time(self, /, *inputs: object, **named: Any) -> Timing:
        """As `Module.time`, for the next call. The state stays as it is."""
        return self._measure(self._module.time, inputs, named)  # type: ignore[no-any-return]

    def profile(self, /, *inputs: object, **named: Any) -> Profile:
        """As `Module.profile`, for the next call. The state stays as it is."""
        return self._measure(self._module.profile, inputs, named)  # type: ignore[no-any-return]

    def __copy__(self) -> Self:
        """A fork. Python's own copy would share the buffers, and each would overwrite the other's state."""
        fork = type(self)(self._module, self._kernel, self._bound)
        with self._lock:
            for name, shape in self._shapes.items():
                fork._buffers[name] = self._allocate(self._slots[name].room_for(shape), self._value(name))
            fork._shapes = dict(self._shapes)
        return fork

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    def __reduce__(self) -> NoReturn:
        raise ArgumentError(
            f"{self._kernel.name} cannot be pickled with its state. Pickle the module and .state, and then "
            "call module.with_state(state)."
        )

    def __repr__(self) -> str:
        return escaped(f"<{self._kernel.name} with {len(self._slots)} of its inputs as state>")

    @abstractmethod
    def _allocate(self, room: Parameter, start: Array | None) -> Buffer:
        """Zeros, with `start` as their prefix."""

    @abstractmethod
    def _read(self, buffer: Buffer) -> Array: ...

    @abstractmethod
    def _run(
        self, sizes: Sequence[int], inputs: Sequence[Any], outputs: Sequence[Any], **options: Any
    ) -> None:
        """Run the kernel. Each of its tensors is an array that has been checked, or a buffer."""

    def _call(
        self, inputs: tuple[object, ...], named: Mapping[str, object], out: object, **options: Any
    ) -> Any:
        with self._lock:
            sizes, outer, arrays = self._check(inputs, named)
            results = None if out is None else arguments.check_outputs(outer, out)
            written = list(map(arguments.allocate, outer.outputs))
            buffers, shapes, outputs = dict(self._buffers), {}, list[Any](written)
            evaluated: dict[object, Shape] = {}
            for name, slot in self._slots.items():
                if slot.kind not in evaluated:
                    evaluated[slot.kind] = slot.new.shape_at(sizes)
                shapes[name] = evaluated[slot.kind]
                if name not in buffers:
                    buffers[name] = self._allocate(slot.room_for(shapes[name]), None)
                outputs.insert(slot.output_position, buffers[name])
            given: dict[str, Any] = {**arrays, **buffers}
            self._run(sizes, [given[each.name] for each in self._kernel.inputs], outputs, **options)
            self._buffers, self._shapes = buffers, shapes
        for result, value in zip(results or (), written, strict=False):
            result[...] = value
        return arguments.as_result(written if results is None else results)

    def _check(
        self, inputs: tuple[object, ...], named: Mapping[str, object]
    ) -> tuple[tuple[int, ...], Kernel, dict[str, Array]]:
        """The call's sizes; the kernel as the caller sees it at those; and the caller's inputs."""
        from .module import by_name  # which imports this module

        kernel, outer = self._kernel, self._outer
        inputs, named = by_name(inputs, named)
        if kept := next((name for name in named if name in self._slots), None):
            raise ArgumentError(f"input {kept} of {kernel.name} is state. To set it, use reset({kept}=...).")
        named, given_sizes = arguments.split_sizes(kernel, named)
        values = arguments.in_order(outer, inputs, named, self._bound)
        shapes = {
            each.name: arguments.shape_of(kernel, each, value)
            for each, value in zip(outer.inputs, values, strict=True)
        }
        # A decoder has dozens of caches that are all alike, and one of them tells as much as all.
        distinct = {(self._slots[name].kind, shape): name for name, shape in reversed(self._shapes.items())}
        shapes |= {name: shape for (_, shape), name in distinct.items()}
        causes: dict[str, str] = {}
        for name in (name for name in self._slots if name not in self._shapes):
            for size, value in self._slots[name].first_sizes(kernel).items():
                causes[size] = f"state {name}, which starts empty,"
                if (stated := given_sizes.setdefault(size, value)) != value:
                    raise ArgumentError(
                        f"in {kernel.name}, {causes[size]} gives {size} = {value}, not {stated!r:.80}."
                    )
        sizes = sizes_from_shapes(
            kernel, [shapes.get(each.name) for each in kernel.inputs], given_sizes, causes
        )
        outer = outer.at(sizes)
        pairs = zip(outer.inputs, values, strict=True)
        return sizes, outer, {each.name: arguments.check_input(kernel, each, value) for each, value in pairs}

    def _value(self, name: str) -> Array:
        return self._read(self._buffers[name])[prefix(self._shapes[name])]

    def _measure(
        self, method: Callable[..., Result], inputs: tuple[object, ...], named: dict[str, Any]
    ) -> Result:
        names = {each.name for each in self._kernel.inputs} | {each.name for each in self._kernel.sizes}
        options = {name: value for name, value in named.items() if name not in names}
        with self._lock:
            sizes, _, arrays = self._check(inputs, {name: named[name] for name in named if name in names})
            given: dict[str, object] = {
                name: each for name, each in arrays.items() if name not in self._bound
            }
            for name, slot in self._slots.items():
                given[name] = self._value(name) if name in self._shapes else _zeros(slot.old.at(sizes))
            return method(
                given | dict(zip((size.name for size in self._kernel.sizes), sizes, strict=True)), **options
            )


class InProcessState(StatefulModule[Buffer]):
    """The state of a module that this process runs. Each buffer has the `shape` of its room."""

    _module: Module

    def _run(
        self, sizes: Sequence[int], inputs: Sequence[Any], outputs: Sequence[Any], **options: Any
    ) -> None:
        stored = {slot.input_position: inputs[slot.input_position].shape for slot in self._slots.values()}
        stored |= {len(inputs) + new: stored[old] for new, old in self._kernel.updates}
        loaded = self._module._at(sizes, stored)._loaded
        loaded.run(self._passed(inputs), self._passed(outputs), options["threads"])

    def _passed(self, tensors: Sequence[Any]) -> Sequence[Any]:
        """As the loaded kernel takes them."""
        return tensors


class LocalState(InProcessState[Array]):
    def _allocate(self, room: Parameter, start: Array | None) -> Array:
        return with_room(room, start)

    def _read(self, buffer: Array) -> Array:
        return buffer


def with_room(room: Parameter, start: Array | None) -> Array:
    buffer = _zeros(room)
    if start is not None:
        buffer[prefix(start.shape)] = start
    return buffer


def _zeros(parameter: Parameter) -> Array:
    """The pages are not touched, so the part that a cache has yet to reach takes no memory."""
    try:
        return np.ndarray(
            parameter.shape, parameter.dtype.numpy, mmap.mmap(-1, max(parameter.bytes, 1), mmap.MAP_PRIVATE)
        )
    except (OSError, OverflowError):
        raise ArgumentError(f"cannot allocate {parameter.bytes:,} bytes for {parameter.name}.") from None


class _Slot:
    """One tensor of the state: an input, and the output that replaces it."""

    def __init__(self, kernel: Kernel, old: int, new: int) -> None:
        self.old, self.new = kernel.inputs[old], kernel.outputs[new]
        self.input_position, self.output_position = old, new
        #: Slots of one kind have the same shapes in every call.
        self.kind = repr((self.old.shape, self.old.extents, self.new.extents))
        ends = [size.least for size in kernel.sizes], [size.most for size in kernel.sizes]
        self._growing = {
            dimension
            for sizes in ends
            for dimension, extent in enumerate(self.new.shape_at(sizes))
            if extent != self.old.shape_at(sizes)[dimension]
        }
        if not all(self.old.extents and self.old.extents[each].sizes for each in self._growing):
            raise ArgumentError(
                f"input {self.old.name} of {kernel.name} cannot be state: its shape is fixed, and the output "
                "that replaces it is longer."
            )

    def room_for(self, shape: Shape) -> Parameter:
        room = (self.new.shape[each] if each in self._growing else n for each, n in enumerate(shape))
        return Parameter(self.old.name, tuple(room), self.old.dtype)

    def first_sizes(self, kernel: Kernel) -> dict[str, int]:
        """The sizes at which it is empty."""
        formulas, least = (
            [self.old.extents[each] for each in self._growing],
            [each.least for each in kernel.sizes],
        )
        if any(formula.value(least) > 0 for formula in formulas):
            raise ArgumentError(
                f"input {self.old.name} of {kernel.name} cannot be empty, so it needs a first value. Give "
                "one to with_state or reset, or declare its size with least=0."
            )
        return {kernel.sizes[each].name: least[each] for formula in formulas for each in formula.sizes}
