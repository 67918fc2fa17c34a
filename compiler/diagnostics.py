"""The format of the compiler's error messages: the cause, the user's own line, and the remedy."""

import inspect
import linecache
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import FrameType

_PACKAGE = __name__.partition(".")[0]


_quoted_line: ContextVar[Callable[[], str] | None] = ContextVar("quoted_line", default=None)


def explain(cause: str, remedy: str = "") -> str:
    return "\n  ".join(part for part in (cause, (_quoted_line.get() or _users_line)(), remedy) if part)


@contextmanager
def quoting(line: Callable[[], str]) -> Iterator[None]:
    """Within the block, errors quote this line of a text that is being read, not the line that reads it."""
    token = _quoted_line.set(line)
    try:
        yield
    finally:
        _quoted_line.reset(token)


def _is_ours(frame: FrameType) -> bool:
    # A worker's own module is called __main__, but still knows its package.
    return str(frame.f_globals.get("__package__")).partition(".")[0] == _PACKAGE


def _users_line() -> str:
    frame = inspect.currentframe()
    while frame and _is_ours(frame):
        frame = frame.f_back
    if frame is None:
        return ""
    file, number = frame.f_code.co_filename, frame.f_lineno
    # A line of an installed library or launcher is not the user's, and would only mislead.
    is_source = file.endswith(".py") or file.startswith("<ipython-input")
    if "site-packages" in Path(file).parts or not is_source:
        return ""
    return f"{Path(file).name}:{number}   {linecache.getline(file, number).strip()}"
