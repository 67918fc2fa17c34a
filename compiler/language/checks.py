"""Checking the plain numbers and names in a definition."""

from numbers import Integral
from typing import Any

from ...runtime.errors import DefinitionError
from .. import limits
from ..diagnostics import explain
from .expression import Constant


def checked_integer(given: Any, what: str) -> int:
    if isinstance(given, Constant) and given.dtype.is_integer:
        given = given.value
    if isinstance(given, bool) or not isinstance(given, Integral):
        raise DefinitionError(explain(f"{what} must be an integer, but is {given!r:.80}."))
    if abs(int(given)) > limits.EXTENT:
        raise DefinitionError(explain(f"{what} is past the limit of {limits.EXTENT}."))
    return int(given)


def checked_text(given: Any, what: str) -> str:
    if not isinstance(given, str) or not given or not given.isprintable():
        raise DefinitionError(explain(f"{what} must be printable text, but is {given!r:.80}."))
    return given
