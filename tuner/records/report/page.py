"""Gathers what the page shows. The template escapes everything that it is given, so names stay text."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from ....compiler import Schedule, lower
from ....runtime import counters
from ....runtime.errors import Error
from ... import units
from ..database import reading
from ..models import model_summaries
from ..records import Records, StoredTask
from ..rows import Record, Trial, is_disturbed
from . import chart as geometry
from .chart import Chart, TrialPoint, chart
from .model import model_sections

_ACTIVITIES = ("reference", "search", "build", "measure")


@dataclass(frozen=True)
class DeviceRow:
    name: str
    trials: int
    failures: int
    # Measured times, not normalised ones, so that a slow device shows.
    best: float | None
    median: float | None


@dataclass(frozen=True)
class FailureRow:
    cause: str
    count: int
    # The first record that failed so, and that trial of it.
    record: int
    example: Trial


@dataclass(frozen=True)
class Section:
    task: StoredTask
    trials: int
    # The records that were imported, and have no time from here.
    imported: int
    best: Record | None
    is_disturbed: bool
    unchecked: str | None
    listings: Mapping[str, str]
    chart: Chart | None
    wall: float
    spent: Mapping[str, float]
    devices: list[DeviceRow]
    failures: list[FailureRow]
    finalists: list[tuple[Record, counters.Counters]]


def render(db: Path) -> str:
    with reading(db) as records:
        runs = records.spent()
        models = model_sections(model_summaries(records))
        # A model's kernel that was never tried has nothing to show beyond its row in the model's table.
        untried = {row.task for model in models for row in model.kernels if not records.count(row.task)}
        sections = [_section(records, task, runs) for task in records.tasks() if task.id not in untried]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        finalize=units.template_text,
    )
    return environment.get_template("page.html").render(
        name=db.name,
        models=models,
        sections=sections,
        shown_tasks={section.task.id for section in sections},
        units=units,
        frame=geometry,
        counters=counters,
    )


def _section(records: Records, task: StoredTask, runs: Mapping[int, Mapping[str, float]]) -> Section:
    # The traces are dropped as they are read, since they are most of a database.
    ranked: list[tuple[int, Trial, Trial]] = []
    history: list[tuple[int, Trial]] = []
    imported = 0
    for record in records.of(task.id):
        # An import's trials took none of this database's time, and their times do not compare with its own.
        own = [trial for trial in record.history if not trial.hops]
        history += ((record.id, trial) for trial in own)
        if own and not record.trial.hops:
            ranked.append((record.id, own[0], record.trial))
        else:
            imported += 1
    best, schedule = next(records.fastest(task), (None, None))
    # Runs are laid end to end. One that was killed left no total, so its last trial stands for its end.
    lengths: dict[int, float] = defaultdict(float)
    for _, trial in history:
        lengths[trial.run] = max(lengths[trial.run], trial.elapsed)
    spent: dict[str, float] = dict.fromkeys(_ACTIVITIES, 0.0)
    starts, wall = {}, 0.0
    for run, length in sorted(lengths.items()):
        totals = runs.get(run, {})
        starts[run], wall = wall, wall + max(length, totals.get("wall", 0.0))
        spent = {activity: seconds + totals.get(activity, 0.0) for activity, seconds in spent.items()}
    points = [
        TrialPoint(starts[first.run] + first.elapsed, trial.seconds, _label(number, trial))
        for number, first, trial in ranked
    ]
    return Section(
        task=task,
        trials=len(ranked),
        imported=imported,
        best=best,
        is_disturbed=bool(best and is_disturbed(best.trial.spread)),
        unchecked=records.unchecked(task.id),
        listings=_listings(schedule) if schedule else {},
        chart=chart(points) if any(point.seconds for point in points) else None,
        wall=wall,
        spent=spent,
        devices=_devices(history),
        failures=_failures(history),
        finalists=[
            (finalist, counted)
            for number, counted in records.counters(task.id).items()
            if (finalist := records.numbered(task.id, number))
        ],
    )


def _label(record: int, trial: Trial) -> str:
    return f"record {record}: {trial.failure.cause if trial.failure else units.duration(trial.seconds)}"


def _listings(schedule: Schedule) -> dict[str, str]:
    try:
        loops = str(lower(schedule))
    except Error as error:
        loops = str(error)
    return {"Best schedule": str(schedule), "Its trace": str(schedule.trace), "Its loop program": loops}


def _devices(history: Sequence[tuple[int, Trial]]) -> list[DeviceRow]:
    measured: dict[str, list[float | None]] = defaultdict(list)
    for _, trial in history:
        if trial.device:
            measured[trial.device].append(None if trial.failure else trial.measured_seconds)
    rows = []
    for name, results in sorted(measured.items()):
        times = [seconds for seconds in results if seconds]
        median = statistics.median(times) if times else None
        rows.append(
            DeviceRow(name, len(results), len(results) - len(times), min(times, default=None), median)
        )
    return rows


def _failures(history: Sequence[tuple[int, Trial]]) -> list[FailureRow]:
    failed = [(trial.failure.cause, (record, trial)) for record, trial in history if trial.failure]
    examples = dict(reversed(failed))
    counts = Counter(cause for cause, _ in failed)
    return [FailureRow(cause, count, *examples[cause]) for cause, count in counts.most_common()]
