"""Explaining a run that ended before any trial had finished."""

import asyncio
from collections.abc import Mapping

from ..units import duration
from .task import Task

_ACTIVITIES = {
    "reference": "computing the reference outputs",
    "search": "proposing candidates",
    "build": "building",
    "measure": "checking and timing",
}


def where_the_time_went(task: Task, elapsed: float, spent: Mapping[str, float]) -> str:
    """`spent` has the seconds of each activity's steps that finished."""
    if isinstance(problem := task.problem, asyncio.Future) and (not problem.done() or problem.cancelled()):
        return (
            f"After {duration(elapsed)}, the reference outputs that candidates are checked against were "
            "still being computed. NumPy visits every term of a reduction, masked or not, and can be far "
            "slower than a kernel. Allow more time, set trials in place of a time limit, or tune a smaller "
            "size"
        )
    longest_first = sorted(_ACTIVITIES.keys() & spent.keys(), key=spent.__getitem__, reverse=True)
    parts = [f"{_ACTIVITIES[name]} took {duration(spent[name])}" for name in longest_first if spent[name]]
    return (
        f"Of {duration(elapsed)}, {', '.join(parts)}. At the end a candidate was still being built or run, "
        "or was waiting for a device. Allow more time or trials"
    )
