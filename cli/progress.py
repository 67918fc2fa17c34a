"""A tuning run's progress on standard error: a bar for each key on a terminal, else a line now and then."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator

from ..rpc.transport.text import printable
from ..tuner.run.task import Task
from ..tuner.settings import Settings
from ..tuner.units import count
from .summary import speed

_LINE_SECONDS = 5.0
_BAR_SECONDS = 0.1

OnTrial = Callable[[list[Task]], None]


def showing_progress(settings: Settings, started: float) -> contextlib.AbstractContextManager[OnTrial]:
    if sys.stderr.isatty():
        return _bars(settings, started)
    return contextlib.nullcontext(_at_most_every(_LINE_SECONDS, _print_lines))


def _print_lines(tasks: list[Task]) -> None:
    for task in tasks:
        print(f"{_title(task)}: {_state(task)}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _bars(settings: Settings, started: float) -> Iterator[OnTrial]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(24),
        TextColumn("{task.fields[state]}", markup=False),
    )
    # Drawn only when a trial ends: a thread that redrew it could run in the middle of a measurement.
    with Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False) as progress:
        bars = [progress.add_task("starting", total=1, state="")]

        def draw(tasks: list[Task]) -> None:
            bars.extend(progress.add_task("", total=1, state="") for _ in tasks[len(bars) :])
            timed = (time.monotonic() - started) / (settings.time_limit or math.inf)
            for bar, task in zip(bars, tasks, strict=True):
                done = max(timed, task.trials / settings.budget)
                progress.update(bar, description=_title(task), completed=done, state=_state(task))
            progress.refresh()

        yield _at_most_every(_BAR_SECONDS, draw)


def _at_most_every(seconds: float, show: OnTrial) -> OnTrial:
    due = 0.0

    def on_trial(tasks: list[Task]) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + seconds
            show(tasks)

    return on_trial


def _title(task: Task) -> str:
    return printable(f"{task.stored.workload.name} on {task.key}")


def _state(task: Task) -> str:
    failed = f", {task.failures.total()} failed" if task.failures else ""
    return count(task.trials, "trial") + failed + (f", best {speed(task)}" if task.best else "")
