"""Every failure that kernelfarm expects. A message names the cause and, where there is one, the remedy."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """The base of all kernelfarm errors."""


class DefinitionError(Error):
    """A workload is ill-formed, whatever its schedule."""


class ScheduleError(Error):
    """A schedule step is illegal, or a trace does not fit a workload."""


class TargetError(Error):
    """A target is unknown, or a module was built for another one."""


class BuildError(Error):
    """Compiling or linking failed."""


class ArgumentError(Error):
    """An argument, array or file is not what the call needs."""


class LeaseError(Error):
    """No device could be had: the tracker is away, the key is unknown, or the wait ran out."""


class KernelError(Error):
    """A kernel crashed or ran past its time limit."""


class DeviceLostError(Error):
    """A leased device went away."""


class AuthError(Error):
    """Credentials are missing, wrong or revoked."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names nearest to a mistyped one, or all of them if none is near."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(word, names):
        return f"Did you mean {' or '.join(nearest)}?"
    return f"Known: {', '.join(names) or 'none'}."
