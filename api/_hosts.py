"""Refusing a host that kernelfarm cannot run on, before an import fails in a way that explains nothing."""

import sys
from types import TracebackType


def refuse_windows() -> None:
    """Raise ImportError on Windows. If nothing catches it, as in the command, it is printed as one line."""
    if sys.platform != "win32":
        return
    refusal = ImportError("kernelfarm does not run on Windows itself. Install it in WSL: `wsl --install`.")
    usual_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if error is refusal:
            print(f"error: {error}", file=sys.stderr)
        else:
            usual_hook(kind, error, traceback)

    sys.excepthook = hook
    raise refusal
