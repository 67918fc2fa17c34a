"""What the compiler needs from each kind of target: a plain schedule, passes, and code emission."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ...runtime.module.manifest import Kernel, Parameter, StepCall
from ...runtime.module.module import Module
from ...runtime.module.plan import Site
from ...runtime.targets.target import Target
from .. import limits
from ..analysis.bounds import infer_bounds
from ..analysis.updates import is_read_too_late
from ..interface import kernel_for
from ..language.expression import Expression, Load, rewrite
from ..language.tensor import Tensor, compute
from ..language.workload import Workload
from ..llvm.writer import ModuleWriter
from ..loops import storage
from ..loops.nests import Nests
from ..loops.passes import Pass, PassList
from ..loops.program import Buffer, Program
from ..loops.ranges import build_with_ranges
from ..naming import Names, identifier
from ..schedule.internals import ranges_of, stages_of
from ..schedule.schedule import Schedule
from ..stages.refusal import refuse
from ..stages.stage import Stage, Stages

#: By its position, the shape of the larger array that a parameter is a part of.
ExtentsInMemory = Mapping[int, tuple[int, ...]]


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
        kernel = replace(
            kernel_for(workload, symbol),
            prepare_symbol=self._symbols.claim(f"{symbol}_prepare") if program.prepare else None,
            prepared_bytes=storage.side_by_side(program.prepared)[1],
            operations=workload.operations,
            trace=schedule.trace.to_json(),
        )
        return self._emit(kernel, program)

    def add_program(self, program: Program) -> Kernel:
        """Emit a program that no workload stands behind. Its inputs come first, and it prepares nothing."""
        parameters = [Parameter(each.name, each.shape, each.dtype) for each in program.parameters]
        inputs = sum(each.role == "input" for each in program.parameters)
        symbol = self._symbols.claim(f"kernel_{identifier(program.name)}")
        kernel = Kernel(program.name, symbol, tuple(parameters[:inputs]), tuple(parameters[inputs:]))
        return self._emit(kernel, program)

    @abstractmethod
    def _emit(self, kernel: Kernel, program: Program) -> Kernel:
        """Write the kernel's functions, and fill in the manifest fields that depend on the target."""

    @abstractmethod
    def finish(self, kernels: Sequence[Kernel]) -> Module:
        """Compile all that was emitted, into a module that lists these kernels."""


@dataclass(frozen=True)
class StepFunction:
    """One of a model's distinct kernels, once it is emitted."""

    symbol: str
    #: Its workspace, as in a `Kernel`, and the buffers that lie there.
    common_bytes: int
    per_thread_bytes: int
    scratch: frozenset[Buffer]


class ModelEmitter(ABC):
    """Collects a model's kernels, and then compiles them with whatever calls them in order."""

    def __init__(self, module_writer: ModuleWriter) -> None:
        self.module_writer = module_writer
        #: What the code needs of the C library.
        self.imports: set[str] = set()

    @abstractmethod
    def add_function(self, program: Program, site: Site) -> StepFunction:
        """Emit a program that prepares nothing. Its arguments are its parameters."""

    @abstractmethod
    def finish(self, model: Kernel, calls: Sequence[StepCall]) -> Module:
        """The model's module, without its weights."""


@dataclass(frozen=True)
class KernelStyle:
    """Which kernels suit a back end, where a model could be cut into them in several ways."""

    #: The bytes that the address of each parameter must be a multiple of, beyond its element's.
    alignment: int = 1
    #: The most rows for which q, k and v are one product. With more, the rows of its result lie so far apart
    #: that a CPU's kernels lose a few percent.
    most_merged_rows: float = 32
    #: Whether a cheap layer is computed inside the window that reads it, while it is still in the cache.
    feeds_windows: bool = True
    #: Whether weights with a scale for each block are summed by blocks, in a stage of its own.
    sums_by_blocks: bool = True
    #: Whether kernels take the algorithms of compiler/variants/, whose costs are counted for a CPU.
    takes_variants: bool = True
    #: Whether products are faster with their float32 operands rounded to TF32.
    has_tf32: bool = False


class CompilerBackend(ABC):
    #: What builds the loop nests, before any pass runs.
    nests: type[Nests]
    #: The built-in passes, in order.
    passes: tuple[Pass, ...]
    #: Where a model's own steps run, and what they should be like.
    site: Site
    kernel_style: KernelStyle

    @abstractmethod
    def plain_schedule(self, workload: Workload) -> Schedule:
        """What a workload is built with when it has no schedule."""

    @abstractmethod
    def passes_to_run(self, edited: PassList) -> dict[str, Pass]:
        """This back end's passes together with the users' own, in order."""

    @abstractmethod
    def new_module(self, target: Target, *, threads: int | None, simulate: bool) -> ModuleEmitter:
        """An empty module for the target. The options are those of `kf.build`."""

    @abstractmethod
    def new_model(self, target: Target, *, simulate: bool) -> ModelEmitter:
        """An empty model for the target."""

    @abstractmethod
    def new_packer(self, target: Target) -> ModuleEmitter:
        """An empty module for this machine, which takes programs that were lowered for the target."""

    def host_of(self, target: Target, *, simulate: bool) -> Target | None:
        """The CPU that can take some of a model's steps; None if the target is itself that CPU."""
        return None

    def build_loops(self, schedule: Schedule, in_memory: ExtentsInMemory | None = None) -> Program:
        """The loop program as the schedule describes it, before any pass has run."""
        try:
            workload = schedule.workload
            others = [(each.bounds, self._nests_of(workload, each.stages)) for each in ranges_of(schedule)]
            nests = self._nests_of(workload, stages_of(schedule))
            for position, extents in (in_memory or {}).items():
                for each in (nests, *(other for _, other in others)):
                    each.set_extents_in_memory((workload.inputs + workload.outputs)[position], extents)
            return build_with_ranges(workload, nests, others)
        except limits.LimitError as error:
            refuse(
                f"an index grows too large: {error}", "Use a simpler layout, or split and fuse fewer times."
            )

    def _nests_of(self, workload: Workload, stages: Stages) -> Nests:
        placements = infer_bounds(workload, stages)
        for new, old in workload.updates.items():
            if is_read_too_late(new, old, placements):
                stages = self._reading_a_copy(stages, old)
                placements = infer_bounds(workload, stages)
        return self.nests(workload, placements)

    def _reading_a_copy(self, stages: Stages, source: Tensor) -> Stages:
        """The stages after a new first one, which copies an input for all its readers."""
        name = Names(*(stage.name for stage in stages.values())).claim(f"{source.name}_before")
        copy = compute(source.shape, lambda *index: source[index], name)

        def from_copy(node: Expression) -> Expression:
            return replace(node, tensor=copy) if isinstance(node, Load) and node.tensor is source else node

        def redirected(stage: Stage) -> Stage:
            if source not in stage.op.sources:
                return stage
            body, *init = (rewrite(part, from_copy) for part in stage.op.expressions)
            reduction = stage.op.reduction and replace(stage.op.reduction, init=init[0] if init else None)
            return replace(stage, op=replace(stage.op, body=body, reduction=reduction))

        first = stages_of(self.plain_schedule(Workload([source], [copy])))
        return {**first, **{tensor: redirected(stage) for tensor, stage in stages.items()}}
