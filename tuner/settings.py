"""The options of a tuning run: their names, types and defaults, and their checks before anything starts.

To add an option, give it a field in `Settings`, a line in `Options` and a line in the docstring of `tune`.
`kernelfarm tune` passes on any of its own parameters that has the same name.
"""

from __future__ import annotations

import functools
import importlib.util
import inspect
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypedDict, TypeVar, cast

from ..runtime.errors import ArgumentError
from ..runtime.targets.target import Target
from .jobs import Builder, Runner

Function = TypeVar("Function", bound=Callable[..., object])

DEFAULT_TRIALS = 64
# The key of the private device, and of a user's own Runner.
LOCAL_KEY = "local"


@dataclass(frozen=True)
class Settings:
    """The keys to tune for, and then the options. The docstring of `tune` says what each means."""

    keys: tuple[str, ...] = ()
    _: KW_ONLY
    trials: int | None = None
    time_limit: float | None = None
    target: Target | str | Mapping[str, Any] | None = None
    threads: int | None = None
    flush: bool = False
    seed: int = 0
    db: str | os.PathLike[str] | None = None
    tracker: str | None = None
    credentials: str | os.PathLike[str] | None = None
    priority: int = 0
    wait: float = 600.0
    ray: str | None = None
    space: Callable[..., Any] | None = None
    builder: Builder | None = None
    runner: Runner | None = None
    on_cpu: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        for name in ("db", "credentials"):
            if not isinstance(path := getattr(self, name), str | os.PathLike | None):
                raise ArgumentError(f"{path!r:.80} is not a path.")
        for name in ("trials", "threads"):
            _check(name, getattr(self, name), Integral, "a whole number above zero")
        for name in ("time_limit", "wait"):
            _check(name, getattr(self, name), Real, "a number of seconds above zero")
        for name in ("seed", "priority"):
            if not isinstance(getattr(self, name), Integral):
                raise ArgumentError(f"{name} must be a whole number, not {getattr(self, name)!r}.")
        for name, method in (("builder", "build"), ("runner", "run"), ("space", "__call__")):
            if getattr(self, name) is not None and not callable(getattr(getattr(self, name), method, None)):
                raise ArgumentError(
                    f"{name} must have a {method}() method; {getattr(self, name)!r} has none."
                )
        if self.uses_lab and self.runner is not None:
            raise ArgumentError("a runner of your own takes the place of the tracker. Give one or the other.")
        if self.ray is not None and not (isinstance(self.ray, str) and self.ray):
            raise ArgumentError(f'ray must be "local" or the address of a cluster, not {self.ray!r}.')
        if self.ray not in (None, "local") and not self.uses_lab and self.runner is None:
            raise ArgumentError("a Ray cluster cannot reach this run's private device. Give a tracker too.")
        if self.ray is not None and not importlib.util.find_spec("ray"):
            raise ArgumentError(
                "Ray is not installed, since it has no wheel for some versions of Python and some hosts. "
                "Try `pip install 'kernelfarm[ray]'` or use Python 3.14 or earlier; or tune without Ray."
            )
        node_names(self.on_cpu)
        _ = self.parsed_target  # A misspelt one is refused before anything starts.

    @functools.cached_property
    def parsed_target(self) -> Target | None:
        return None if self.target is None else Target.parse(self.target)

    @property
    def database_file(self) -> Path | None:
        return _path(self.db)

    @property
    def credentials_file(self) -> Path | None:
        return _path(self.credentials)

    @property
    def uses_lab(self) -> bool:
        """Credentials name their tracker, and a key alone means the tracker of the default credentials."""
        return self.tracker is not None or self.credentials is not None or bool(set(self.keys) - {LOCAL_KEY})

    @property
    def budget(self) -> float:
        """The most trials for each key."""
        return self.trials or (math.inf if self.time_limit else DEFAULT_TRIALS)


class Options(TypedDict, total=False):
    """The options again, for type checkers: they can type `**options` by a TypedDict, but by no dataclass."""

    trials: int | None
    time_limit: float | None
    target: Target | str | Mapping[str, Any] | None
    threads: int | None
    flush: bool
    seed: int
    db: str | os.PathLike[str] | None
    tracker: str | None
    credentials: str | os.PathLike[str] | None
    priority: int
    wait: float
    ray: str | None
    space: Callable[..., Any] | None
    builder: Builder | None
    runner: Runner | None
    on_cpu: str | Sequence[str] | None


OPTIONS = {
    field.name: inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type
    )
    for field in fields(Settings)
    if field.kw_only
}


def takes_options(function: Function) -> Function:
    """Spell out a function's `**options` for `help` and `inspect.signature`, and refuse any other keyword."""
    signature = inspect.signature(function)
    *own, _ = signature.parameters.values()
    signature = signature.replace(parameters=[*own, *OPTIONS.values()])

    @functools.wraps(function)
    def checked(*arguments: object, **named: object) -> object:
        if unknown := named.keys() - signature.parameters.keys():
            raise TypeError(f"{function.__name__}() got an unexpected keyword argument {min(unknown)!r}")
        return function(*arguments, **named)

    checked.__signature__ = signature  # type: ignore[attr-defined]
    return cast(Function, checked)


def node_names(on_cpu: object) -> tuple[str, ...]:
    """A user's `on_cpu=`, which may be one name."""
    names = () if on_cpu is None else (on_cpu,) if isinstance(on_cpu, str) else on_cpu
    if not isinstance(names, list | tuple | set | frozenset) or not all(
        isinstance(each, str) for each in names
    ):
        raise ArgumentError(f"on_cpu must be a node's name or a list of names, not {on_cpu!r:.80}.")
    return tuple(names)


def _check(name: str, value: Any, kind: Any, wanted: str) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, kind) or not value > 0):
        raise ArgumentError(f"{name} must be {wanted}, not {value!r}.")


def _path(given: str | os.PathLike[str] | None) -> Path | None:
    return None if given is None else Path(given).expanduser()
