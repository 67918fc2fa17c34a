"""One case, the properties that it must have, and a runner that outlives a crash."""

import multiprocessing
import signal
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field, replace
from random import Random

import kernelfarm as kf
import numpy as np
from kernelfarm.compiler.loops.program import For, Store
from kernelfarm.compiler.reference import evaluate
from kernelfarm.compiler.stages.stage import LoopKind

from .extents import assert_stays_inside
from .guarded import run_guarded
from .schedules import random_schedule
from .sizes import random_sizes
from .workloads import random_inputs, random_workload

# Attached stages can multiply the work, and unrolled loops the code, until one case would take minutes.
_MOST_STORES_RUN, _MOST_NODES_WRITTEN = 1_000_000, 600
_SECONDS_FOR_A_CASE = 120


@dataclass(frozen=True)
class Case:
    schedule: kf.Schedule
    inputs: list
    threads: int
    tried: Counter = field(default_factory=Counter)
    accepted: Counter = field(default_factory=Counter)
    #: The sizes that `inputs` have, and the sizes and inputs of more calls of the same module.
    sizes: dict = field(default_factory=dict)
    other_calls: tuple = ()

    def __str__(self):
        calls = [each.sizes for each in self.calls] if self.sizes else ""
        return f"{self.schedule.trace}\n\n{self.schedule}\n\n{self.schedule.workload.to_json()}\n{calls}"

    @property
    def calls(self):
        return [self, *(replace(self, sizes=sizes, inputs=inputs) for sizes, inputs in self.other_calls)]

    def assert_right(self, *runs):
        """Each run is a list of the workload's outputs."""
        workload = self.schedule.workload
        expected = evaluate(workload, self.inputs, self.sizes)
        for outputs in runs:
            for tensor, actual, wanted in zip(workload.outputs, outputs, expected, strict=True):
                if tensor.dtype.is_float:
                    actual, wanted = actual.astype(np.float64), wanted.astype(np.float64)
                np.testing.assert_array_equal(
                    actual, wanted, f"output {tensor.name} {self.sizes}", strict=True
                )

    def assert_round_trips(self):
        workload, trace = self.schedule.workload, self.schedule.trace
        loaded = kf.Workload.from_json(workload.to_json())
        assert loaded == workload == kf.Workload.from_text(workload.to_text())
        from_json = kf.Trace.from_json(trace.to_json()).apply(loaded)
        from_python = kf.Schedule(workload)
        exec(str(trace), {"s": from_python})
        assert from_json.trace == trace == from_python.trace
        assert str(from_python) == str(self.schedule)
        assert [_outline(stage) for stage in from_json.stages] == list(map(_outline, self.schedule.stages))

    def check(self, target="native"):
        self.assert_round_trips()
        module, program = kf.build(self.schedule, target), kf.lower(self.schedule)
        for call in self.calls:
            call.assert_right(*run_guarded(module, call.inputs, self.threads, call.sizes))
            assert_stays_inside(program, module, call.sizes)


def _outline(stage):
    """The order of the terms in a printed index is not saved, so a loaded workload may print differently."""
    prefetches = [(each.loop, each.tensor.name, each.distance) for each in stage.prefetches]
    return repr((stage, stage.location, stage.marks, stage.accumulates_at, stage.layout, prefetches))


def random_case(seed, draw=random_workload):
    """A case whose schedule was accepted step by step, and is quick to build and to run."""
    random = Random(seed)
    workload = draw(random)
    while True:
        schedule, tried, accepted = random_schedule(workload, random)
        try:
            program = kf.lower(schedule, simple=True)
        except kf.ScheduleError:
            continue
        run, written = _cost(program.prepare + program.body)
        if run <= _MOST_STORES_RUN and written <= _MOST_NODES_WRITTEN:
            (sizes, inputs), *others = (
                (each, random_inputs(workload.at(each), random)) for each in random_sizes(workload, random)
            )
            return Case(schedule, inputs, random.choice([1, 2, 3]), tried, accepted, sizes, tuple(others))
        workload = draw(random)


def is_quick(schedule, most_nodes=4 * _MOST_NODES_WRITTEN):
    """Whether a schedule can be lowered, and is quick to build and to run."""
    try:
        program = kf.lower(schedule, simple=True)
    except kf.ScheduleError:
        return False
    run, written = _cost(program.prepare + program.body)
    return run <= _MOST_STORES_RUN and written <= most_nodes


def _cost(body):
    run = written = 0
    for statement in body:
        if isinstance(statement, Store):
            run, written = run + 1, written + len(statement.nodes)
        else:
            inner_run, inner_written = _cost(statement.body)
            count, mark = (statement.stop, statement.mark) if isinstance(statement, For) else (1, None)
            copies = {
                LoopKind.UNROLLED: count,
                LoopKind.TENSORIZED: count,
                LoopKind.VECTORIZED: min(-(-count // 8), 8),
            }
            run, written = run + count * inner_run, written + copies.get(mark, 1) * inner_written
    return run, written


@dataclass
class Report:
    cases: int = 0
    tried: Counter = field(default_factory=Counter)
    accepted: Counter = field(default_factory=Counter)
    failures: dict = field(default_factory=dict)

    def __str__(self):
        lines = [f"seed {seed}: {failure}" for seed, failure in self.failures.items()]
        lines += [f"{name}: {self.accepted[name]} of {count}" for name, count in sorted(self.tried.items())]
        steps = f"{self.accepted.total()} of {self.tried.total()} steps accepted"
        return "\n".join([*lines, f"{self.cases} cases, {len(self.failures)} failed; {steps}"])


def check_seeds(seeds, target="native", *, draw=random_workload, setup=None, most_failures=20):
    """Check each case in another process, which first calls `setup`."""
    report, left = Report(), list(reversed(seeds))
    while left and len(report.failures) < most_failures:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), setup) as worker:
            while left and len(report.failures) < most_failures:
                seed = left.pop()
                report.cases += 1
                try:
                    tried, accepted, failure = worker.submit(_check_seed, seed, target, draw).result()
                except BrokenProcessPool:
                    report.failures[seed] = "the process crashed or hung"
                    break
                report.tried += tried
                report.accepted += accepted
                if failure:
                    report.failures[seed] = failure
    return report


def _check_seed(seed, target, draw):
    signal.alarm(_SECONDS_FOR_A_CASE)
    try:
        case = random_case(seed, draw)
        case.check(target)
    except Exception:
        return Counter(), Counter(), traceback.format_exc(-3)
    return case.tried, case.accepted, None
