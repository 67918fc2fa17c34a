"""A model with a schedule for each of its kernels, for `build` and `show`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ...compiler import Schedule, Workload, build, lower
from ...compiler.backends.registry import backend_of
from ...compiler.graph.linking.linker import link_model
from ...frontends.model import Model
from ...runtime.errors import ArgumentError, suggest
from ...runtime.module.module import Module
from ...runtime.module.plan import Site
from ...runtime.targets.target import Target
from ...runtime.text import escaped, table
from ...tuner.models.placing import host_schedules, placed
from ...tuner.records.database import reading
from ...tuner.records.kernels import StoredKernels, stored_kernels, untuned_kernels
from ...tuner.units import count

_KERNEL_VIEWS: dict[str, Callable[[Schedule], object]] = {
    "schedule": str,
    "trace": lambda schedule: schedule.trace,
    "loops": lower,
}


@dataclass(frozen=True)
class ModelSelection:
    model: Model
    target: Target
    stored: StoredKernels
    #: For the steps that a GPU leaves to the CPU.
    host_schedules: Mapping[Workload, Schedule]

    def __str__(self) -> str:
        kernels = count(len(self.stored.partition.workloads), "kernel")
        state = f"{len(self.stored.schedules)} of {kernels} tuned"
        if self.stored.is_rejected:
            state = f"{kernels}, untuned, since the tuned model lost to that on the device"
        if self._host is None:
            threads = count(self.stored.threads or self.target.cores, "thread")
            return escaped(f"{self.model.name} for {self.target}, {threads}: {state}")
        more = f"; {len(self.host_schedules)} more on {self._host}" * bool(self.host_schedules)
        return escaped(f"{self.model.name} for {self.target}: {state}{more}")

    def to_json(self) -> dict[str, object]:
        return {
            "model": self.model.name,
            "target": self.target.identity,
            "threads": self.stored.threads,
            "kernels": len(self.stored.partition.workloads),
            "tuned": len(self.stored.schedules),
        }

    def module(self) -> Module:
        partition, threads = self.stored.partition, self.stored.threads
        return link_model(
            partition, self._schedules, self.target, threads, host_schedules=self.host_schedules
        )

    def view(self, name: str) -> str:
        match name:
            case "graph":
                return "\n".join([str(self.model), "", *table(list(self._calls()), "><<<<")])
            case "plan":
                return str(self.module().plan)
            case "schedule" | "trace" | "loops" | "workload":
                return "\n\n".join(
                    f"# {each}{', on the CPU' * on_host}\n{self._view_of(each, on_host, name)}"
                    for each, on_host in self._kernels
                )
        return self.module().source(name)

    def kernel_view(self, name: str, kernel: str) -> str:
        kernels = {each.name: (each, on_host) for each, on_host in reversed(self._kernels)}
        if kernel not in kernels:
            raise ArgumentError(
                escaped(f"{self.model.name} has no kernel {kernel!r}. {suggest(kernel, kernels)}")
            )
        if name in ("plan", "graph"):
            raise ArgumentError(f"the {name} is of a whole model, so leave out --kernel.")
        return self._view_of(*kernels[kernel], name)

    @property
    def _host(self) -> Target | None:
        return backend_of(self.target.kind).host_of(self.target, simulate=False)

    @property
    def _kernels(self) -> list[tuple[Workload, bool]]:
        """Each distinct kernel, and whether a GPU leaves it to the CPU."""
        own = [(each, False) for each in self.stored.partition.workloads]
        return own + [(each, True) for each in self.host_schedules]

    def _view_of(self, kernel: Workload, on_host: bool, name: str) -> str:
        if name == "workload":
            return kernel.to_text().rstrip("\n")
        schedule = self.host_schedules[kernel] if on_host else self._schedule(kernel)
        if name in _KERNEL_VIEWS:
            return str(_KERNEL_VIEWS[name](schedule))
        target = self._host if self._host and on_host else self.target
        return build(schedule, target, threads=self.stored.threads).source(name)

    def _schedule(self, kernel: Workload) -> Schedule:
        from ...tuner.search import first_choice

        return self.stored.schedules.get(kernel) or first_choice(kernel, self.target, self.stored.threads)

    @cached_property
    def _schedules(self) -> dict[Workload, Schedule]:
        return {each: self._schedule(each) for each in self.stored.partition.workloads}

    def _calls(self) -> Iterator[tuple[str, ...]]:
        """The partitioned graph: what each step reads, apart from weights, and which nodes it stands for."""
        partition = self.stored.partition
        names = {tensor: tensor.name for tensor in partition.inputs}
        outputs = {tensor: f" -> {output.name}" for output, tensor in partition.outputs.items()}
        yield "step", "kernel", "reads", "result", "nodes"
        for number, call in enumerate(partition.calls):
            names[call.output] = f"#{number}"
            if place := partition.places.get(call.output):
                names[place.whole] = " ".join(filter(None, [names.get(place.whole), f"#{number}"]))
            reads = ", ".join(dict.fromkeys(names[each] for each in call.inputs if each in names))
            result = f"{call.output.dtype}{list(call.output.shape)}{outputs.get(call.output, '')}"
            nodes = ", ".join(dict.fromkeys(origin.name for origin in call.origins))
            kernel = call.workload.name + " (cpu)" * (call.site is Site.CPU)
            yield f"#{number}", kernel, reads, result, nodes


def select_model(
    model: Model, target: Target, threads: int | None, db: Path | None, flush: bool, on_cpu: Sequence[str]
) -> ModelSelection:
    partition = placed(model, target, on_cpu)
    with reading(db) if db and db.exists() else nullcontext() as records:
        stored = (
            stored_kernels(records, partition, target, threads, flush)
            if records
            else untuned_kernels(partition, target, threads)
        )
        on_host = host_schedules(partition, target, threads, records)
    return ModelSelection(model, target, replace(stored, threads=threads) if on_host else stored, on_host)
