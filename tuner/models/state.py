"""What a run knows about a model on one key."""

from dataclasses import dataclass, field
from functools import cached_property

from ...compiler import Schedule, Workload
from ...compiler.graph.partition import Partition
from ...compiler.schedule.internals import trace_at
from ...runtime.module.module import Module
from ...runtime.module.plan import PlanStep, Site
from ...runtime.targets.target import Target
from ..records.models import ModelSummary, Roofline, StepSummary, model_identity
from ..records.records import Records
from ..records.rows import FAULTS_OF_THE_CODE, Record
from .kernels import KernelTask
from .measuring import ModelTiming


@dataclass(frozen=True)
class ModelBuild:
    """A model with a schedule for each of its kernels, and what a device made of it."""

    schedules: dict[Workload, Schedule]
    module: Module
    timing: ModelTiming

    def seconds_of(self, task: KernelTask) -> float:
        """The mean time of a kernel's calls inside this model, or 0 if it has no profile."""
        steps = zip(self.module.plan.steps, self.timing.steps, strict=False)
        own = task.stored.workload.structural_hash
        times = (seconds for step, seconds in steps if step.workload_hash == own and not self.is_hosts(step))
        return sum(times) / task.weight

    def is_hosts(self, step: PlanStep) -> bool:
        """Whether it is a step that a GPU leaves to the CPU, or a copy between the two."""
        return step.site is not Site.GPU and self._is_split

    @cached_property
    def _is_split(self) -> bool:
        return self.module.plan.is_split


@dataclass(eq=False)
class ModelState:
    name: str
    key: str
    target: Target
    threads: int
    mode: str
    #: With the variants that were chosen for this key.
    partition: Partition
    #: In the order of their first calls.
    tasks: list[KernelTask] = field(default_factory=list)
    first_choices: dict[Workload, Schedule] = field(default_factory=dict)
    #: For the steps that a GPU leaves to the CPU. They are not tuned.
    host_schedules: dict[Workload, Schedule] = field(default_factory=dict)
    #: The time of those steps and of their copies, in the untuned model.
    host_seconds: float = 0.0
    #: What the run is doing, in words.
    activity: str = "starting"
    untuned: ModelBuild | None = None
    #: What the run ends with: the tuned model or, if that lost, the untuned one.
    final: ModelBuild | None = None
    #: Why the tuned model lost, and the records that it was made of.
    rejection: str | None = None
    rejected: list[int] = field(default_factory=list)
    roofline: Roofline | None = None
    #: How long a device took to load, check and time the last models.
    visit_seconds: float = 0.0
    history: list[tuple[float, float]] = field(default_factory=list)
    #: The best record of each kernel that has one.
    measured: dict[KernelTask, Record] = field(default_factory=dict)
    #: Whether some kernel's first choice is known to be wrong, which rules the untuned model out.
    untuned_is_wrong: bool = False

    @property
    def trials(self) -> int:
        return sum(task.trials for task in self.tasks)

    @property
    def unmeasured(self) -> int:
        return len(self.tasks) - len(self.measured)

    @property
    def wrong_kernels(self) -> list[KernelTask]:
        """A kernel with no record keeps its first choice, unless all that was tried of it is wrong."""
        faults = set(FAULTS_OF_THE_CODE)
        return [task for task in self.tasks if task not in self.measured and faults & task.failures.keys()]

    @property
    def estimate(self) -> float | None:
        """The untuned model's time, with each kernel's part of it scaled by what tuning has gained."""
        if self.untuned is None:
            return None
        return (
            sum((task.seconds_in_model for task in self.tasks), self.host_seconds)
            or self.untuned.timing.seconds
        )

    @property
    def unchecked(self) -> str | None:
        if self.final is None:
            return "the run ended before the whole model was checked"
        notes = [self.final.timing.verdict.unchecked]
        notes += [
            f"in {task.stored.workload.name}, {task.unchecked}" for task in self.tasks if task.unchecked
        ]
        return "; ".join(filter(None, notes)) or None

    def share_out(self, untuned: ModelBuild) -> None:
        """Divide the untuned model's time among the kernels: by its profile, or else as was guessed."""
        self.untuned = untuned
        if untuned.timing.steps:
            for task in self.tasks:
                task.untuned_seconds = untuned.seconds_of(task)
        steps = zip(untuned.module.plan.steps, untuned.timing.steps, strict=False)
        on_host = sum(seconds for step, seconds in steps if untuned.is_hosts(step))
        total = sum((task.weight * task.untuned_seconds for task in self.tasks), on_host) or 1.0
        self.host_seconds = on_host * untuned.timing.seconds / total
        for task in self.tasks:
            task.untuned_seconds *= untuned.timing.seconds / total

    def review(self, task: KernelTask, records: Records) -> None:
        """Read off the task's records how much faster than its first choice it has become."""
        best = next(records.ranked(task.stored.id), None)
        general = task.first_choice and trace_at(task.first_choice, task.stored.workload.usual_sizes)
        first = records.with_trace(task.stored.id, general) if general else None
        if best:
            self.measured[task] = best
        else:
            self.measured.pop(task, None)
        if first and first.trial.failure and first.trial.failure.cause in FAULTS_OF_THE_CODE:
            self.untuned_is_wrong = True
        if best and best.trial.seconds and first and first.trial.seconds:
            task.improvement = best.trial.seconds / first.trial.seconds

    def summary(self) -> ModelSummary:
        assert self.untuned
        shown = self.final or self.untuned
        plan, times = shown.module.plan, shown.timing.steps
        tasks = {task.stored.workload.structural_hash: task for task in self.tasks}
        steps = []
        for number, step in enumerate(plan.steps):
            task = None if shown.is_hosts(step) else tasks[step.workload_hash]
            moved = step.bytes_read + step.bytes_written
            seconds = (
                times[number] * (task.improvement if task and not self.final else 1.0) if times else None
            )
            steps.append(
                StepSummary(
                    step.kernel,
                    task.stored.id if task else 0,
                    list(step.nodes),
                    step.operations,
                    moved,
                    step.live_bytes,
                    seconds,
                )
            )
        uses = {task.stored.workload: int(task.weight) for task in self.tasks}
        return ModelSummary(
            name=self.name,
            identity=model_identity(uses, self.target, self.threads, self.mode),
            key=self.key,
            target=str(self.target),
            threads=self.threads,
            mode=self.mode,
            steps=steps,
            weight_bytes=plan.weight_bytes,
            pool_bytes=sum(pool.bytes for pool in plan.pools),
            untuned_seconds=self.untuned.timing.seconds,
            history=self.history,
            seconds=self.final.timing.seconds if self.final else None,
            unmeasured=self.unmeasured,
            unchecked=self.unchecked,
            roofline=self.roofline,
            rejected=self.rejected,
        )
