"""A model with a schedule for each of its kernels, for `build` and `show`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ...compiler import Schedule, Workload, build, lower
from ...compiler.backends.registry import backend_of
from ...compiler.graph.linking import link_model
from ...frontends.model import Model
from ...runtime.errors import ArgumentError, suggest
from ...runtime.module.module import Module
from ...runtime.targets.target import Target
from ...runtime.text import escaped, table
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

    def __str__(self) -> str:
        kernels = count(len(self.stored.partition.workloads), "kernel")
        state = f"{len(self.stored.schedules)} of {kernels} tuned"
        if self.stored.is_rejected:
            state = f"{kernels}, untuned, since the tuned model lost to that on the device"
        threads = count(self.stored.threads or self.target.cores, "thread")
        return escaped(f"{self.model.name} for {self.target}, {threads}: {state}")

    def to_json(self) -> dict[str, object]:
        return {
            "model": self.model.name,
            "target": self.target.identity,
            "threads": self.stored.threads,
            "kernels": len(self.stored.partition.workloads),
            "tuned": len(self.stored.schedules),
        }

    def module(self) -> Module:
        backend_of(self.target.kind).new_model(self.target)  # This refuses a target before the search runs.
        return link_model(self.stored.partition, self._schedules, self.target, self.stored.threads)

    def view(self, name: str) -> str:
        match name:
            case "graph":
                return "\n".join([str(self.model), "", *table(list(self._calls()), "><<<<")])
            case "plan":
                return str(self.module().plan)
            case "schedule" | "trace" | "loops" | "workload":
                kernels = self.stored.partition.workloads
                return "\n\n".join(f"# {each}\n{self._view_of(each, name)}" for each in kernels)
        return self.module().source(name)

    def kernel_view(self, name: str, kernel: str) -> str:
        kernels = {each.name: each for each in self.stored.partition.workloads}
        if kernel not in kernels:
            raise ArgumentError(
                escaped(f"{self.model.name} has no kernel {kernel!r}. {suggest(kernel, kernels)}")
            )
        if name in ("plan", "graph"):
            raise ArgumentError(f"the {name} is of a whole model, so leave out --kernel.")
        return self._view_of(kernels[kernel], name)

    def _view_of(self, kernel: Workload, name: str) -> str:
        if name == "workload":
            return kernel.to_text().rstrip("\n")
        if name in _KERNEL_VIEWS:
            return str(_KERNEL_VIEWS[name](self._schedule(kernel)))
        return build(self._schedule(kernel), self.target, threads=self.stored.threads).source(name)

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
            yield f"#{number}", call.workload.name, reads, result, nodes


def select_model(
    model: Model, target: Target, threads: int | None, db: Path | None, flush: bool
) -> ModelSelection:
    if db is None or not db.exists():
        return ModelSelection(model, target, untuned_kernels(model._partition, target, threads))
    with reading(db) as records:
        return ModelSelection(
            model, target, stored_kernels(records, model._partition, target, threads, flush)
        )
