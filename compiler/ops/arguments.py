"""Checks on an operator's arguments, which often come straight from a command line."""

import math
import numbers
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

from ...runtime.dtypes import DType
from ...runtime.errors import DefinitionError, suggest
from ..diagnostics import explain
from ..language.promotion import as_dtype
from ..language.reductions import checked_integer

#: One number for both the height and the width, or one for each.
Pair = int | Sequence[int]


def refuse(cause: str, remedy: str = "") -> NoReturn:
    raise DefinitionError(explain(cause, remedy))


def integer(name: str, given: Any, least: int = 1, most: float = math.inf) -> int:
    value = checked_integer(given, name)
    if not least <= value <= most:
        allowed = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        refuse(f"{name} must be {allowed}, but is {value}.")
    return value


def sizes(**given: Any) -> list[int]:
    return [integer(name, value) for name, value in given.items()]


def pair(name: str, given: Pair, least: int = 1) -> tuple[int, int]:
    both = given if isinstance(given, tuple | list) else (given, given)
    if len(both) != 2:
        refuse(f"{name} must be one integer, or a pair (height, width), but is {given!r:.80}.")
    return integer(name, both[0], least), integer(name, both[1], least)


def real(name: str, given: Any) -> float:
    if isinstance(given, bool) or not isinstance(given, numbers.Real) or not 0 <= float(given) < math.inf:
        refuse(f"{name} must be a finite number that is not negative, but is {given!r:.80}.")
    return float(given)


def flag(name: str, given: Any) -> bool:
    # Taking the truth of anything would read the text "false" as true.
    if not isinstance(given, int) or given not in (0, 1):
        refuse(f"{name} must be True or False, but is {given!r:.80}.")
    return bool(given)


def choice(name: str, given: Any, known: Collection[str]) -> str:
    word = str(given).strip().lower()
    if word not in known:
        refuse(f"{name} cannot be {given!r:.80}.", suggest(word, known))
    return word


def number_dtype(given: Any) -> DType:
    if (dtype := as_dtype(given)) is DType.BOOL:
        refuse("dtype must be an integer or a float dtype, but is bool.")
    return dtype


def float_dtype(given: Any) -> DType:
    if not (dtype := as_dtype(given)).is_float:
        refuse(f"dtype must be float16, bfloat16, float32 or float64, but is {dtype}.")
    return dtype


def axis_number(name: str, given: Any, rank: int) -> int:
    """Negative numbers count from the end, as in NumPy."""
    return integer(name, given, -rank, rank - 1) % rank


def axis_numbers(name: str, given: int | Sequence[int], rank: int) -> tuple[int, ...]:
    axes = tuple(
        axis_number(name, each, rank) for each in (given if isinstance(given, tuple | list) else [given])
    )
    if not axes or len(set(axes)) < len(axes):
        refuse(f"{name} must name one or more different axes, but is {given!r:.80}.")
    return axes
