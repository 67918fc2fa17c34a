"""A model's tuning run.

For each key it profiles the untuned model, spends the budget on the kernels by their share of that time, and
ends by checking the tuned model on the device and racing it against the untuned one.
"""

import asyncio
import contextlib
import functools
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from ... import rpc
from ...compiler import Schedule, Workload
from ...compiler.backends.registry import DEFAULT_KIND
from ...compiler.graph.linking.linker import link_model
from ...compiler.graph.linking.splitting import nodes_named
from ...compiler.graph.partition import Partition
from ...compiler.language.tensor import Tensor
from ...frontends.model import Model
from ...rpc.client.roster import Progress
from ...runtime.errors import ArgumentError, Error, KernelError, LeaseError
from ...runtime.module.arguments import Array
from ...runtime.module.module import Module
from ...runtime.targets.target import Target
from ..checking import check_fits
from ..checking.models import Verdict
from ..checking.sized_models import ModelChecks, model_checks, usual_inputs
from ..farm.farm import Farm
from ..records.ranges import with_stored_ranges
from ..records.records import timing_mode
from ..records.variants import Variants
from ..run.campaign import Campaign
from ..run.ranges import RangeTuning, capacity_seconds, share_of_ranges
from ..run.run import Run
from ..run.threads import in_thread
from ..run.workshop import Workshop
from ..search import first_choice
from ..settings import node_names
from ..spaces.extents import elements
from ..units import duration, printable_lines
from .kernels import CaseShelf, KernelTask, real_weights, streamed_bytes
from .measuring import RACE_SECONDS, ModelTiming, RooflineProbes, Stopwatch
from .placing import host_schedules, placed
from .state import ModelBuild, ModelState
from .variants import Contest

# The default budget, for each distinct kernel.
_TRIALS_PER_KERNEL = 16
# A kernel's first trial costs several later ones, so the first batch is small: time might run out in it.
_FIRST_TRIALS = 4
# Importing a model may use up a short time limit. The devices still get this long to come up.
_START_SECONDS = 30.0
# Racing variants costs as much as compiling the model once more, which a shorter run cannot spare.
_SECONDS_FOR_VARIANTS = 30.0
# The share of a time limit that is kept for the kernels' final races, and the length of one.
_FINALS_SHARE, _FINAL_SECONDS = 0.1, 0.3
# How often the summary is stored while the run goes on, so that a run which is killed has one.
_SUMMARY_SECONDS = 5.0

_log = logging.getLogger("kernelfarm")


class ModelRun(Run):
    def __init__(
        self,
        farm: Farm,
        model: Model,
        inputs: Mapping[Tensor, Array],
        started: float,
        on_progress: Callable[[list[ModelState]], None] = lambda _: None,
    ) -> None:
        super().__init__(farm, [], started)
        self._model, self._on_progress = model, on_progress
        self._inputs = usual_inputs(model._graph, inputs)
        self._has_real_inputs = all(each in inputs for each in model._graph.inputs)
        # Most likely this is the partition that every key will use, so it is made while the devices start.
        asked = self._settings.parsed_target
        self._partition = model._partition_for(asked.kind if asked else DEFAULT_KIND)
        self._on_cpu = node_names(self._settings.on_cpu)
        nodes_named(self._partition, self._on_cpu)
        self._streamed_bytes = streamed_bytes(self._partition)
        # A Ray actor keeps each problem that it was sent, so one that was computed again would be held twice.
        forget = None if self._settings.ray else farm.forget
        self._shelf = CaseShelf(functools.partial(self._compute, "reference"), forget)
        self._check: asyncio.Future[ModelChecks] | None = None
        self._reviewed: dict[KernelTask, int] = {}
        self._summary_due = 0.0
        self.states: list[ModelState] = []

    @property
    def budget(self) -> float:
        """The most trials for each key."""
        if self._settings.trials or self._settings.time_limit:
            return self._settings.budget
        partitions = [state.partition for state in self.states] or [self._partition]
        return _TRIALS_PER_KERNEL * max(len(each.workloads) for each in partitions)

    def unchecked_build(self, state: ModelState) -> ModelBuild:
        """The best that is known of a model whose devices went away, with its estimated time."""
        assert state.untuned and state.estimate
        best = {
            task.stored.workload: record.trace.apply(task.stored.workload)
            for task, record in state.measured.items()
        }
        schedules = state.untuned.schedules | best
        return ModelBuild(schedules, self._link(state, schedules), ModelTiming(Verdict(), state.estimate))

    def _link(self, state: ModelState, schedules: Mapping[Workload, Schedule]) -> Module:
        threads = self._settings.threads if state.host_schedules else state.threads
        return link_model(
            state.partition, schedules, state.target, threads, host_schedules=state.host_schedules
        )

    def _progress(self, key: str) -> Progress:
        for state in self.states:
            if state.key == key:
                return Progress(state.name, state.trials, state.estimate)
        return Progress(self._model.name)

    def _latest_start(self) -> float:
        return max(super()._latest_start(), self._journal.elapsed + _START_SECONDS)

    async def _campaign(self, key: str, target: Target, workshop: Workshop) -> None:
        partition = await self._compute("search", lambda: placed(self._model, target, self._on_cpu))
        mode = timing_mode(target, self._settings.flush)
        threads, limit = self._threads(key, target), self._settings.time_limit or math.inf
        variants = Variants(partition, target)
        settled = variants.stored(self._journal.records, threads)
        self.states.append(
            state := ModelState(self._model.name, key, target, threads, mode, variants.applied(settled))
        )
        with self._journal.spending("search"):
            state.host_schedules = host_schedules(
                partition, target, self._settings.threads, self._journal.records
            )
        try:
            if limit >= _SECONDS_FOR_VARIANTS and self._has_real_times(state):
                await self._choose_variants(state, variants, settled, workshop)
            for workload, uses in state.partition.workloads.items():
                state.tasks.append(self._kernel_task(state, workload, uses))
                self._tasks.append(state.tasks[-1])
            campaign = Campaign(list(state.tasks), workshop, with_speed_up=False)
            search = functools.partial(campaign.search, alternate=not self._farm.quiet_cores)
            # One trial comes first. It shows at once whether the device works, and starts the other builders.
            async with self._until(limit / 2):
                await search(1)
            closing_seconds = await self._survey(state, workshop)
            finals = min(_FINALS_SHARE * limit, 2 * _FINAL_SECONDS * len(state.tasks))
            share = share_of_ranges(
                list(state.partition.workloads), target, self.budget / max(len(state.tasks), 1)
            )
            end = (1 - share) * (limit - closing_seconds) + share * self._journal.elapsed
            async with self._until(end - finals):
                await search(min(_FIRST_TRIALS, self.budget))
                await search((1 - share) * self.budget)
            async with self._until(end):
                await self._hold_finals(state, campaign)
            if share:
                async with self._until(limit - closing_seconds):
                    await self._tune_ranges(state, workshop)
            await self._conclude(state, workshop)
        except LeaseError as error:
            self._errors.append(error)  # The other keys go on.
        finally:
            with contextlib.suppress(Error):  # If the disk is full, that is already being reported.
                self._store(state)

    def _has_real_times(self, state: ModelState) -> bool:
        """An emulator's times mean nothing, and a user's own runner gives none for single steps."""
        return not (state.target.emulated or self._settings.runner)

    async def _choose_variants(
        self, state: ModelState, variants: Variants, settled: Mapping[Workload, Workload], workshop: Workshop
    ) -> None:
        def link() -> Module:
            return link_model(
                contest.heats, self._first_choices(state, contest.heats), state.target, state.threads
            )

        if (contest := Contest(variants, settled, has_real_inputs=self._has_real_inputs)).is_open:
            self._announce(state, "racing the variants of kernels")
            [timing] = await self._measure(state, workshop, [await self._compute("link", link)])
            variants.store(
                self._journal.records, self._journal.run, state.threads, chosen := contest.winners(timing)
            )
            state.partition = variants.applied(chosen)

    def _first_choices(self, state: ModelState, partition: Partition) -> dict[Workload, Schedule]:
        for each in partition.workloads.keys() - state.first_choices.keys():
            state.first_choices[each] = first_choice(each, state.target, state.threads)
        return {each: state.first_choices[each] for each in partition.workloads}

    def _kernel_task(self, state: ModelState, workload: Workload, uses: int) -> KernelTask:
        mode = timing_mode(
            state.target, self._settings.flush, streamed=self._is_streamed(workload, state.target)
        )
        stored, search = self._open_search(workload, state.key, state.target, state.threads, mode)
        guess = workload.operations + elements(workload.outputs[0])
        task = KernelTask(
            stored,
            state.key,
            uses,
            search,
            shelf=self._shelf,
            given=real_weights(state.partition, workload),
            flush=self._settings.flush,
            streamed_bytes=self._streamed_bytes if mode == "streamed" else 0,
            untuned_seconds=guess,
        )
        task.resumed = self._journal.records.count(stored.id)
        try:
            check_fits(workload)
        except ArgumentError as error:
            task.exhausted = True
            _log.warning("kernel %s is not tuned: %s", workload.name, error)
        return task

    def _is_streamed(self, workload: Workload, target: Target) -> bool:
        """Whether the kernel has weights, and the model's others push them out of the second-level cache."""
        has_weights = any(each.constant for each in workload.inputs)
        return has_weights and self._streamed_bytes > target.l2_bytes and not self._settings.runner

    async def _survey(self, state: ModelState, workshop: Workshop) -> float:
        """Build and profile the untuned model. Return about how long it will take to conclude."""
        self._announce(state, "building the untuned model")
        schedules = await self._compute("search", lambda: self._first_choices(state, state.partition))
        started = self._journal.elapsed
        module = await self._compute("link", functools.partial(self._link, state, schedules))
        link_seconds = self._journal.elapsed - started
        probes = None
        if self._has_real_times(state):
            size = module.plan.weight_bytes + module.plan.peak_bytes
            probes = await self._compute("link", lambda: RooflineProbes(state.target, state.threads, size))
        self._announce(state, "evaluating the reference")
        await self._reference(state.target)
        self._announce(state, "profiling the untuned model")
        [timing] = await self._measure(state, workshop, [module], probes)
        for task in state.tasks:
            task.first_choice = schedules[task.stored.workload]
            state.review(task, self._journal.records)
        if timing.verdict.failure:
            raise self._failed(state, timing)
        state.share_out(ModelBuild(schedules, module, timing))
        state.history.append((self._journal.elapsed, timing.seconds))
        self._note_estimate(state)
        # Concluding takes another link, and a visit to the device with two models that take turns.
        return link_seconds + 2 * state.visit_seconds + RACE_SECONDS

    async def _hold_finals(self, state: ModelState, campaign: Campaign) -> None:
        """The kernels with the most time go first, as time may run out."""
        for task in sorted(state.tasks, key=lambda task: -task.seconds_in_model):
            if len(task.leaders) > 1:
                self._announce(state, f"racing the best of {task.stored.workload.name}")
                await campaign.finish(_FINAL_SECONDS, task)
                state.review(task, self._journal.records)

    async def _tune_ranges(self, state: ModelState, workshop: Workshop) -> None:
        self._announce(state, "tuning for other sizes")
        await RangeTuning(workshop, self._settings, self._compute).search(
            {task: task.seconds_in_model for task in state.tasks},
            self.budget - state.trials,
            alternate=not self._farm.quiet_cores,
        )

    async def _conclude(self, state: ModelState, workshop: Workshop) -> None:
        untuned, records = state.untuned, self._journal.records
        assert untuned
        if state.wrong_kernels:
            return
        self._note_estimate(state)
        best = {task.stored: next(records.fastest(task.stored), None) for task in state.tasks}
        with self._journal.spending("search"):
            schedules = untuned.schedules | {
                stored.workload: with_stored_ranges(records, stored, each[1])
                for stored, each in best.items()
                if each
            }
        if all(
            each.trace.to_json() == untuned.schedules[name].trace.to_json()
            for name, each in schedules.items()
        ):
            state.final = untuned  # The survey has checked and timed this very model.
            return
        self._announce(state, "building the tuned model")
        module = await self._compute("link", functools.partial(self._link, state, schedules))
        self._announce(state, "checking and timing the tuned model")
        timing, rival = await self._measure(state, workshop, [module, untuned.module])
        if not rival.verdict.failure:
            state.untuned = replace(untuned, timing=rival)
        if not (rival.verdict.failure or state.untuned_is_wrong) and rival.seconds < timing.seconds:
            state.final, state.rejected = state.untuned, sorted(each[0].id for each in best.values() if each)
            state.rejection = f"the tuned model took {duration(timing.seconds)}"
            if timing.verdict.failure:
                state.rejection = str(self._failed(state, timing))
                _log.warning("%s The untuned model is kept.", state.rejection)
        elif timing.verdict.failure:
            raise self._failed(state, timing)
        else:
            state.final = ModelBuild(schedules, module, timing)

    async def _measure(
        self,
        state: ModelState,
        workshop: Workshop,
        modules: list[Module],
        probes: RooflineProbes | None = None,
    ) -> list[ModelTiming]:
        checks, pool = await self._reference(state.target), await asyncio.shield(workshop.devices)
        slowest_rate = 2e6 if state.target.emulated else 1e8
        # The largest sizes are those at which the reference, which is far slower, took a minute at most.
        limit = 60.0 * (1 + bool(checks.others)) + self._model.operations / slowest_rate
        threads = modules[0].plan.threads if state.host_schedules else state.threads
        stopwatch = Stopwatch(checks, threads, self._settings.flush, limit)

        def visit(device: rpc.Device) -> list[ModelTiming]:
            started = self._journal.elapsed  # The wait for a lease says little of the next one.
            timings = stopwatch.on_device(device, modules)
            state.visit_seconds = self._journal.elapsed - started
            state.roofline = probes.measure(device) if probes else state.roofline
            return timings

        if self._settings.runner:
            return await asyncio.wrap_future(in_thread(lambda: stopwatch.through_runner(pool, modules)))
        return await asyncio.wrap_future(in_thread(lambda: self._farm.borrow_device(state.key, pool, visit)))

    async def _reference(self, target: Target) -> ModelChecks:
        seconds = capacity_seconds(self._settings, target)
        evaluate = functools.partial(model_checks, self._model._graph, self._inputs, seconds)
        self._check = self._check or asyncio.create_task(self._compute("reference", evaluate))
        return await asyncio.shield(self._check)

    def _announce(self, state: ModelState, activity: str) -> None:
        state.activity = activity
        self._on_progress(self.states)

    def _after_trial(self) -> None:
        super()._after_trial()
        for state in self.states:
            for task in state.tasks:
                if task.trials != self._reviewed.get(task, 0):
                    if task not in self._reviewed:
                        self._journal.records.set_unchecked(task.stored.id, task.unchecked)
                    self._reviewed[task] = task.trials
                    state.review(task, self._journal.records)
                    self._note_estimate(state)
                    self._announce(state, f"tuning {task.stored.workload.name}")
        if self._journal.elapsed >= self._summary_due:
            self._summary_due = self._journal.elapsed + _SUMMARY_SECONDS
            for state in self.states:
                self._store(state)

    def _note_estimate(self, state: ModelState) -> None:
        if (estimate := state.estimate) and not math.isclose(estimate, state.history[-1][1], rel_tol=1e-3):
            state.history.append((self._journal.elapsed, estimate))

    def _store(self, state: ModelState) -> None:
        if state.untuned:
            summary = state.summary()
            ending = (self._journal.elapsed, state.history[-1][1])
            replace(summary, history=[*summary.history, ending]).store(
                self._journal.records, self._journal.run
            )

    def _missing_kernel_error(self) -> Error | None:
        task = next((task for state in self.states for task in state.wrong_kernels), None)
        return self._why_no_kernel(task) if task else None

    @staticmethod
    def _failed(state: ModelState, timing: ModelTiming) -> KernelError:
        failure = timing.verdict.failure
        assert failure
        text = (
            f"the whole of {state.name} failed its check on {state.key} ({failure.cause}): {failure.message}"
        )
        return KernelError(printable_lines(text))
