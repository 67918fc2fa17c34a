"""The limits that a worker puts on itself before it runs uploaded code. The agent hides its memory too.

docs/security.md says what this does and does not stop.
"""

import ctypes
import os
import resource
import struct
import sys
from contextlib import suppress
from pathlib import Path

from .system_calls import refuse_changes_to_files

_libc = ctypes.CDLL(None, use_errno=True)

_PR_SET_DUMPABLE, _PR_SET_NO_NEW_PRIVS = 4, 38
# Landlock's system calls have the same numbers on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_QUERY_VERSION = _RULE_PATH_BENEATH = 1
_READ_FILES_AND_FOLDERS = 0b1100
# For each version of Landlock, what it added to the rights on files, the rights on TCP, and the scopes.
_RIGHTS = {1: ((1 << 13) - 1, 0, 0), 3: (1 << 14, 0, 0), 4: (0, 0b11, 0), 6: (0, 0, 0b11)}


def hide_from_siblings() -> None:
    """Keep other processes of this user out of this one's memory and environment."""
    if sys.platform == "linux":
        _libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)


def limit_memory(size: int) -> None:
    """Limit this process and those it starts. A core dump would hold a client's data, so there is none."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # The limit is lower already, or this system has none.
        resource.setrlimit(resource.RLIMIT_DATA, (size, size))


def raise_oom_score() -> None:
    """Make the out-of-memory killer choose this process or one of its children, and not the agent."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def landlock_version() -> int:
    return max(0, _libc.syscall(_CREATE_RULESET, None, 0, _QUERY_VERSION)) if sys.platform == "linux" else 0


def make_ruleset() -> int | None:
    """Rules that allow reading installed code, but no other file, no writing, no TCP and no signals.

    None where the system has no Landlock.
    """
    if not (version := landlock_version()):
        return None
    handled = [
        sum(column) for column in zip(*(_RIGHTS[each] for each in _RIGHTS if each <= version), strict=True)
    ]
    ruleset = _call(_CREATE_RULESET, struct.pack("=QQQ", *handled), 24, 0)
    packages = [module for name, module in sys.modules.items() if name.partition(".")[0] == "kernelfarm"]
    folders = {folder for package in packages for folder in getattr(package, "__path__", ())}
    for folder in {*folders, *sys.path, "/usr/lib", "/lib", "/sys"}:
        if Path(folder).is_dir():
            descriptor = os.open(folder, os.O_PATH)
            _call(
                _ADD_RULE,
                ruleset,
                _RULE_PATH_BENEATH,
                struct.pack("=Qi", _READ_FILES_AND_FOLDERS, descriptor),
                0,
            )
            os.close(descriptor)
    return ruleset


def confine(ruleset: int) -> None:
    """Put this thread, and all that it starts, under the rules for good."""
    _libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
    refuse_changes_to_files(_libc)


def _call(number: int, *arguments: object) -> int:
    result: int = _libc.syscall(number, *arguments)
    if result < 0:
        raise OSError(ctypes.get_errno(), "cannot confine a worker with Landlock")
    return result
