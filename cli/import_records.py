"""`kernelfarm import`"""

from pathlib import Path
from typing import Annotated

import typer

from . import options


def command(
    source: Annotated[
        Path, typer.Argument(metavar="FILE", help="An export, or another database. - is standard input.")
    ],
    db: options.DatabaseFile = options.DEFAULT_DATABASE,
) -> None:
    """Add the records that the database lacks. They rank behind its own until a tune has raced them."""
    from ..tuner.records.merging import merge
    from ..tuner.units import count

    merged = merge(Path("/dev/stdin") if str(source) == "-" else source.expanduser(), db.expanduser())
    updated = f", and newer trials of {merged.updated:,}" if merged.updated else ""
    print(f"Imported {count(merged.added, 'record')}{updated}. {merged.known:,} were in {db} already.")
    if merged.contested:
        print(
            f"For {count(merged.contested, 'workload')}, the best that was measured here stays the best "
            "until the next `kernelfarm tune` races the imported ones against it."
        )
