"""A trace: the steps that made a schedule. It prints as Python, saves as JSON and replays on a workload."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ...runtime.errors import ArgumentError, ScheduleError, suggest
from .. import limits
from ..display import Code
from ..documents import read_document, write_document
from ..language.workload import Workload
from ..naming import Names, identifier
from ..stages.refusal import refuse
from .instruction import KINDS, Arguments, Kind

if TYPE_CHECKING:
    from .schedule import Schedule

_FORMAT, _VERSION = "kernelfarm trace", 1
_CONTAINERS = (tuple, dict, list, range)


@dataclass(frozen=True)
class StepResult:
    """A reference to what an earlier step returned; with `item`, to one element of it."""

    step: int
    item: int | None


Result = StepResult  # Traces that release 0.1 pickled name the class so.


@dataclass(frozen=True)
class StageAt:
    """A reference to a stage, by its position when the step ran. Its name is only for printing."""

    position: int
    name: str = field(compare=False)


@dataclass(frozen=True)
class Step:
    kind: str
    arguments: Arguments
    #: A name for what the step returned, or for each element of it. Only printing uses them.
    results: str | tuple[str, ...] | None = field(default=None, compare=False)


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` inside lists, tuples and dicts, but not to an int in a list.

    Lists become tuples, as they do through JSON.
    """
    if not isinstance(value, _CONTAINERS):
        return change(value)
    if isinstance(value, dict):
        return {key: map_leaves(item, change) for key, item in value.items()}
    if isinstance(value, range) and value[limits.OPTIONS :]:
        refuse(f"{value} is past the limit of {limits.OPTIONS} options.")
    # Most leaves are the integer options of sampling steps, so skipping them saves most of the time.
    return tuple([item if type(item) is int else map_leaves(item, change) for item in value])


@dataclass(frozen=True, repr=False)
class Trace(Code):
    """Two traces are equal if they differ at most in names."""

    steps: tuple[Step, ...]

    @staticmethod
    def of(steps: list[Step]) -> Trace:
        """The trace of these steps, without the pure ones whose results nothing uses."""
        used: set[int] = set()

        def note_use(leaf: Any) -> None:
            if isinstance(leaf, StepResult):
                used.add(leaf.step)

        for number, step in reversed(list(enumerate(steps))):
            if number in used or not KINDS[step.kind].pure:
                used.add(number)
                map_leaves(step.arguments, note_use)
        if len(used) == len(steps):
            return Trace(tuple(steps))
        numbers = {old: new for new, old in enumerate(sorted(used))}

        def renumber(leaf: Any) -> Any:
            return StepResult(numbers[leaf.step], leaf.item) if isinstance(leaf, StepResult) else leaf

        return Trace(
            tuple(
                replace(steps[old], arguments=map_leaves(steps[old].arguments, renumber)) for old in numbers
            )
        )

    @property
    def decisions(self) -> dict[str | int, Any]:
        """What each sampling step chose, by its name or else by its position among them."""
        sampled = [step.arguments for step in self.steps if "decision" in step.arguments]
        return {each.get("name") or number: each["decision"] for number, each in enumerate(sampled)}

    def apply(self, workload: Workload) -> Schedule:
        """Replay the steps on a workload of the same structure."""
        from .schedule import Schedule  # which records traces, and so imports this module

        schedule = Schedule(workload)
        results: list[Any] = []

        def resolve(leaf: Any) -> Any:
            try:
                if isinstance(leaf, StepResult):
                    return results[leaf.step] if leaf.item is None else results[leaf.step][leaf.item]
                return schedule.stages[leaf.position].tensor if isinstance(leaf, StageAt) else leaf
            except (LookupError, TypeError):
                raise ScheduleError("it uses a stage or loop that this workload does not have.") from None

        for number, step in enumerate(self.steps, start=1):
            try:
                results.append(schedule._perform(_kind(step.kind), map_leaves(step.arguments, resolve)))
            except ScheduleError as error:
                raise ScheduleError(
                    f"step {number} of the trace ({step.kind}) does not fit: {error}"
                ) from None
        return schedule

    def to_json(self) -> str:
        return self._json

    @cached_property
    def _json(self) -> str:
        steps = []
        for step in self.steps:
            convert = _kind(step.kind).to_json
            arguments = convert(dict(step.arguments)) if convert else step.arguments
            steps.append([step.kind, {key: _encode(value) for key, value in arguments.items()}, step.results])
        return write_document(_FORMAT, _VERSION, {"steps": steps})

    @staticmethod
    def from_json(text: str | bytes) -> Trace:
        """Load a saved trace. Only registered instruction kinds can be named in it."""
        with read_document(text, _FORMAT, _VERSION) as content:
            if len(content["steps"]) > limits.TRACE_STEPS:
                raise ArgumentError(f"this trace is past the limit of {limits.TRACE_STEPS} steps.")
            steps: list[Step] = []
            for saved in content["steps"]:
                steps.append(_decode_step(saved, steps))
            return Trace(tuple(steps))

    def __hash__(self) -> int:
        return hash(tuple(step.kind for step in self.steps))

    def __str__(self) -> str:
        """Python that repeats the steps on a Schedule called `s`."""
        names = Names("s", "kf", "_")
        variables: dict[StepResult, str] = {}
        lines = []
        for number, step in enumerate(self.steps):
            call = _call_text(_kind(step.kind), step.arguments, variables)
            targets = []
            for item, wanted in _returned(step).items():
                targets.append(names.claim(identifier(wanted)) if wanted else "_")
                variables[StepResult(number, item)] = targets[-1]
            left = (
                f"({targets[0]},)"
                if isinstance(step.results, tuple) and len(targets) == 1
                else ", ".join(targets)
            )
            lines.append(f"{left} = {call}" if targets else call)
        return "\n".join(lines)


def moved_steps(steps: tuple[Step, ...], offset: int) -> tuple[Step, ...]:
    """The steps as they would stand `offset` places later in a trace."""

    def move(leaf: Any) -> Any:
        return StepResult(leaf.step + offset, leaf.item) if isinstance(leaf, StepResult) else leaf

    return tuple(replace(step, arguments=map_leaves(step.arguments, move)) for step in steps)


def _returned(step: Step) -> dict[int | None, str]:
    if isinstance(step.results, tuple):
        return dict(enumerate(step.results))
    return {None: step.results} if step.results else {}


def _kind(name: str) -> Kind:
    if name not in KINDS:
        raise ScheduleError(
            f"the trace uses an instruction called {name!r:.80}, which is not registered. "
            f"If it is your own, import its module first. {suggest(name, KINDS)}"
        )
    return KINDS[name]


def _call_text(kind: Kind, arguments: Arguments, variables: dict[StepResult, str]) -> str:
    def text(value: Any) -> str:
        match value:
            case StepResult():
                return variables[value]
            case StageAt():
                return text(value.name)
            case tuple():
                return f"[{', '.join(map(text, value))}]"
            case dict():
                return f"{{{', '.join(f'{text(key)}: {text(item)}' for key, item in value.items())}}}"
            case str() if value.isprintable():
                return json.dumps(value, ensure_ascii=False)
        return repr(value)

    if kind.python:
        return kind.python({key: text(value) for key, value in arguments.items()})
    bound = kind.unbind(arguments)
    parts = [*map(text, bound.args), *(f"{key}={text(value)}" for key, value in bound.kwargs.items())]
    return f"s.{kind.name}({', '.join(parts)})"


def _encode(value: Any) -> Any:
    match value:
        case StepResult():
            return {"result": [value.step, value.item]}
        case StageAt():
            return {"stage": [value.position, value.name]}
        case tuple() | list():
            return [item if type(item) is int else _encode(item) for item in value]
        case dict():
            return {"items": [[_encode(key), _encode(item)] for key, item in value.items()]}
        case None | bool() | int() | float() | str():
            return value
    raise ScheduleError(f"a trace cannot store {value!r:.80}. Give its instruction to_json and from_json.")


def _decode_step(saved: Any, earlier: list[Step]) -> Step:
    where = f"step {len(earlier) + 1}"
    match saved:
        case [str(name), dict(given), results]:
            kind, where = _kind(name), f"{where}, {name}"
        case _:
            raise ValueError(f"{where} is not an instruction with its arguments and results")
    try:
        arguments = {key: _decode(value, earlier) for key, value in given.items()}
        bound = kind.unbind(kind.from_json(arguments) if kind.from_json else arguments)
        if unknown := set(bound.arguments) - set(kind.signature.parameters):
            raise ValueError(f"it has no argument {min(unknown)!r:.40}")
        arguments = map_leaves(kind.signature.bind(*bound.args, **bound.kwargs).arguments, lambda leaf: leaf)
        if skipped := set(bound.arguments) - set(arguments):
            raise ValueError(f"an argument before {min(skipped)} is missing")
        if "decision" in arguments and isinstance(arguments.get("name"), dict | tuple):
            raise ValueError("its name is not text")
    except (ValueError, TypeError) as error:
        raise ValueError(f"in {where}: {error}") from None
    names = tuple(map(str, results)) if isinstance(results, list) else results and str(results)
    return Step(name, arguments, names or None)


def _decode(value: Any, earlier: list[Step]) -> Any:
    match value:
        case {"result": [int(step), item]} if 0 <= step < len(earlier) and item in _returned(earlier[step]):
            return StepResult(step, item)
        case {"stage": [int(position), str(name)]} if position >= 0:
            return StageAt(position, name)
        case {"items": list(items)}:
            return {_decode(key, earlier): _decode(item, earlier) for key, item in items}
        case list():
            return tuple([item if type(item) is int else _decode(item, earlier) for item in value])
        case dict():
            raise ValueError(f"{value!r:.80} refers to nothing")
    return value
