"""What the compiler needs from each kind of target: a plain schedule, passes, and code emission."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from ...runtime.module.manifest import Kernel, Parameter
from ...runtime.module.module import Module
from ...runtime.targets.target import Target
from .. import limits
from ..analysis.bounds import infer_bounds
from ..language.tensor import Tensor
from ..language.workload import Workload
from ..llvm.writer import ModuleWriter
from ..loops import storage
from ..loops.nests import Nests, build_program
from ..loops.passes import Pass, PassList
from ..loops.program import Program
from ..naming import Names, identifier
from ..schedule.internals import stages_of
from ..schedule.schedule import Schedule
from ..stages.refusal import refuse


class ModuleEmitter(ABC):
    """Collects any number of kernels in one LLVM module, and then compiles them together."""

    def __init__(self, module_writer: ModuleWriter) -> None:
        self.module_writer = module_writer
        self._symbols = Names()

    def add_kernel(self, schedule: Schedule, program: Program) -> Kernel:
        """Emit the schedule's lowered program under symbols of its own, and return its manifest entry."""
        workload = schedule.workload
        # The prefix keeps a kernel called "exp" apart from the C library's function.
        symbol = self._symbols.claim(f"kernel_{identifier(workload.name)}")
        kernel = Kernel(
            name=workload.name,
            symbol=symbol,
            inputs=tuple(map(_parameter, workload.inputs)),
            outputs=tuple(map(_parameter, workload.outputs)),
            prepare_symbol=self._symbols.claim(f"{symbol}_prepare") if program.prepare else None,
            prepared_bytes=storage.side_by_side(program.prepared)[1],
            operations=workload.operations,
            trace=schedule.trace.to_json(),
        )
        return self._emit(kernel, program)

    @abstractmethod
    def _emit(self, kernel: Kernel, program: Program) -> Kernel:
        """Write the kernel's functions, and fill in the manifest fields that depend on the target."""

    @abstractmethod
    def finish(self, kernels: Sequence[Kernel]) -> Module:
        """Compile all that was emitted, into a module that lists these kernels."""


class CompilerBackend(ABC):
    #: What builds the loop nests, before any pass runs.
    nests: type[Nests]
    #: The built-in passes, in order.
    passes: tuple[Pass, ...]

    @abstractmethod
    def plain_schedule(self, workload: Workload) -> Schedule:
        """What a workload is built with when it has no schedule."""

    @abstractmethod
    def passes_to_run(self, edited: PassList) -> dict[str, Pass]:
        """This back end's passes together with the users' own, in order."""

    @abstractmethod
    def new_module(self, target: Target, *, threads: int | None, simulate: bool) -> ModuleEmitter:
        """An empty module for the target. The options are those of `kf.build`."""

    def build_loops(self, schedule: Schedule) -> Program:
        """The loop program as the schedule describes it, before any pass has run."""
        try:
            placements = infer_bounds(schedule.workload, stages_of(schedule))
            return build_program(schedule.workload, self.nests(schedule.workload, placements))
        except limits.LimitError as error:
            refuse(
                f"an index grows too large: {error}", "Use a simpler layout, or split and fuse fewer times."
            )


def _parameter(tensor: Tensor) -> Parameter:
    return Parameter(tensor.name, tensor.shape, tensor.dtype, tensor.constant)
