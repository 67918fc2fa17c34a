"""A tuning run's progress on standard error: a bar for each key on a terminal, else a line now and then."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..rpc.transport.text import printable

_LINE_SECONDS = 5.0
_BAR_SECONDS = 0.1


@dataclass(frozen=True)
class KeyProgress:
    name: str
    key: str
    state: str
    # The share of its budget of trials that is spent.
    spent: float
    # Whether to draw it however recent the last drawing is, because it will stand for a while.
    is_lasting: bool = False

    @property
    def title(self) -> str:
        return printable(f"{self.name} on {self.key}")


ShowProgress = Callable[[list[KeyProgress]], None]


def showing_progress(
    time_limit: float | None, started: float
) -> contextlib.AbstractContextManager[ShowProgress]:
    if sys.stderr.isatty():
        return _bars(time_limit or math.inf, started)
    return contextlib.nullcontext(_at_most_every(_LINE_SECONDS, _print_lines))


def _print_lines(keys: list[KeyProgress]) -> None:
    for each in keys:
        print(f"{each.title}: {each.state}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _bars(time_limit: float, started: float) -> Iterator[ShowProgress]:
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

        def draw(keys: list[KeyProgress]) -> None:
            bars.extend(progress.add_task("", total=1, state="") for _ in keys[len(bars) :])
            timed = (time.monotonic() - started) / time_limit
            for bar, each in zip(bars, keys, strict=True):
                progress.update(
                    bar, description=each.title, completed=max(timed, each.spent), state=each.state
                )
            progress.refresh()

        seldom = _at_most_every(_BAR_SECONDS, draw)
        yield lambda keys: draw(keys) if any(each.is_lasting for each in keys) else seldom(keys)


def _at_most_every(seconds: float, show: ShowProgress) -> ShowProgress:
    due = 0.0

    def show_if_due(keys: list[KeyProgress]) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + seconds
            show(keys)

    return show_if_due
