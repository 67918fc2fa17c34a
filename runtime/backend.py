"""What the runtime needs from each kind of target, and the table that finds it.

Code outside a back end's own folder never asks what kind a target is. It asks `backend_for(target.kind)` to
do the work. To add a kind, write a `RuntimeBackend` in a new folder and add one line to `BACKENDS`.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Protocol, cast

from .errors import TargetError, suggest

if TYPE_CHECKING:
    from pathlib import Path

    from .counters import Counters
    from .module.arguments import Array
    from .module.file import Contents
    from .module.manifest import Kernel, Parameter
    from .module.state import InProcessState
    from .module.timing import Timing
    from .targets.target import Target

# Each kind of target, and its back end as "module:Class". A back end is imported when it is first needed.
BACKENDS = {
    "llvm": "kernelfarm.runtime.cpu.backend:CpuRuntime",
    "cuda": "kernelfarm.runtime.cuda.backend:CudaRuntime",
}


@dataclass(frozen=True, kw_only=True)
class MachineSettings:
    """How to set up LLVM's code generator for one target. The defaults are llvmlite's."""

    cpu: str
    features: str = ""
    optimization_level: int = 2
    relocation_model: str = "default"
    code_model: str = "jitdefault"
    abi: str = ""
    # Passes to turn off, each by the name in LLVM's option -disable-NAME.
    disabled_passes: tuple[str, ...] = ()
    # IR for the helper functions that the code generator may call and that a C library lacks.
    helper_ir: str = ""


class FastCall(Protocol):
    """A call from Python whose arguments are checked in native code. It serves one thread at a time."""

    # The inputs that are not bound, in order.
    input_names: list[str]
    # The outputs, at the sizes that it serves.
    outputs: tuple[Parameter, ...]
    # It serves only calls whose `threads` argument is this very object.
    requested_threads: object
    # Takes the inputs and the outputs. It runs the kernel, or returns False if an array needs converting.
    try_call: Callable[[tuple[object, ...], tuple[object, ...]], bool]


class LoadedKernel(Protocol):
    """A kernel that is ready to run in this process. Any number of threads may use it at once.

    The arrays that it is given have been checked, and are dense but for their pitches. `inputs` includes
    the bound ones. An output that updates an input starts out with its content. `threads` is as the user
    gave it.
    """

    # Those that no thread is using. `Module` pops one, tries it and puts it back. The list may stay empty.
    fast_calls: list[FastCall]

    def at(self, kernel: Kernel) -> LoadedKernel:
        """What runs the calls of a kernel from `Kernel.at`. It shares this one's code and memory."""

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], threads: int | None) -> None: ...

    def time(self, inputs: Sequence[Array], *, threads: int | None, flush: bool, seconds: float) -> Timing:
        """Time calls for about `seconds`, with the packing of constants off the clock."""

    def count(self, inputs: Sequence[Array], *, threads: int | None, flush: bool, calls: int) -> Counters:
        """The counters of so many calls, after a warm-up. It names those that it lacks, and why."""

    def count_steps(self, inputs: Sequence[Array], *, threads: int | None, calls: int) -> list[Counters]:
        """The same for each step, if this is a model's profiling entry point. It may give none."""


class OwnMemory(Protocol):
    """Takes tensors that are in a device's own memory, where NumPy cannot see them."""

    def to_host(self, value: object, parameter: Parameter, subject: str) -> object:
        """A copy on the host of such a tensor. Anything else is returned as it is."""

    def call(
        self,
        load: Callable[[int], LoadedKernel],
        declared: Kernel,
        kernel: Kernel,
        given: Sequence[object],
        out: object,
        bound: Mapping[str, Array],
        threads: int | None,
    ) -> Sequence[object] | None:
        """Make a call and return its outputs; or return None if no argument is such a tensor.

        `load` takes a device's number. `kernel` is the `declared` one at the call's sizes. The inputs are
        unchecked, and include the bound ones.
        """


class RuntimeBackend(Protocol):
    """Reading a target imports this object's module, so its methods import NumPy, LLVM and any driver.

    If its devices have memory of their own, it also has `own_memory()`, which gives an `OwnMemory`. Its
    `load` then takes a device's number too.
    """

    @property
    def target_class(self) -> type[Target]:
        """The dataclass that a stored target of this kind is read into."""

    @property
    def hardware_fields(self) -> tuple[str, ...]:
        """The attributes of a target that describe its caches and registers to a user."""

    def parse_target(self, options: Mapping[str, Any]) -> Target:
        """The target for options such as {"mcpu": "haswell"}, whose names are lower case with hyphens."""

    def own_target(self, number: int = 0) -> Target:
        """That of one of this machine's own devices of the kind. Raises TargetError if it has none."""

    def machine_settings(self, target: Target) -> MachineSettings: ...

    def load(self, contents: Contents, bound: Mapping[str, Array]) -> LoadedKernel:
        """Load one kernel, whose `bound` inputs never change. Raises TargetError if it cannot run here."""

    @property
    def state_class(self) -> type[InProcessState[Any]]:
        """What `with_state` makes. It keeps the state where the kernels run."""

    def source(self, contents: Contents, form: str) -> str:
        """A module as text, in a form such as "ll" or "asm". Raises ArgumentError for one that it lacks."""

    def export(self, contents: Contents, path: Path) -> None:
        """Write a .o or a .so file with its C header, or raise ArgumentError."""

    def build_self_test(self, target: Target, kernel: Kernel) -> tuple[Kernel, bytes]:
        """The completed manifest and the code of `kernel`, which is to square 16 float32 numbers.

        A device proves itself with this, and has no compiler to build it with.
        """


def backend_for(kind: str) -> RuntimeBackend:
    check_kind(kind)
    return _instantiate(BACKENDS[kind])


def check_kind(kind: str) -> None:
    if kind not in BACKENDS:
        raise TargetError(f"{kind!r} is not a kind of target. {suggest(kind, BACKENDS)}")


@cache
def _instantiate(location: str) -> RuntimeBackend:
    module, _, name = location.partition(":")
    return cast(RuntimeBackend, getattr(importlib.import_module(module), name)())
