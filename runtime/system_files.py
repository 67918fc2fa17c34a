"""Reading what Linux says of a machine in /proc and /sys, whether it is this one or a board."""

from collections.abc import Callable
from pathlib import Path

# Gives the text of a file, or "" if there is no such file.
ReadFile = Callable[[str], str]


def read_local_file(path: str) -> str:
    try:
        return Path(path).read_text(errors="surrogateescape")
    except OSError:
        return ""


def core_list(text: str) -> frozenset[int]:
    """The cores in a list such as "0-3,8", which may be empty."""
    ranges = [part.split("-") for part in text.strip().split(",") if part]
    return frozenset(core for ends in ranges for core in range(int(ends[0]), int(ends[-1]) + 1))
