"""Modules: compiled kernels to call, time and store."""

from __future__ import annotations

import os
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ..backend import FastCall, LoadedKernel, OwnMemory, backend_for
from ..counters import EMULATED, Counters, calls_to_count, none_counted
from ..errors import ArgumentError, suggest
from ..files import write_atomically
from ..pytorch.tensors import mark_written, require_pytorch, viewer
from ..targets.target import Target
from ..text import escaped
from . import arguments, updating
from . import file as module_file
from .arguments import Array
from .manifest import Kernel, Parameter
from .plan import ModulePlan
from .profile import Profile, plan_of, time_steps, with_timestamps
from .sizes import Shape, inputs_give_sizes, sizes_from_shapes, with_own_sizes
from .state import InProcessState
from .timing import Timing
from .weights import Weights

_C_SUFFIXES = (".o", ".so")
# Names that promise something other than a module file.
_OTHER_FORMAT = re.compile(
    r"\.(a|lib|obj|dll|dylib|so\.[\d.]+|tar|c|cc|cpp|cu|h|py|s|asm|ll|ptx|cubin)$", re.IGNORECASE
)
# How many combinations of sizes a module remembers having worked out.
_CALLS_KEPT = 4096


class Module:
    """Machine code for kernels, or for a model with its weights. `kf.build`, `kf.compile` and `kf.load` make
    one.

    It is loaded into the process at its first call, so a module for another machine can still be inspected,
    stored and sent to a device. Any number of threads may call it at once.
    """

    def __init__(self, target: Target, kernels: tuple[Kernel, ...], code: bytes, ir: str) -> None:
        self.target = target
        self.kernels = tuple(kernels)
        self.code = code
        self._ir = ir
        self._weights: Weights | None = None
        self._bound: Mapping[str, Array] = {}
        # The loaded kernel's own list, once there is one.
        self._fast_calls: list[FastCall] = []
        # What is loaded on each of this machine's devices but the first.
        self._loaded_elsewhere: dict[int, LoadedKernel] = {}
        self._selections: dict[str, Module] = {}
        # For a kernel with sizes, the module of fixed shapes that serves each kind of call; and its way back.
        self._sized: dict[object, Module] = {}
        self._general: Callable[[], Module | None] = lambda: None

    def __call__(
        self, /, *inputs: object, out: object = None, threads: int | None = None, **named: object
    ) -> Any:
        """Run the kernel on inputs given by position or name. Return its output, or a tuple of several.

        Sizes are read from the arrays' shapes. One that no shape gives is passed by name.
        """
        # A kernel may take only microseconds, so the usual call makes no other call to Python code.
        try:
            fast = self._fast_calls.pop()
        except IndexError:
            return self._convert_and_call(inputs, named, out, threads)
        try:
            names = fast.input_names
            if threads is fast.requested_threads and len(inputs) + len(named) == len(names):
                given = (*inputs, *map(named.get, names[len(inputs) :])) if named else inputs
                if out is None:
                    outputs = tuple(map(arguments.allocate, fast.outputs))
                else:
                    outputs = out if type(out) is tuple else (out,)
                if fast.try_call(given, outputs):
                    return outputs[0] if len(outputs) == 1 else outputs
                if view := viewer():
                    if out is not None:
                        mark_written(outputs)
                        outputs = tuple(map(view, outputs))
                    if fast.try_call(tuple(map(view, given)), outputs):
                        return outputs[0] if len(outputs) == 1 else outputs
        finally:
            self._fast_calls.append(fast)
        return self._convert_and_call(inputs, named, out, threads)

    def time(
        self,
        /,
        *inputs: object,
        threads: int | None = None,
        flush: bool = False,
        seconds: float = 0.2,
        counters: bool = False,
        **named: object,
    ) -> Timing:
        """Time the kernel in native code for about `seconds`, with its constant inputs already packed.

        With `flush`, each call starts with cold caches. With `counters`, some more calls are made to fill in
        the result's `counters`: cycles, instructions, misses and so on.
        """
        counters, named = option_or_input(self._kernel, counters, named)
        fixed, given = self._for_call(inputs, named)
        tensors = fixed._arrays(given)
        timing = fixed._loaded.time(tensors, threads=threads, flush=flush, seconds=_check_seconds(seconds))
        if not counters:
            return timing
        calls = calls_to_count(seconds, timing.median, apart=flush)
        return replace(timing, counters=fixed._count(tensors, threads, flush, calls))

    @property
    def plan(self) -> ModulePlan:
        """The steps of a call, and the memory that they use. Print it, or read its fields."""
        return plan_of(self._kernel)

    def profile(
        self,
        /,
        *inputs: object,
        threads: int | None = None,
        seconds: float = 0.5,
        counters: bool = False,
        **named: object,
    ) -> Profile:
        """Time each step inside whole calls, for about `seconds`. Print the result, or read its fields.

        With `counters`, the result and each of its steps has them, as for `time`.
        """
        counters, named = option_or_input(self._kernel, counters, named)
        (fixed, given), seconds = self._for_call(inputs, named), _check_seconds(seconds)
        tensors = fixed._arrays(given)
        profile = fixed._profile(tensors, threads, seconds)
        if not counters:
            return profile
        whole = fixed._count(tensors, threads, False, calls_to_count(seconds, profile.seconds, apart=False))
        if not (whole and self._kernel.plan):
            return profile._with_counters(whole, [])
        calls = calls_to_count(seconds, profile.seconds, apart=True)
        return profile._with_counters(
            whole, fixed._profiler._loaded.count_steps(tensors, threads=threads, calls=calls)
        )

    def bind(self, /, **inputs: object) -> Module:
        """A module with copies of these inputs fixed. Constants are packed once, when all are bound."""
        kernel = self._kernel
        free = {parameter.name: parameter for parameter in kernel.inputs if parameter.name not in self._bound}
        bound = dict(self._bound)
        for name, value in inputs.items():
            if name not in free:
                raise ArgumentError(f"{kernel.name} has no unbound input {name!r}. {suggest(name, free)}")
            if any(kernel.inputs[old].name == name for _, old in kernel.updates):
                raise ArgumentError(f"{kernel.name} updates input {name} in place, so it cannot be bound.")
            parameter = with_own_sizes(kernel, free[name], arguments.shape_of(kernel, free[name], value))
            bound[name] = arguments.aligned_copy(parameter, self._array(parameter, value))
        return _restore(self.target, self.kernels, self.code, self._ir, bound, self._weights)

    def with_state(self, values: Mapping[str, object] = {}, /, **named: object) -> InProcessState[Any]:
        """A new state for this module's calls to update in place. `values` are as for its `reset`."""
        state = backend_for(self.target.kind).state_class(self, self._kernel, self._bound)
        state.reset(values, **named)
        return state

    def to_torch(self) -> Any:
        """The module as a `torch.nn.Module` that returns tensors. It also works inside `torch.compile`."""
        require_pytorch("to_torch")
        from ..pytorch.layer import Layer

        return Layer(self)

    def __getitem__(self, name: str) -> Module:
        """One of the module's kernels, as a module."""
        kernels = {kernel.name: kernel for kernel in self.kernels}
        if name not in kernels:
            raise ArgumentError(f"the module has no kernel {name!r}. {suggest(str(name), kernels)}")
        if len(kernels) == 1:
            return self
        if name not in self._selections:
            self._selections[name] = Module(self.target, (kernels[name],), self.code, self._ir)
        return self._selections[name]

    def source(self, form: str = "ll") -> str:
        """The module's LLVM IR ("ll") or assembly ("asm"), which for a GPU is also called "ptx"."""
        return backend_for(self.target.kind).source(self._contents(), form)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `kf.load` or, if its name ends in .o or .so, one for C with a header beside it.

        An existing file is replaced only by a complete one.
        """
        destination = Path(path).expanduser()
        if destination.suffix.lower() in _C_SUFFIXES:
            self._check_unbound()
            backend_for(self.target.kind).export(self._contents(), destination)
        elif _OTHER_FORMAT.search(destination.name):
            raise ArgumentError(
                f"cannot write {path}: the formats are .kfm for kf.load, and .o and .so for C."
            )
        else:
            write_atomically(destination, self._encode())

    def to_bytes(self, *, source: bool = True) -> bytes:
        return b"".join(self._encode(source=source))

    @staticmethod
    def from_bytes(data: bytes) -> Module:
        return module_of(module_file.decode(bytes(data), "the data"))

    def __reduce__(self) -> tuple[Callable[..., Module], tuple[object, ...]]:
        return _restore, (self.target, self.kernels, self.code, self._ir, self._bound, self._weights)

    def __repr__(self) -> str:
        def signature(kernel: Kernel) -> str:
            inputs, outputs = (
                ", ".join(
                    f"{each.name}: {each.dtype}{kernel.shape_text(each)}"
                    for each in group
                    if each.name not in self._bound
                )
                for group in (kernel.inputs, kernel.outputs)
            )
            return f"{kernel.name}({inputs}) -> {outputs}"

        return escaped(f"<Module {'; '.join(map(signature, self.kernels))} for {self.target}>")

    @cached_property
    def _kernel(self) -> Kernel:
        if len(self.kernels) > 1:
            names = ", ".join(kernel.name for kernel in self.kernels)
            raise ArgumentError(
                f"the module has several kernels ({names}). Choose one: module[{self.kernels[0].name!r}]."
            )
        return self.kernels[0]

    @cached_property
    def _loaded(self) -> LoadedKernel:
        if general := self._general():
            return general._loaded.at(self._kernel)
        loaded = backend_for(self.target.kind).load(self._contents(), self._bound)
        # A fast call takes the sizes of an earlier one whose inputs had the same shapes.
        if not self._kernel.updates and inputs_give_sizes(self._kernel):
            self._fast_calls = loaded.fast_calls
        return loaded

    @cached_property
    def _own_memory(self) -> OwnMemory | None:
        backend = backend_for(self.target.kind)
        return backend.own_memory() if hasattr(backend, "own_memory") else None

    def _loaded_on(self, number: int) -> LoadedKernel:
        if not number:
            return self._loaded
        if general := self._general():
            return general._loaded_on(number).at(self._kernel)
        if number not in self._loaded_elsewhere:
            backend: Any = backend_for(self.target.kind)
            self._loaded_elsewhere[number] = backend.load(self._contents(), self._bound, number)
        return self._loaded_elsewhere[number]

    def _at(self, sizes: Sequence[int], stored: Mapping[int, Shape] = {}) -> Module:
        """The module for calls with these sizes, as in `Kernel.at`. It shares all that this one loads."""
        if not (self._kernel.sizes or stored):
            return self
        fixed = _restore(
            self.target, (self._kernel.at(sizes, stored),), self.code, "", self._bound, self._weights
        )
        fixed._general = weakref.ref(self)
        return fixed

    @cached_property
    def _profiler(self) -> Module:
        profiler = _restore(self.target, (with_timestamps(self._kernel),), self.code, "", {}, self._weights)
        if general := self._general():
            profiler._general = weakref.ref(general._profiler)
        return profiler

    def _count(self, tensors: list[Array], threads: int | None, flush: bool, calls: int) -> Counters:
        if self.target.emulated:
            return none_counted(EMULATED)
        return self._loaded.count(tensors, threads=threads, flush=flush, calls=calls)

    def _profile(self, tensors: list[Array], threads: int | None, seconds: float) -> Profile:
        if not self._kernel.plan:
            timing = self._loaded.time(tensors, threads=threads, flush=False, seconds=seconds)
            return Profile.of(self.plan, [timing.median], timing.emulated)
        outputs = updating.new_outputs(self._profiler._kernel, tensors)

        def timestamps() -> Array:
            self._profiler._loaded.run(tensors, outputs, threads)
            return outputs[-1]

        return Profile.of(self.plan, time_steps(timestamps, seconds), self.target.emulated)

    def _with_weights(self, weights: Weights) -> Module:
        return _restore(self.target, self.kernels, self.code, self._ir, self._bound, weights)

    def _contents(self, *, source: bool = True) -> module_file.Contents:
        return module_file.Contents(
            self.target, self.kernels, self.code, self._ir if source else "", self._weights
        )

    def _encode(self, *, source: bool = True, detach: bool = False) -> list[bytes | memoryview]:
        self._check_unbound()
        return module_file.encode(self._contents(source=source), detach=detach)

    def _for_call(
        self, inputs: tuple[object, ...], named: Mapping[str, object], out: object = None
    ) -> tuple[Module, Sequence[object]]:
        """The module at the call's sizes, and all its inputs as they were given."""
        kernel, bound, fixed = self._kernel, self._bound, self
        inputs, named = by_name(inputs, named)
        named, sizes = arguments.split_sizes(kernel, named) if named else (named, {})
        given = arguments.in_order(kernel, inputs, named, bound)
        if kernel.sizes:
            shapes = arguments.shapes_of_call(kernel, given, out)
            # A size of the wrong type must not pass for an equal one of the right type.
            key = (shapes, repr(sizes)) if sizes else shapes
            if (known := self._sized.get(key)) is None:
                if len(self._sized) >= _CALLS_KEPT:
                    self._sized.clear()
                known = self._sized[key] = self._at(sizes_from_shapes(kernel, shapes, sizes))
            fixed = known
        return fixed, given

    def _arrays(self, given: Sequence[object]) -> list[Array]:
        return list(map(self._array, self._kernel.inputs, given))

    def _array(self, parameter: Parameter, value: object) -> Array:
        if memory := self._own_memory:
            value = memory.to_host(value, parameter, f"input {parameter.name} of {self._kernel.name}")
        return arguments.check_input(self._kernel, parameter, value)

    def _check_unbound(self) -> None:
        if self._bound:
            raise ArgumentError(
                f"a module's file holds no inputs, so it would lose the bound {', '.join(self._bound)}. "
                "Use the module as it was before bind, and bind afterwards."
            )

    def _convert_and_call(
        self, inputs: tuple[object, ...], named: Mapping[str, object], out: object, threads: int | None
    ) -> Any:
        fixed, given = self._for_call(inputs, named, out)
        kernel, memory = fixed._kernel, self._own_memory
        if memory and (
            results := memory.call(fixed._loaded_on, self._kernel, kernel, given, out, self._bound, threads)
        ):
            return arguments.as_result(results)
        tensors = fixed._arrays(given)
        if out is None and not kernel.updates:
            outputs = [arguments.allocate(parameter) for parameter in kernel.outputs]
            fixed._loaded.run(tensors, outputs, threads)
            return arguments.as_result(outputs)
        outputs = arguments.check_outputs(
            kernel, updating.default_outputs(self._kernel, kernel, given) if out is None else out
        )
        written = []
        for position, (parameter, output) in enumerate(
            zip(kernel.outputs, outputs, strict=True), len(tensors)
        ):
            others = [
                array for array, owner in zip(tensors, kernel.storage, strict=False) if owner != position
            ]
            is_usable = arguments.can_write_directly(parameter, output, others)
            written.append(output if is_usable else arguments.allocate(parameter))
        updating.start_from_inputs(kernel, tensors, written)
        fixed._loaded.run(tensors, written, threads)
        for output, result in zip(outputs, written, strict=True):
            if output is not result:
                output[...] = result
        return arguments.as_result(outputs)


def load(path: str | os.PathLike[str]) -> Module:
    """Read a module that `Module.save` or `kernelfarm build` wrote. It is machine code: trust its origin."""
    try:
        with Path(path).expanduser().open("rb") as file:
            return module_of(module_file.read(file, str(path)))
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}.") from None


def by_name(
    inputs: tuple[object, ...], named: Mapping[str, object]
) -> tuple[tuple[object, ...], Mapping[str, object]]:
    """Unpack inputs that were given as one dictionary, in which even the name `out` is an input's."""
    if len(inputs) == 1 and not named and isinstance(inputs[0], Mapping):
        return (), {str(name): value for name, value in inputs[0].items()}
    return inputs, named


def option_or_input(
    kernel: Kernel, counters: object, named: dict[str, object]
) -> tuple[bool, dict[str, object]]:
    """An input named `counters` can be given by its name, as it could before there was such an option."""
    if isinstance(counters, bool):
        return counters, named
    if all(each.name != "counters" for each in kernel.inputs):
        raise ArgumentError(f"counters must be True or False, not {counters!r:.80}.")
    return False, named | {"counters": counters}


def _check_seconds(seconds: object) -> float:
    if not isinstance(seconds, int | float) or not 0 <= seconds <= 3600:
        raise ArgumentError(f"seconds must be a number from 0 to 3600, not {seconds!r}.")
    return seconds


def module_of(contents: module_file.Contents) -> Module:
    return _restore(contents.target, contents.kernels, contents.code, contents.ir, {}, contents.weights)


def _restore(
    target: Target,
    kernels: tuple[Kernel, ...],
    code: bytes,
    ir: str,
    bound: Mapping[str, Array],
    weights: Weights | None = None,
) -> Module:
    module = Module(target, kernels, code, ir)
    module._bound, module._weights = bound, weights
    return module
