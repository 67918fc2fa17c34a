"""Formatting times, rates and counts for people."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..compiler import Workload
    from ..runtime.module.manifest import Kernel


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "no time"
    scales = ((1.0, "s"), (1e-3, "ms"), (1e-6, "us"))
    scale, unit = next((pair for pair in scales if seconds >= pair[0]), (1e-9, "ns"))
    return f"{figure(seconds / scale)} {unit}"


def byte_size(size: float) -> str:
    scales = ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"))
    return next(
        (f"{figure(size / scale)} {unit}" for scale, unit in scales if size >= scale), f"{size:.0f} B"
    )


def rate(work: Workload | Kernel, seconds: float) -> str:
    is_float = any(tensor.dtype.is_float for tensor in work.inputs) or work.outputs[0].dtype.is_float
    return f"{figure(work.operations / seconds / 1e9)} {'GFLOP/s' if is_float else 'GOP/s'}"


def figure(value: float) -> str:
    """At least three significant digits from 1 up, and never an exponent."""
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def printable_lines(text: str) -> str:
    """Text with its line breaks kept and other control characters escaped, so that nothing obeys them."""
    if text.replace("\n", "").isprintable():
        return text
    return "".join(
        letter if letter.isprintable() or letter == "\n" else repr(letter)[1:-1] for letter in text
    )


def template_text(value: object) -> object:
    """Escape control characters, which HTML's own escaping lets through. A macro's output is done already."""
    return value if hasattr(value, "__html__") else printable_lines(str(value))


def joined_notes(*notes: str | None) -> str | None:
    return "; ".join(filter(None, notes)) or None


def sizes_text(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={value}" for name, value in sizes.items())


def count(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'' if number == 1 else 's'}"
