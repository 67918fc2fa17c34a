"""The work of `kernelfarm tune`, apart from the command so that it is imported while the farm starts."""

import json
from pathlib import Path

import typer

from ..compiler import Workload
from ..frontends.model import Model
from ..tuner.checking import Arrays, given_inputs
from ..tuner.farm.farm import Farm
from ..tuner.run.run import Entry, Outcome, Run
from ..tuner.run.task import Task
from ..tuner.units import count
from .array_files import read_inputs
from .progress import KeyProgress, showing_progress
from .summary import describe, speed, task_json, task_lines, to_json

# The outcome, and the result for each key as lines and as JSON.
Results = tuple[Outcome, list[str], list[dict[str, object]]]


def tune_and_summarise(
    farm: Farm, subject: Workload | Model, inputs: Path | None, started: float, *, as_json: bool
) -> Outcome:
    definition = subject._graph if isinstance(subject, Model) else subject
    arrays = given_inputs(
        definition, read_inputs(inputs, definition.inputs, partial=True) if inputs else None
    )
    if isinstance(subject, Model):
        outcome, lines, results = _tune_model(farm, subject, arrays, started)
    elif farm.settings.on_cpu:
        raise typer.BadParameter("only a model has nodes.", param_hint="--on-cpu")
    else:
        outcome, lines, results = _tune_workload(farm, subject, arrays, started)
    print(
        json.dumps(to_json(outcome, results)) if as_json else describe(outcome, farm.settings.db, lines),
        flush=True,
    )
    return outcome


def _tune_workload(farm: Farm, workload: Workload, arrays: Arrays, started: float) -> Results:
    def progress(task: Task) -> KeyProgress:
        failed = f", {task.failures.total()} failed" if task.failures else ""
        state = count(task.trials, "trial") + failed + (f", best {speed(task)}" if task.best else "")
        return KeyProgress(workload.name, task.key, state, task.trials / farm.settings.budget)

    with showing_progress(farm.settings.time_limit, started) as show:
        entries = [Entry(workload, inputs=arrays)]
        outcome = Run(
            farm, entries, started, lambda tasks: show([*map(progress, tasks)]), with_baseline=True
        ).execute()
    return (
        outcome,
        [line for task in outcome.tasks for line in task_lines(task)],
        [*map(task_json, outcome.tasks)],
    )


def _tune_model(farm: Farm, model: Model, arrays: Arrays, started: float) -> Results:
    from ..tuner.models.run import ModelRun
    from ..tuner.models.state import ModelState
    from .models.summary import model_json, model_lines, model_progress

    def progress(state: ModelState) -> KeyProgress:
        is_lasting = not state.activity.startswith("tuning")
        return KeyProgress(
            model.name, state.key, model_progress(state), state.trials / run.budget, is_lasting
        )

    with showing_progress(farm.settings.time_limit, started) as show:
        run = ModelRun(farm, model, arrays, started, lambda states: show([*map(progress, states)]))
        outcome = run.execute()
    return (
        outcome,
        [line for state in run.states for line in model_lines(state)],
        [*map(model_json, run.states)],
    )
