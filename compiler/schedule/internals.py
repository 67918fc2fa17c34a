"""What lowering and the search may do with a Schedule beyond its public methods.

Code outside this folder goes through here, and never touches a Schedule's private attributes.
"""

from typing import Any

from ..analysis.attachment import enclosing_loops
from ..stages.stage import Stages
from .instruction import Kind
from .schedule import Chooser, Schedule

__all__ = ["Chooser", "DraftSchedule", "check_attachments", "set_chooser", "stages_of"]


def stages_of(schedule: Schedule) -> Stages:
    """The stages by tensor, producers first. It is not a copy, so ask again after any step."""
    return schedule._stages


def set_chooser(schedule: Schedule, choose: Chooser) -> None:
    """Let `choose(key, options)` make the schedule's sampling decisions, in place of its seed."""
    schedule._choose = choose


def check_attachments(schedule: Schedule) -> None:
    """Raise a ScheduleError if a stage is computed where one of its readers could not see it."""
    enclosing_loops(schedule._stages)


class DraftSchedule(Schedule):
    """A faster schedule, for a candidate that is only estimated.

    It records no trace, and a refused step may leave it half changed. Attachments are not checked after each
    step, so call `check_attachments` once at the end.
    """

    def _call(self, kind: Kind, /, *positional: Any, **named: Any) -> Any:
        arguments = [tuple(each) if type(each) is list else each for each in positional]
        return kind.apply(self, *arguments, **named)
