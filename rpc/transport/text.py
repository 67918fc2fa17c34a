"""Text from other machines, made safe to show."""

from collections.abc import Mapping

from ...runtime.errors import ArgumentError
from ...runtime.text import escaped
from . import limits


def printable(text: str, limit: int = limits.ERROR_CHARACTERS) -> str:
    """One line of bounded length, with control characters escaped so that no terminal obeys them."""
    return escaped(text[:limit])[:limit]


def check_name(what: str, text: str) -> None:
    if not (isinstance(text, str) and 0 < len(text) <= limits.NAME_CHARACTERS and text.isprintable()):
        raise ArgumentError(
            f"a {what} must be 1 to {limits.NAME_CHARACTERS} printable characters, not {repr(text)[:80]}"
        )


def check_labels(labels: Mapping[str, str]) -> None:
    if len(labels) > limits.LABELS:
        raise ArgumentError(f"{len(labels)} labels are too many: the limit is {limits.LABELS}")
    for label, value in labels.items():
        check_name("label", label)
        check_name("label's value", value)
