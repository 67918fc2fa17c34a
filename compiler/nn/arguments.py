"""Checks on an operator's arguments, which often come straight from a command line."""

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn, ParamSpec, TypeVar

from ...runtime.dtypes import DType
from ...runtime.errors import DefinitionError, suggest
from ..diagnostics import explain
from ..language.checks import checked_integer
from ..language.linear import Extent
from ..language.promotion import as_dtype
from ..language.sizes import capacity, checked_extent, is_sized
from ..language.tensor import Tensor

#: One integer, or one for each of several axes.
Integers = int | Sequence[int]
#: One width for all sides, or an entry for each axis: a width for both of its sides, or (before, after).
Padding = int | Sequence[int | Sequence[int]]

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_MOST_TENSORS_SHOWN = 8


def operator(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Declare an operator of kf.nn.

    Each argument that is annotated as a tensor is checked to be one. A DefinitionError gains the operator's
    name and its tensors' shapes, so the checks inside need only name the argument at fault.
    """
    parameters = inspect.signature(function).parameters
    tensor_types = {
        name: parameter.annotation
        for name, parameter in parameters.items()
        if parameter.annotation in (Tensor, Tensor | None)
    }

    @functools.wraps(function)
    def checked(*positional: Parameters.args, **named: Parameters.kwargs) -> Result:
        try:
            for name, value in (*zip(parameters, positional, strict=False), *named.items()):
                if not isinstance(value, tensor_types.get(name, object)):
                    refuse(
                        f"{name} must be a tensor, but is {value!r:.80}.", "Use kf.placeholder for an array."
                    )
            return function(*positional, **named)
        except DefinitionError as error:
            # Where one operator calls another, the message names only the one that the user called.
            cause = vars(error).setdefault("cause", str(error))
            error.args = (f"nn.{checked.__name__}({_shapes([*positional, *named.values()])}): {cause}",)
            raise

    return checked


def _shapes(given: list[Any]) -> str:
    flat = [item for each in given for item in (each if isinstance(each, tuple | list) else [each])]
    shown = [f"{each.name}: {each.dtype}{list(each.shape)}" for each in flat if isinstance(each, Tensor)]
    return ", ".join(shown[:_MOST_TENSORS_SHOWN] + ["..."] * (len(shown) > _MOST_TENSORS_SHOWN))


def refuse(cause: str, remedy: str = "") -> NoReturn:
    raise DefinitionError(explain(cause, remedy))


def integer(name: str, given: Any, least: int = 1, most: float = math.inf) -> int:
    if is_sized(given):
        refuse(f"{name} must be the same in every call, but is the run-time size {given}.")
    value = checked_integer(given, name)
    if not least <= value <= most:
        allowed = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        refuse(f"{name} must be {allowed}, but is {value}.")
    return value


def extent(name: str, given: Any, least: int = 1) -> Extent:
    """An integer, or a run-time size that can reach `least`."""
    if not is_sized(given):
        return integer(name, given, least)
    if capacity(checked_extent(given, name)) < least:
        refuse(f"{name} must be at least {least}, but is {given}.")
    return given


def sizes(**given: Any) -> list[Extent]:
    return [extent(name, value) for name, value in given.items()]


def listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, tuple | list | range) else [given]


def for_each_axis(name: str, given: Any, count: int) -> list[Any]:
    if not isinstance(given, tuple | list | range):
        return [given] * count
    if len(given) != count:
        refuse(f"{name} must be one value, or one for each of {count} axes, but is {given!r:.80}.")
    return list(given)


def integers(name: str, given: Integers, count: int, least: int = 1) -> list[int]:
    return [integer(name, each, least) for each in for_each_axis(name, given, count)]


def padding(name: str, given: Padding, count: int, least: int = 0) -> list[tuple[Extent, Extent]]:
    """The widths (before, after) for each of `count` axes."""
    widths = []
    for entry in for_each_axis(name, given, count):
        sides = entry if isinstance(entry, tuple | list) else (entry, entry)
        if len(sides) != 2:
            refuse(f"each entry of {name} must be one width or (before, after), but one is {entry!r:.80}.")
        widths.append((extent(name, sides[0], least), extent(name, sides[1], least)))
    return widths


def finite(name: str, given: Any) -> float:
    if isinstance(given, bool) or not isinstance(given, numbers.Real) or not math.isfinite(given):
        refuse(f"{name} must be a finite number, but is {given!r:.80}.")
    return float(given)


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


def floats(**given: Tensor) -> None:
    for name, tensor in given.items():
        if not tensor.dtype.is_float:
            refuse(f"{name} must have a float dtype, but is {tensor.dtype}.", "Convert it with kf.nn.cast.")


def least_rank(rank: int, **given: Tensor) -> None:
    for name, tensor in given.items():
        if len(tensor.shape) < rank:
            refuse(f"{name} must have at least {rank} dimensions, but has shape {tensor.shape}.")


def vectors(length: Extent, **given: Tensor | None) -> None:
    for name, tensor in given.items():
        if tensor is not None and tensor.shape != (length,):
            refuse(f"{name} must have shape ({length},), but has {tensor.shape}.")


def tensors(name: str, given: Any) -> list[Tensor]:
    if (
        not isinstance(given, tuple | list)
        or not given
        or not all(isinstance(each, Tensor) for each in given)
    ):
        refuse(f"{name} must be one or more tensors, but is {given!r:.80}.")
    return list(given)


def axis_number(name: str, given: Any, rank: int) -> int:
    """Negative numbers count from the end, as in NumPy."""
    if not rank:
        refuse(f"{name} is {given!r:.80}, but a tensor of shape () has no axes.")
    return integer(name, given, -rank, rank - 1) % rank


def axis_numbers(name: str, given: Integers | None, rank: int) -> tuple[int, ...]:
    """The axes in the order given. None stands for all of them."""
    axes = tuple(range(rank) if given is None else (axis_number(name, each, rank) for each in listed(given)))
    if len(set(axes)) < len(axes):
        refuse(f"{name} must name different axes, but is {given!r:.80}.")
    return axes
