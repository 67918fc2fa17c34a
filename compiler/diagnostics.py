"""The shape of the compiler's error messages: the cause, the user's own line, and the remedy."""

import inspect
import linecache
from pathlib import Path

_PACKAGE = __name__.partition(".")[0]


def explain(cause: str, remedy: str = "") -> str:
    return "\n  ".join(part for part in (cause, _users_line(), remedy) if part)


def _users_line() -> str:
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == _PACKAGE:
        frame = frame.f_back
    if frame is None:
        return ""
    file, number = frame.f_code.co_filename, frame.f_lineno
    # A line of an installed library or launcher is not the user's, and would only mislead.
    is_source = file.endswith(".py") or file.startswith("<ipython-input")
    if "site-packages" in Path(file).parts or not is_source:
        return ""
    return f"{Path(file).name}:{number}   {linecache.getline(file, number).strip()}"
