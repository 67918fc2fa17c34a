"""Users' text, made safe for a C header."""

import re
from collections.abc import Sequence


def c_name(name: str) -> str:
    return re.sub(r"\W", "_", name, flags=re.ASCII)


def c_names(names: Sequence[str]) -> list[str]:
    """A different name for each. Those that would collide with an earlier one are numbered from 2."""
    wanted = list(map(c_name, names))
    chosen: dict[str, None] = {}
    for first in wanted:
        name, number = first, 1
        while name in chosen or (number > 1 and name in wanted):
            number += 1
            name = f"{first}_{number}"
        chosen[name] = None
    return list(chosen)


def c_comment(text: str) -> str:
    """Text that cannot end a comment, or join lines with a backslash or a trigraph."""
    return re.sub(r"[^ -~]|[*\\?]", "_", text)
