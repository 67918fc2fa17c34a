"""Gathers what the page shows. The template escapes everything that it is given, so names stay text."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from ....compiler import Schedule, lower
from ....runtime.errors import Error
from ... import units
from ..database import reading
from ..records import Record, Records, StoredTask
from . import chart as geometry
from .chart import Chart, TrialPoint, chart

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
    example: Record


@dataclass(frozen=True)
class Section:
    task: StoredTask
    trials: int
    best: Record | None
    listings: Mapping[str, str]
    chart: Chart | None
    wall: float
    spent: Mapping[str, float]
    devices: list[DeviceRow]
    failures: list[FailureRow]


def render(db: Path) -> str:
    with reading(db) as records:
        runs = records.spent()
        sections = [_section(records, task, runs) for task in records.tasks()]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    return template.render(name=db.name, sections=sections, units=units, frame=geometry)


def _section(records: Records, task: StoredTask, runs: Mapping[int, Mapping[str, float]]) -> Section:
    trials = list(records.of(task.id))
    best, schedule = next(records.fastest(task), (None, None))
    # Runs are laid end to end. One that was killed left no total, so its last trial stands for its end.
    lengths = {record.run: 0.0 for record in trials}
    for record in trials:
        lengths[record.run] = max(lengths[record.run], record.elapsed)
    spent: dict[str, float] = dict.fromkeys(_ACTIVITIES, 0.0)
    starts, wall = {}, 0.0
    for run, length in sorted(lengths.items()):
        totals = runs.get(run, {})
        starts[run], wall = wall, wall + max(length, totals.get("wall", 0.0))
        spent = {activity: seconds + totals.get(activity, 0.0) for activity, seconds in spent.items()}
    points = [
        TrialPoint(starts[each.run] + each.elapsed, each.trial.seconds, _label(each)) for each in trials
    ]
    return Section(
        task=task,
        trials=len(trials),
        best=best,
        listings=_listings(schedule) if schedule else {},
        chart=chart(points) if best else None,
        wall=wall,
        spent=spent,
        devices=_devices(trials),
        failures=_failures(trials),
    )


def _label(record: Record) -> str:
    failure = record.trial.failure
    return f"record {record.id}: {failure.cause if failure else units.duration(record.trial.seconds)}"


def _listings(schedule: Schedule) -> dict[str, str]:
    try:
        loops = str(lower(schedule))
    except Error as error:
        loops = str(error)
    return {"Best schedule": str(schedule), "Its trace": str(schedule.trace), "Its loop program": loops}


def _devices(records: Sequence[Record]) -> list[DeviceRow]:
    measured: dict[str, list[float | None]] = defaultdict(list)
    for record in records:
        if record.trial.device:
            measured[str(record.trial.device)].append(
                None if record.trial.failure else record.trial.measured_seconds
            )
    rows = []
    for name, results in sorted(measured.items()):
        times = [seconds for seconds in results if seconds]
        median = statistics.median(times) if times else None
        rows.append(
            DeviceRow(name, len(results), len(results) - len(times), min(times, default=None), median)
        )
    return rows


def _failures(records: Sequence[Record]) -> list[FailureRow]:
    failed = [(record.trial.failure.cause, record) for record in records if record.trial.failure]
    examples = dict(reversed(failed))
    counts = Counter(cause for cause, _ in failed)
    return [FailureRow(cause, count, examples[cause]) for cause, count in counts.most_common()]
