"""Unique names for stages, loops and symbols."""

import keyword
import re


class Names:
    """Hands out each name once, numbering the repeats."""

    def __init__(self, *reserved: str) -> None:
        self._repeats = dict.fromkeys(reserved, 0)

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._repeats:
            self._repeats[wanted] += 1
            name = f"{wanted}_{self._repeats[wanted]}"
        self._repeats[name] = 0
        return name


def identifier(text: str) -> str:
    """The nearest thing to `text` that Python, C and LLVM all accept as a name."""
    name = re.sub(r"[^A-Za-z0-9_]", "_", text)
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"_{name}"
