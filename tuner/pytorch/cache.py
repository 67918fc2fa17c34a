"""Compiled modules on disk, so that a second process need not compile them again."""

import functools
import hashlib
import os
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from ... import compiler, frontends, runtime, tuner
from ...runtime.errors import Error
from ...runtime.module.module import Module, load
from ...runtime.targets.host import host_target

#: A module holds its weights. Past this, those that were used longest ago are deleted.
MOST_BYTES = 8 << 30


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kernelfarm" / "torch"


def find(folder: Path, description: str) -> Module | None:
    """A file that is damaged counts as missing."""
    with suppress(Error):
        module = load(path := _path(folder, description))
        with suppress(OSError):
            path.touch()
        return module
    return None


def store(folder: Path, description: str, module: Module) -> None:
    """A folder that is full or read-only costs only time."""
    with suppress(Error, OSError):
        # Its files are machine code, and hold the user's weights.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        module.save(_path(folder, description))
        files = {path: path.stat() for path in folder.glob("graph-*.kfm")}
        total = 0
        for path in sorted(files, key=lambda path: -files[path].st_mtime_ns):
            if (total := total + files[path].st_size) > MOST_BYTES:
                path.unlink()


def _path(folder: Path, description: str) -> Path:
    return folder / f"graph-{hashlib.sha256((_installation() + description).encode()).hexdigest()}.kfm"


@functools.cache
def _installation() -> str:
    """What else a module depends on. The files' times tell apart two checkouts of one version."""
    folders = (Path(package.__path__[0]) for package in (compiler, frontends, runtime, tuner))
    times = sorted(path.stat().st_mtime_ns for folder in folders for path in folder.rglob("*.py"))
    return repr([*map(metadata.version, ("llvmlite", "torch")), host_target().to_json(), times])
