"""Refusing a schedule step."""

from typing import Any, NoReturn

from ...runtime.errors import ScheduleError
from .. import limits
from ..diagnostics import explain


def refuse(cause: str, remedy: str = "") -> NoReturn:
    raise ScheduleError(explain(cause, remedy))


def checked_count(value: Any, what: str, *, least: int = 1, most: int = limits.EXTENT) -> int:
    if type(value) is not int or not least <= value <= most:
        refuse(f"{what} must be an integer from {least} to {most}, but is {value!r:.80}.")
    return value
