"""The options of one tuning run, checked before anything starts."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from ..runtime.errors import ArgumentError
from .jobs import Builder, Runner

DEFAULT_TRIALS = 64
DEFAULT_WAIT = 600.0
# The key of the private device, and of a user's own Runner.
LOCAL_KEY = "local"


@dataclass(frozen=True)
class Settings:
    """See `tune` for what each means."""

    trials: int | None = None
    time_limit: float | None = None
    threads: int | None = None
    flush: bool = False
    seed: int = 0
    db: Path | None = None
    tracker: str | None = None
    keys: tuple[str, ...] = ()
    credentials: Path | None = None
    priority: int = 0
    wait: float = DEFAULT_WAIT
    ray: str | None = None
    space: Callable[..., Any] | None = None
    builder: Builder | None = None
    runner: Runner | None = None

    def __post_init__(self) -> None:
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

    @property
    def uses_lab(self) -> bool:
        """Credentials name their tracker, and a key alone means the tracker of the default credentials."""
        return bool(self.tracker is not None or self.credentials or set(self.keys) - {LOCAL_KEY})

    @property
    def budget(self) -> float:
        """The trials for each key."""
        return self.trials or (math.inf if self.time_limit else DEFAULT_TRIALS)


def _check(name: str, value: Any, kind: Any, wanted: str) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, kind) or not value > 0):
        raise ArgumentError(f"{name} must be {wanted}, not {value!r}.")
