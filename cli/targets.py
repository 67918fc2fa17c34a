"""`kernelfarm targets`"""

import json
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from ..runtime.backend import backend_for
from ..runtime.targets.tags import TAGS
from ..runtime.targets.target import Target


def command(
    target: Annotated[str | None, typer.Argument(help="Show only this target, in any spelling.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """List the tags for common hardware, or show what a target stands for."""
    known = {"native": "this machine"} | {name: tag.hardware for name, tag in TAGS.items()}
    names = list(known) if target is None else [target]
    rows = [_describe(name, known.get(name.strip().lower(), "")) for name in names]
    if as_json:
        print(json.dumps({"targets": rows}))
    elif target is not None:
        for field, value in rows[0].items():
            if value != "":
                print(f"{field:17}{value}")
    else:
        table = Table("tag", "hardware", "cpu", "vectors", box=None, pad_edge=False)
        table.columns[0].no_wrap = True
        for row in rows:
            table.add_row(row["name"], row["hardware"], row["cpu"], _vectors(row))
        Console(markup=False, highlight=False).print(table)


def _describe(name: str, hardware: str) -> dict[str, Any]:
    target = Target.parse(name)
    fields = ["identity", "triple", "cpu", "cores", *backend_for(target.kind).hardware_fields]
    return {"name": name, "hardware": hardware} | {field: getattr(target, field) for field in fields}


def _vectors(row: dict[str, Any]) -> str:
    if "vector_bytes" not in row:
        return ""
    return f"{row['vector_registers']} x {8 * row['vector_bytes']} bits" if row["vector_bytes"] else "none"
