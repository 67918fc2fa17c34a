"""From a partition and a schedule for each of its kernels to one module."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from ....runtime.errors import ArgumentError
from ....runtime.module.formulas import Formula
from ....runtime.module.manifest import FIRST_ASSERTION, StepAddress, StepCall
from ....runtime.module.module import Module
from ....runtime.module.plan import CPU_POOL, ModulePlan, PlannedBuffer, PlanStep, Site
from ....runtime.targets.target import Target
from ...backends.backend import ModelEmitter, StepFunction
from ...backends.registry import backend_of, check_schedule_fits
from ...interface import formula_of, pitched_dimensions
from ...language.sizes import extent_form, usual
from ...language.tensor import Tensor
from ...language.workload import Workload
from ...loops.program import Buffer, Program
from ...loops.storage import aligned
from ...loops.traffic import bytes_accessed
from ...lowering import lower_with
from ...naming import identifier
from ...schedule.schedule import Schedule
from ..partition import KernelCall, Partition
from ..sized.pitches import given_pitches, sized_dimensions
from ..structure import size
from .memory import Lifetime, MemoryPlan, check_pools, live_bytes, plan_memory
from .packing import pack_weights


def link_model(
    partition: Partition,
    schedules: Mapping[Workload, Schedule],
    target: Target,
    threads: int | None = None,
    pools: Mapping[str, int | None] | None = None,
    *,
    host_schedules: Mapping[Workload, Schedule] = {},
    simulate: bool = False,
) -> Module:
    """The model as a module of one kernel, whose prepared constants are its weights and whose workspace is
    its pools.

    Memory is planned for `threads`, or for all the CPU's cores, and a call never uses more. `host_schedules`
    are for the partition's `host_workloads`.
    """
    limits, backend = check_pools(pools), backend_of(target.kind)
    emitter, cpu = backend.new_model(target, simulate=simulate), backend.host_of(target, simulate=simulate)
    if partition.host_workloads and CPU_POOL in limits:
        raise ArgumentError(f"pool {CPU_POOL!r} is for the steps on the CPU. Give the GPU's another name.")
    if cpu and not partition.host_workloads:
        threads = 1
    programs, targets, kernels = {}, {}, {}
    for function, call in {call.function: call for call in partition.calls}.items():
        site = call.site or backend.site
        targets[function] = own = cpu if cpu and call.site else target
        chosen = host_schedules if call.site else schedules
        # A transfer's loops are never run, but tell its bytes and its traffic as any step's do.
        schedule = Schedule(call.workload) if site.is_transfer else chosen[call.workload]
        check_schedule_fits(schedule, own)
        program = lower_with(backend_of(own.kind), schedule, dict(call.in_memory))
        programs[function] = replace(program, name=call.workload.name)
        kernels[function] = _EmittedKernel.of(programs[function], site, emitter)
    linker = _Linker(partition, kernels, threads or (cpu or target).cores, limits)
    packed = pack_weights(partition, programs, targets)
    plan = linker.plan(len(packed.weights.block), packed.own_bytes if cpu else 0)
    model = replace(
        partition.signature,
        symbol=f"model_{identifier(partition.name)}",
        common_bytes=sum(pool.bytes for pool in plan.pools),
        prepared_bytes=plan.weight_bytes,
        threads=threads,
        operations=sum(step.operations for step in plan.steps),
        plan=plan,
        assertions=tuple(partition.assertions.values()),
    )
    return emitter.finish(model, linker.calls(packed.offsets))._with_weights(packed.weights)


@dataclass(frozen=True)
class _EmittedKernel:
    function: StepFunction
    site: Site
    #: The workload's inputs; its prepared buffers; and its output.
    inputs: tuple[Buffer, ...]
    prepared: tuple[Buffer, ...]
    output: Buffer
    traffic: Counter[Buffer]

    @staticmethod
    def of(program: Program, site: Site, emitter: ModelEmitter) -> "_EmittedKernel":
        *inputs, output = program.parameters
        # Each prepared buffer is an argument of its own, so that calls can share some and not others.
        step = replace(program, parameters=(*inputs, *program.prepared, output), prepared=(), prepare=())
        function, traffic = emitter.add_function(step, site), bytes_accessed(step.body)
        return _EmittedKernel(function, site, tuple(inputs), program.prepared, output, traffic)


class _Linker:
    """Decides where every argument of every step lies."""

    def __init__(
        self,
        partition: Partition,
        kernels: Mapping[Hashable, _EmittedKernel],
        threads: int,
        limits: Mapping[str, int | None],
    ) -> None:
        self._partition, self._threads = partition, threads
        self._steps = [(call, kernels[call.function]) for call in partition.calls]
        given = (*partition.inputs, *partition.outputs.values())
        self._given = {tensor: StepAddress(base, 0) for base, tensor in reversed(list(enumerate(given)))}
        self._weights_base = len(given)
        self._pitches = given_pitches(partition.signature, given)
        self._results, self._workspaces = self._result_lifetimes(), self._workspace_lifetimes()
        self._buffers = [*self._results.values(), *self._workspaces.values()]
        self._memory = self._plan_memory(limits)

    def _plan_memory(self, limits: Mapping[str, int | None]) -> MemoryPlan:
        """What a host's steps write goes to a pool of its own, after the target's."""
        calls = self._partition.calls
        on_host = [each for each in self._buffers if calls[each.first].site in (Site.CPU, Site.TO_CPU)]
        if not on_host:
            return plan_memory(self._buffers, limits)
        own = plan_memory([each for each in self._buffers if each not in on_host], limits)
        host = plan_memory(on_host, {CPU_POOL: None})
        places = {each: (len(own.pools), offset) for each, (_, offset) in host.places.items()}
        return MemoryPlan(own.pools + host.pools, {**own.places, **places})

    def calls(self, weight_offsets: Sequence[Mapping[Buffer, int]]) -> list[StepCall]:
        faults = {
            tensor: FIRST_ASSERTION + number for number, tensor in enumerate(self._partition.assertions)
        }
        unused = StepAddress(self._weights_base, 0)
        places = {tensor: self._address(buffer) for tensor, buffer in self._results.items()} | self._given
        for piece, place in self._partition.places.items():
            places[piece] = replace(whole := places[place.whole], offset=whole.offset + place.offset)
        calls = []
        for number, ((call, kernel), offsets) in enumerate(zip(self._steps, weight_offsets, strict=True)):
            # A weight that is only read packed has no place.
            addresses = {buffer: places.get(tensor, unused) for buffer, tensor in _tensors(call, kernel)}
            addresses |= {
                buffer: StepAddress(self._weights_base, offset) for buffer, offset in offsets.items()
            }
            arguments = tuple(addresses[each] for each in (*kernel.inputs, *kernel.prepared, kernel.output))
            workspace = self._address(self._workspaces[number]) if number in self._workspaces else unused
            fault = faults.get(call.output, 0)
            calls.append(StepCall(kernel.function.symbol, arguments, workspace, fault, self._shapes(call)))
        return calls

    def _shapes(self, call: KernelCall) -> tuple[Formula, ...]:
        """The step's sizes and pitches. Only a caller's array can have a pitch other than its extent."""
        workload, sizes = call.workload, self._partition.sizes
        if call.site and call.site.is_transfer:
            (copied,) = workload.inputs
            extents = (formula_of(call.in_model(extent_form(each)), sizes) for each in copied.shape)
            return (Formula("*", 0, (Formula("number", copied.dtype.bytes), *extents)),)
        shapes = [formula_of(each, sizes) for each in call.sizes]
        for own, tensor in zip(
            (*workload.inputs, *workload.outputs), (*call.inputs, call.output), strict=True
        ):
            dimensions = sized_dimensions(own.shape)
            dense = [formula_of(call.in_model(extent_form(own.shape[each])), sizes) for each in dimensions]
            pitches = dict(zip(dimensions, self._pitches.get(tensor, dense), strict=True))
            shapes += [pitches[dimension] for dimension in pitched_dimensions(own, workload.updates)]
        return tuple(shapes)

    def plan(self, weight_bytes: int, gpu_weight_bytes: int) -> ModulePlan:
        pools, workspaces = self._memory.pools, set(self._workspaces.values())
        buffers = []
        for each in sorted(self._buffers, key=lambda each: each.first):
            pool, offset = self._memory.places[each]
            buffers.append(
                PlannedBuffer(pools[pool].name, offset, each.bytes, each.first, each.last, each in workspaces)
            )
        alive = live_bytes(self._buffers, len(self._steps))
        steps = (_describe(*step, live) for step, live in zip(self._steps, alive, strict=True))
        return ModulePlan(tuple(steps), pools, tuple(buffers), weight_bytes, self._threads, gpu_weight_bytes)

    def _address(self, buffer: Lifetime) -> StepAddress:
        pool, offset = self._memory.places[buffer]
        return StepAddress(self._weights_base + 1 + pool, offset)

    def _result_lifetimes(self) -> dict[Tensor, Lifetime]:
        results: dict[Tensor, Lifetime] = {}
        for number, (call, kernel) in enumerate(self._steps):
            if (whole := self._whole_of(call.output)) not in self._given and whole not in results:
                length = kernel.output.bytes if whole is call.output else size(whole) * whole.dtype.bytes
                results[whole] = Lifetime(aligned(length), number, number, 0)
            for buffer, piece in _tensors(call, kernel):
                if known := results.get(tensor := self._whole_of(piece)):
                    results[tensor] = replace(
                        known, last=number, traffic=known.traffic + kernel.traffic[buffer]
                    )
        return results

    def _whole_of(self, tensor: Tensor) -> Tensor:
        place = self._partition.places.get(tensor)
        return place.whole if place else tensor

    def _workspace_lifetimes(self) -> dict[int, Lifetime]:
        workspaces = {}
        for number, (_, kernel) in enumerate(self._steps):
            function = kernel.function
            if length := aligned(function.common_bytes + self._threads * function.per_thread_bytes):
                traffic = sum(kernel.traffic[buffer] for buffer in function.scratch)
                workspaces[number] = Lifetime(length, number, number, traffic)
        return workspaces


def _tensors(call: KernelCall, kernel: _EmittedKernel) -> list[tuple[Buffer, Tensor]]:
    """The tensor of the graph that each of the workload's parameters stands for in this call."""
    return [*zip(kernel.inputs, call.inputs, strict=True), (kernel.output, call.output)]


def _describe(call: KernelCall, kernel: _EmittedKernel, live: int) -> PlanStep:
    # A gather or a slice reads only part of its source.
    read = dict.fromkeys((*call.inputs, *kernel.prepared), 0)
    for buffer, source in zip(
        (*kernel.inputs, *kernel.prepared), (*call.inputs, *kernel.prepared), strict=True
    ):
        read[source] = min(read[source] + kernel.traffic[buffer], buffer.bytes)
    return PlanStep(
        kernel=call.workload.name,
        workload_hash=call.workload.structural_hash,
        nodes=tuple(dict.fromkeys(origin.name for origin in call.origins)),
        layout=tuple((axis.name, usual(axis.extent)) for axis in call.output.axes),
        dtype=call.output.dtype,
        operations=call.workload.operations,
        bytes_read=sum(read.values()),
        bytes_written=kernel.output.bytes,
        live_bytes=live,
        site=kernel.site,
    )
