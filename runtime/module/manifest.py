"""What a module says about each of its kernels: enough to call it without the compiler.

Every function in a module has the C type

    int function(void **arguments, const int64_t *shapes, const struct context *context);

and returns 0 or a fault. `arguments` holds the inputs, then the outputs, then the block of prepared
constants, which holds the constant inputs packed into the kernel's own layout.
Tensors are dense, row-major and aligned to their element; no output overlaps another argument.

`shapes` holds the kernel's run-time sizes, and then the pitches of each input and each output. A pitch is the
extent in memory of one of a parameter's `pitched` dimensions, like BLAS's leading dimension. It exceeds the
dimension's own extent where the tensor is a prefix of a larger array. An output that updates an input has
that input's address and pitches. The caller checks all this, and may pass null if there is nothing to hold.

    struct context {
        void (*parallel_for)(const struct context *, task, void *closure, int64_t count);
        void *workspace;   // aligned to 64; common_bytes, then per_thread_bytes for each thread
        int64_t threads;
        void *pool;        // belongs to parallel_for
    };
    typedef void (*task)(void *closure, int64_t begin, int64_t end, int64_t thread);

`parallel_for` covers [0, count) with calls of `task`, and returns when all have. Calls that run at the same
time get different values of `thread`, all below `threads`. A task never calls `parallel_for`. With no
task, a count of -1 says that a model starts, and one of -2 that it ends.

A model is one such kernel, with a `plan`. Its block of prepared constants is the module's stored weights, and
its workspace holds its pools side by side. It has two more functions of the same type. `profile_symbol` takes
one more output, for timestamps. `pools_symbol` takes each pool as an argument after the weights, and no
workspace.

A GPU's model has no such functions. Its `calls` list its steps, and the runtime makes their launches. Its
inputs and outputs are in the GPU's memory, even if the first or the last step runs on the CPU.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ..dtypes import DType
from ..errors import ArgumentError, Error, KernelError
from ..text import escaped
from .formulas import Formula, Requirement, SizeRange
from .plan import ModulePlan

ALIGNMENT = 64

# The faults that the GPU simulator detects.
FAULTS = {
    1: "an access lies outside its buffer",
    2: "an access is not aligned",
    3: "two threads race on shared memory",
    4: "shared memory is used before its asynchronous copy has been waited for",
    5: "the threads of a block wait in different places",
}
# The fault for the first of a model's assertions. The others follow it.
FIRST_ASSERTION = 100


@dataclass(frozen=True)
class Parameter:
    name: str
    # Where it depends on run-time sizes, this is the most that it can be, and `extents` has the formulas.
    shape: tuple[int, ...]
    dtype: DType
    constant: bool = False
    extents: tuple[Formula, ...] = ()
    pitched: tuple[int, ...] = ()

    def shape_at(self, sizes: Sequence[int]) -> tuple[int, ...]:
        return tuple(max(0, extent.value(sizes)) for extent in self.extents) or self.shape

    def at(self, sizes: Sequence[int]) -> "Parameter":
        """The parameter in one call."""
        if not self.extents:
            return self
        return Parameter(self.name, self.shape_at(sizes), self.dtype, self.constant, (), self.pitched)

    @cached_property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.bytes


@dataclass(frozen=True)
class GridFactor:
    """A factor of one of a grid's dimensions: a formula of the sizes, kept between 0 and `most`."""

    axis: int
    count: Formula
    most: int


@dataclass(frozen=True)
class Launch:
    """One CUDA kernel launch. A `Kernel` for a GPU is a sequence of them."""

    symbol: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    # Dynamic shared memory for each block.
    shared_bytes: int
    # Each parameter is a pointer, given as a slot and an offset in bytes from it. The slots are the inputs,
    # the outputs, the block of prepared constants and the workspace. All are aligned to ALIGNMENT. Unless the
    # launch `prepares`, each entry of the call's `shapes` follows as a 64-bit integer.
    arguments: tuple[tuple[int, int], ...]
    # It packs constants: it runs when they are prepared, and not in each call.
    prepares: bool = False
    # What ptxas reported for each thread; None if it did not run.
    registers: int | None = None
    spilled_bytes: int | None = None
    # A dimension of the grid that has factors here is their product, and `grid` has only its capacity.
    grid_factors: tuple[GridFactor, ...] = ()

    def grid_at(self, sizes: Sequence[int]) -> tuple[int, int, int]:
        counts: dict[int, int] = {}
        for factor in self.grid_factors:
            counts[factor.axis] = counts.get(factor.axis, 1) * min(
                max(factor.count.value(sizes), 0), factor.most
            )
        x, y, z = (counts.get(axis, extent) for axis, extent in enumerate(self.grid))
        return x, y, z


@dataclass(frozen=True)
class StepAddress:
    """A place in a model's memory. The bases are its inputs, its outputs, its weights and then its pools."""

    base: int
    offset: int


@dataclass(frozen=True)
class StepCall:
    """How one step of a model is run. On a GPU, its launches are those named `symbol`, "$" and a number."""

    symbol: str
    arguments: tuple[StepAddress, ...]
    workspace: StepAddress
    #: If it is not 0, the last argument is an assertion, and the model returns this when that is false.
    fault: int = 0
    #: Its `shapes`, from the model's. A transfer has a source, a destination, and its bytes as the one entry.
    shapes: tuple[Formula, ...] = ()


@dataclass(frozen=True)
class HostCode:
    """The object that ends a GPU model's code, with a function for each kernel that runs on the CPU."""

    #: As JSON.
    target: str
    bytes: int


@dataclass(frozen=True)
class Kernel:
    name: str
    symbol: str
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    # The workspace has one part that all threads use, and then one for each thread.
    common_bytes: int = 0
    per_thread_bytes: int = 0
    # The function that fills the block of prepared constants, from the constant inputs alone. It must have
    # run before `symbol` does, and need not run again while those inputs stay the same.
    prepare_symbol: str | None = None
    prepared_bytes: int = 0
    # The thread count that the kernel was tuned for; None means all cores.
    threads: int | None = None
    # Arithmetic operations in one call, for reporting rates.
    operations: int = 0
    # The schedule's trace as JSON. The runtime only carries it.
    trace: str = ""
    # On a GPU these take the place of `symbol` and `prepare_symbol`.
    launches: tuple[Launch, ...] = ()
    # Only a model has these: its steps, and a message for each condition that it tests on its inputs.
    plan: ModulePlan | None = None
    assertions: tuple[str, ...] = ()
    # Only a GPU's model has these. It has a call for each step of its plan, and each distinct launch once.
    calls: tuple[StepCall, ...] = ()
    host_code: HostCode | None = None
    # It is a model's profiling entry point, whose last output is the timestamps. It is never stored.
    is_profiler: bool = False
    # The sizes that each call gives, and what it must keep to beyond their ranges.
    sizes: tuple[SizeRange, ...] = ()
    requirements: tuple[Requirement, ...] = ()
    # The position of each output that takes over an input's memory, and the position of that input.
    updates: tuple[tuple[int, int], ...] = ()
    # The `operations` at any sizes. That field has them at the usual ones.
    work: Formula | None = None
    # Only a kernel from `at` has these, in place of `sizes`. It describes one call, and is never stored.
    size_values: tuple[int, ...] = ()

    def at(self, values: Sequence[int], stored: Mapping[int, tuple[int, ...]] = {}) -> "Kernel":
        """The kernel in a call with these sizes, where every shape is fixed.

        For a tensor that is a prefix of a larger one, `stored` gives its position and the larger shape.
        """
        parameters = [each.at(values) for each in (*self.inputs, *self.outputs)]
        for position, shape in stored.items():
            parameters[position] = replace(parameters[position], shape=shape)
        return replace(
            self,
            inputs=tuple(parameters[: len(self.inputs)]),
            outputs=tuple(parameters[len(self.inputs) :]),
            operations=max(0, self.work.value(values)) if self.work else self.operations,
            sizes=(),
            requirements=(),
            size_values=tuple(values),
        )

    @cached_property
    def storage(self) -> tuple[int, ...]:
        """For each input and output, the position of the one whose memory it uses: mostly its own."""
        updaters = {old: len(self.inputs) + new for new, old in self.updates}
        return tuple(updaters.get(each, each) for each in range(len(self.inputs) + len(self.outputs)))

    @cached_property
    def shapes(self) -> tuple[int, ...]:
        """The `shapes` argument, if every shape is fixed and every tensor is dense."""
        if self.sizes:
            raise ArgumentError(f"{self.name} cannot run until its sizes are known.")
        parameters = (*self.inputs, *self.outputs)
        stored = (parameters[position] for position in self.storage)
        return (*self.size_values, *(each.shape[dimension] for each in stored for dimension in each.pitched))

    def shape_text(self, parameter: Parameter) -> str:
        names = [size.name for size in self.sizes]
        return f"[{', '.join([each.text(names) for each in parameter.extents] or map(str, parameter.shape))}]"

    def workspace_bytes(self, threads: int) -> int:
        return self.common_bytes + threads * self.per_thread_bytes

    def error_for(self, fault: int) -> Error:
        """What it means that one of the kernel's functions returned this."""
        if 0 <= fault - FIRST_ASSERTION < len(self.assertions):
            return ArgumentError(escaped(self.assertions[fault - FIRST_ASSERTION]))
        return KernelError(f"the simulated GPU stopped: {FAULTS.get(fault, f'fault {fault}')}.")

    @property
    def weight_bytes(self) -> int:
        """The size of the weights that the module stores for it."""
        return self.prepared_bytes if self.plan else 0

    @property
    def profile_symbol(self) -> str:
        return f"{self.symbol}_profile"

    @property
    def pools_symbol(self) -> str:
        return f"{self.symbol}_in_pools"

    @property
    def shared_bytes(self) -> int:
        """The first release's name for `common_bytes`, kept for its users. It is not CUDA shared memory."""
        return self.common_bytes

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(
            {"common_bytes" if name == "shared_bytes" else name: value for name, value in state.items()}
        )
