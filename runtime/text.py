"""Showing text that came from a file or from another machine."""

from collections.abc import Sequence


def escaped(text: str) -> str:
    """The text on one line, with control characters spelt out so that no terminal obeys them."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def table(rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
    """The lines of a table, with its cells escaped. `alignments` has a "<" or a ">" for each column."""
    cells = [[escaped(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, alignments, widths, strict=True)
        ).rstrip()
        for row in cells
    ]
