"""`kernelfarm report`"""

import json
from pathlib import Path
from typing import Annotated

import typer

from . import options


def command(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE")] = Path("report.html"),
    db: options.DatabaseFile = options.DEFAULT_DATABASE,
    as_json: options.AsJson = False,
) -> None:
    """Write one self-contained HTML page about everything in a database."""
    from ..runtime.files import write_atomically
    from ..tuner.records.report import render

    options.refuse_to_overwrite(db, output)
    write_atomically(output, render(db.expanduser()).encode())
    print(json.dumps({"file": str(output)}) if as_json else f"wrote {output}")
