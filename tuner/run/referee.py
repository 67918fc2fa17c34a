"""Deciding which kernel a task ends with: trying stored records again, the plain schedule, the final race."""

import asyncio
import itertools
from dataclasses import replace

from ...compiler import Schedule
from ...compiler.building import plain_schedule
from ...rpc.measurement import Measurement
from ..farm.device_pool import Answer, Request
from ..jobs import LOST, BuildResult, RunInput
from ..records.rows import Record, Trial, is_disturbed
from .task import CLEAR_WIN, LEADERS, Baseline, Leader, Task, code_digest, normalised
from .workshop import Workshop

# A candidate that is this many times slower than the best stays out of the final race. The margin is wide
# because a clear loser gets only one sample, and a shared machine's speed can halve between two samples.
_FINAL_MARGIN = 3.0
# The final race ends once its winner is clear. A close one gets this many rounds, within these seconds.
_FINAL_ROUNDS, _SHORTEST_FINAL, _LONGEST_FINAL = 30, 0.3, 4.0
# How often a disturbed measurement is repeated before it is only flagged.
_REPEATS = 2
# The plain schedule may take minutes, so it is stopped at this multiple of the best time. It gets at least
# these seconds: enough to start a call on a busy machine, or more if the speed-up is to be shown.
_PLAIN_MARGIN, _PLAIN_SECONDS, _SPEED_UP_SECONDS = 4.0, 0.1, 0.25


class Referee:
    """One task's decisions. Each trial that it holds is added to the record's history."""

    def __init__(self, task: Task, workshop: Workshop, *, with_speed_up: bool) -> None:
        self._task = task
        self._workshop = workshop
        self._journal = workshop.journal
        self._records = workshop.journal.records
        self._with_speed_up = with_speed_up
        # Records that failed in the final, and so are out of this run.
        self._barred: set[int] = set()
        # How many of those may be blameless: their code had passed before, or was not built.
        self._excused = 0

    async def choose_rival(self) -> None:
        """Make the stored best the first rival. The compiler may have changed, so it has to pass again.

        The withheld records among the fastest get another trial too, which restores those that pass.
        """
        task, ranked = self._task, self._records.ranked(self._task.stored.id, with_withheld=True)
        # A record that failed as soon as it was imported has no rank here to be restored to.
        worthy = (record for record in ranked if record.has_passed_here or not record.trial.failure)
        for record, schedule in itertools.islice(self._records.replayed(task.stored, worthy), 2 * LEADERS):
            if task.best and not record.trial.failure:
                continue
            built = await self._workshop.build(task, schedule)
            trial = self._journal.trial(failure=built.failure)
            if built.module:
                answer, _ = await self._workshop.measure(task, built.module)
                trial = self._journal.measured(built.module, answer.device, *answer.results)
            self._records.add_retrial(task.stored.id, record.id, trial)
            if trial.failure:
                task.note(trial, record)
            elif built.module and (seconds := record.rank):
                task.promote(Leader(record.id, schedule, built.module, seconds, record.trial.spread))

    async def race_imported(self) -> list[tuple[Schedule, float | None]]:
        """Check the fastest imported records, and time them against the rival. Returns their times."""
        stored = self._task.stored
        challengers = self._records.replayed(stored, self._records.challengers(stored.id, LEADERS))
        return [(schedule, await self._challenge(record, schedule)) for record, schedule in challengers]

    async def compare_with_plain(self) -> None:
        """Time the plain schedule against the best. If it is faster, it becomes a record and the best."""
        task, best = self._task, self._task.best
        # Candidates that were all too slow may well be slower than the plain schedule.
        if not (best or task.failures["time_limit"]):
            return
        schedule = plain_schedule(task.stored.workload, task.stored.target)
        task.awaits_plain = True
        module = (await self._workshop.build(task, schedule)).module
        if module is None or (best and code_digest(module) == code_digest(best.module)):
            task.baseline = Baseline(best, 1.0) if module and best else None
            task.awaits_plain = False
            return
        least = _SPEED_UP_SECONDS if self._with_speed_up else _PLAIN_SECONDS
        limit = max(least, _PLAIN_MARGIN * best.seconds) if best else task.time_limit
        job = RunInput(module, await asyncio.shield(task.problem), best.module if best else None, limit)
        answer = await self._workshop.ask(Request(lambda: [job], may_time_out=best is not None))
        [result] = answer.results
        task.awaits_plain = False
        if result.failure or not result.seconds:
            timed_out = result.failure and result.failure.cause == "time_limit"
            task.baseline = (
                Baseline(best, limit / best.seconds, at_least=True) if best and timed_out else None
            )
            return
        trial = self._journal.measured(module, answer.device, result)
        ratio = result.ratio or result.seconds / best.seconds if best else 1.0
        if best and ratio >= CLEAR_WIN:
            task.baseline = Baseline(best, ratio, rival_seconds=result.seconds / ratio)
            return
        against = (best.record, ratio) if best else None
        record = self._records.add(task.stored.id, schedule.trace, trial, against)
        plain = Leader(
            record, schedule, module, ratio * best.seconds if best else result.seconds, trial.spread
        )
        task.promote(plain)
        task.baseline = Baseline(plain, 1.0)

    async def decide(self, seconds: float) -> None:
        """Hold the final race, for about `seconds` at most, and see that the plain schedule is not faster."""
        task = self._task
        await self._hold_final(seconds)
        for _ in range(_REPEATS):
            if not (task.best and task.baseline):
                return
            rival_failed = task.baseline.rival.record in self._barred
            if not (rival_failed or (self._with_speed_up and task.baseline.is_disturbed(task.leaders))):
                return
            before = task.best
            await self.compare_with_plain()
            if task.best is not before:
                await self._hold_final(seconds)

    async def _challenge(self, record: Record, schedule: Schedule) -> float | None:
        task = self._task
        built = await self._workshop.build(task, schedule)
        trial = self._journal.trial(failure=built.failure)
        if built.module:
            answer, rival = await self._workshop.measure(task, built.module)
            [result] = answer.results
            trial = self._journal.measured(built.module, answer.device, result)
        if trial.failure or not built.module:
            self._records.add_retrial(task.stored.id, record.id, trial)
            task.note(trial, record)
            return None
        seconds = normalised(result, rival)
        against = (rival.record, seconds / rival.seconds) if rival and result.ratio else None
        self._records.add(task.stored.id, schedule.trace, replace(trial, seconds=seconds), against)
        task.promote(Leader(record.id, schedule, built.module, seconds, trial.spread), result.ratio)
        return seconds

    async def _hold_final(self, seconds: float) -> None:
        """Race the fastest records, whichever run stored them, so that no lucky sample decides the best."""
        task = self._task
        failed: list[tuple[int, Trial]] = []
        sound_device, repeats = None, 0
        try:
            while finalists := await self._finalists():
                answer = await self._race(finalists, seconds)
                if any(result.failure and result.failure.cause == LOST for result in answer.results):
                    return
                trials, leaders = {}, []
                for leader, result in zip(finalists, answer.results, strict=True):
                    trial = self._journal.measured(leader.module, answer.device, result)
                    if trial.seconds:
                        trials[leader.record] = trial
                        leaders.append(replace(leader, seconds=trial.seconds, spread=trial.spread))
                    else:
                        failed.append((leader.record, trial))
                        self._bar(leader.record, trial)
                if leaders:
                    sound_device = answer.device
                    task.leaders = tuple(sorted(leaders, key=lambda leader: leader.seconds))
                    self._records.add_final(task.stored.id, trials)
                    self._store_counters(finalists, answer)
                    if repeats == _REPEATS or not is_disturbed(task.leaders[0].spread):
                        return
                    repeats, sound_device = repeats + 1, None
                    self._store_failures(failed, answer.device)
        finally:
            self._store_failures(failed, sound_device)

    def _store_counters(self, finalists: list[Leader], answer: Answer) -> None:
        """A user's own runner gives none, and nor does an old agent."""
        results = sorted(zip(finalists, answer.results, strict=True), key=lambda pair: pair[1].seconds or 0.0)
        counted = {
            leader.record: result.counters
            for leader, result in results
            if isinstance(result, Measurement) and result.counters is not None
        }
        if counted:
            self._records.set_counters(self._task.stored.id, self._journal.run, counted)

    def _store_failures(self, failed: list[tuple[int, Trial]], sound_device: str | None) -> None:
        """A device counts as sound only once it has passed other code, in the same race or a later one."""
        while failed:
            record, trial = failed.pop(0)
            is_sound = trial.device == sound_device
            self._records.add_retrial(self._task.stored.id, record, trial, device_is_sound=is_sound)

    async def _race(self, finalists: list[Leader], seconds: float) -> Answer:
        problem = await asyncio.shield(self._task.problem)
        inputs = [self._task.run_input(leader.module, problem, None) for leader in finalists]
        wanted = max(_SHORTEST_FINAL, _FINAL_ROUNDS * sum(leader.seconds for leader in finalists))
        return await self._workshop.ask(
            Request(inputs.copy, race_seconds=min(wanted, _LONGEST_FINAL, seconds))
        )

    async def _finalists(self) -> list[Leader]:
        task = self._task
        modules = {leader.record: leader.module for leader in task.leaders}
        finalists: list[Leader] = []
        for record, schedule in self._records.fastest(task.stored):
            seconds = record.trial.seconds
            assert seconds
            if len(finalists) == LEADERS or (finalists and seconds > _FINAL_MARGIN * finalists[0].seconds):
                break
            # By then the machine is at fault, and going through the whole history would prove nothing more.
            if self._excused >= 2 * LEADERS and not task.best:
                break
            if finalists and record.trial.hops:
                break
            if record.id in self._barred:
                continue
            module = modules.get(record.id)
            built = BuildResult(module) if module else await self._workshop.build(task, schedule)
            if built.module:
                finalists.append(Leader(record.id, schedule, built.module, seconds))
            else:
                trial = self._journal.trial(failure=built.failure)
                self._records.add_retrial(task.stored.id, record.id, trial)
                self._bar(record.id, trial)
        return finalists

    def _bar(self, number: int, trial: Trial) -> None:
        task = self._task
        record = self._records.numbered(task.stored.id, number)
        self._excused += trial.code_digest is None or bool(
            record and record.has_passed_with(trial.code_digest)
        )
        self._barred.add(number)
        task.leaders = tuple(leader for leader in task.leaders if leader.record != number)
        task.note(trial, record)
