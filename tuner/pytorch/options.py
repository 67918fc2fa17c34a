"""The `options` of `torch.compile`, and compiling or tuning a model as they say."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ...compiler.graph.graph import Precision
from ...frontends.model import Model
from ...runtime.errors import ArgumentError, suggest
from ...runtime.module.arguments import Array
from ...runtime.module.module import Module
from ...runtime.targets.target import Target
from ..compiling import compile
from ..settings import OPTIONS, Settings
from ..tuning import tune
from .cache import default_folder

# The module runs in this process, on PyTorch's threads or on the tensors' GPU.
_TUNING_OPTIONS = OPTIONS.keys() - {"target", "threads"} | {"key"}
_OWN_OPTIONS = {"cache", "strict", "precision"}


@dataclass(frozen=True)
class BackendOptions:
    #: For `kf.tune`. With none but `db`, nothing is measured.
    tuning: Mapping[str, Any]
    cache: Path | None
    is_strict: bool = False
    precision: Precision = Precision.FLOAT32

    @staticmethod
    def parse(options: Mapping[str, Any], mode: str | None) -> BackendOptions:
        if mode is not None:
            raise ArgumentError(f"mode={mode!r} is Inductor's. To tune, give options={{'time_limit': 60}}.")
        for name in options.keys() - _TUNING_OPTIONS - _OWN_OPTIONS:
            known = suggest(str(name), _TUNING_OPTIONS | _OWN_OPTIONS)
            raise ArgumentError(f"the kernelfarm back end has no option {name!r}. {known}")
        tuning = {
            name: value for name, value in options.items() if name in _TUNING_OPTIONS and value is not None
        }
        Settings(**{name: value for name, value in tuning.items() if name != "key"})
        if not isinstance(cache := options.get("cache", True), bool | str | os.PathLike):
            raise ArgumentError(f"the option cache must be a folder, True or False, not {cache!r:.80}.")
        if not isinstance(is_strict := options.get("strict", False), bool):
            raise ArgumentError(f"the option strict must be True or False, not {is_strict!r:.80}.")
        given = options.get("precision")
        precision = _pytorch_precision() if given is None else Precision.parse(given)
        if isinstance(cache, bool):
            return BackendOptions(tuning, default_folder() if cache else None, is_strict, precision)
        return BackendOptions(tuning, Path(cache).expanduser(), is_strict, precision)

    @property
    def measures(self) -> bool:
        return bool(self.tuning.keys() - {"db"})

    def share(self, fraction: float) -> BackendOptions:
        """The options for a part of a graph, with its share of the time."""
        if "time_limit" not in self.tuning:
            return self
        return replace(self, tuning={**self.tuning, "time_limit": self.tuning["time_limit"] * fraction})

    def identity(self) -> str:
        """All in the options that the module depends on, for the cache."""
        state: list[object] = [sorted(self.tuning.items()), self.is_strict, str(self.precision)]
        if "db" in self.tuning and not self.measures:
            # Tuning that happened since may have found better schedules. SQLite keeps the latest in a log.
            database = Path(self.tuning["db"]).expanduser().absolute()
            log = Path(f"{database}-wal")
            state += [database, database.exists() and database.stat().st_mtime_ns]
            state.append(log.stat().st_size if log.exists() else 0)
        return repr(state)

    def build(
        self, model: Model, target: Target, threads: int | None, inputs: Sequence[Array], *, tunes: bool
    ) -> Module:
        model = model.with_precision(self.precision)
        model, tuning = model.strict() if self.is_strict else model, dict(self.tuning)
        if self.measures:
            # The records must last, since the model is compiled again when a weight changes.
            tuning.setdefault("db", Path(_scratch_folder().name, "kernelfarm.db"))
        if tunes:
            return tune(model, target=target, threads=threads, inputs=inputs, **tuning).module
        return compile(model, target=target, threads=threads, db=tuning.get("db"))


def _pytorch_precision() -> Precision:
    """TF32, if PyTorch may use it for both matrix products and convolutions. Dynamo guards on the first."""
    settings = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    return Precision.TF32 if all(each.fp32_precision == "tf32" for each in settings) else Precision.FLOAT32


@functools.cache
def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="kernelfarm-")
