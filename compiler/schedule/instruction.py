"""Instruction kinds. One decorator declares a primitive; its Python text and JSON derive from that."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, overload

from ...runtime.errors import ArgumentError
from ..extensions import note_extension
from ..stages.refusal import refuse

Function = TypeVar("Function", bound=Callable[..., Any])
Arguments = dict[str, Any]


@dataclass(frozen=True)
class Kind:
    name: str
    apply: Callable[..., Any]
    signature: inspect.Signature
    pure: bool
    stages: tuple[str, ...]
    python: Callable[[Mapping[str, str]], str] | None
    to_json: Callable[[Arguments], Arguments] | None
    from_json: Callable[[Arguments], Arguments] | None

    def bind(self, /, *positional: Any, **named: Any) -> Arguments:
        try:
            return self.signature.bind(*positional, **named).arguments
        except TypeError as error:
            refuse(
                f"{self.name} was called wrongly: {error}.",
                f"It takes: {', '.join(self.signature.parameters)}.",
            )

    def unbind(self, arguments: Arguments) -> inspect.BoundArguments:
        return inspect.BoundArguments(self.signature, arguments)


KINDS: dict[str, Kind] = {}
# A Schedule's other attributes, whose names no instruction may take.
_ATTRIBUTES = ("workload", "stage", "stages", "trace", "to_dot", "show")


@overload
def instruction(function: Function, /) -> Function: ...
@overload
def instruction(
    *,
    name: str | None = None,
    pure: bool = False,
    stages: tuple[str, ...] = ...,
    python: Callable[[Mapping[str, str]], str] | None = None,
    to_json: Callable[[Arguments], Arguments] | None = None,
    from_json: Callable[[Arguments], Arguments] | None = None,
) -> Callable[[Function], Function]: ...
def instruction(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    pure: bool = False,
    stages: tuple[str, ...] = ("stage",),
    python: Callable[[Mapping[str, str]], str] | None = None,
    to_json: Callable[[Arguments], Arguments] | None = None,
    from_json: Callable[[Arguments], Arguments] | None = None,
) -> Any:
    """Register `function(schedule, ...)` as `schedule.NAME(...)`, recorded as one step of the trace.

    A `pure` kind changes nothing, so a trace drops it unless a later step uses a loop or stage that it
    returned. `stages` names the parameters that take a stage, which a trace stores by position. `python` is
    given the text of each argument and returns the call's text. `to_json` and `from_json` convert arguments
    that JSON cannot hold; loops and stages must pass through them untouched.
    """

    def register(apply: Callable[..., Any]) -> Callable[..., Any]:
        parameters = list(inspect.signature(apply).parameters.values())[1:]
        signature = inspect.Signature(parameters)
        kind = Kind(name or apply.__name__, apply, signature, pure, stages, python, to_json, from_json)
        earlier = KINDS.get(kind.name)
        # A module that is run again, as in a notebook, may replace its own kinds.
        taken = kind.name in _ATTRIBUTES or (earlier and earlier.apply.__module__ != apply.__module__)
        if taken or not kind.name.isidentifier() or kind.name.startswith("_"):
            raise ArgumentError(
                f"{kind.name!r} cannot name an instruction: it is taken, or not a Python name."
            )
        KINDS[kind.name] = kind
        note_extension()

        @functools.wraps(apply)
        def recorded(schedule: Any, /, *positional: Any, **named: Any) -> Any:
            return schedule._call(kind, *positional, **named)

        return recorded

    return register(function) if function else register
