"""`kernelfarm show`"""

import json
import sys
from enum import StrEnum
from typing import Annotated

import typer

from . import options


class View(StrEnum):
    SCHEDULE = "schedule"
    TRACE = "trace"
    LOOPS = "loops"
    LL = "ll"
    ASM = "asm"
    PTX = "ptx"


def command(
    workload: options.OptionalWorkload = None,
    arguments: options.WorkloadArguments = None,
    view: Annotated[View, typer.Option("--as", case_sensitive=False, help="What to print.")] = View.SCHEDULE,
    target: options.TargetName = None,
    key: options.StoredKey = None,
    threads: options.Threads = None,
    flush: options.Flush = False,
    untuned: options.Untuned = False,
    record: options.RecordNumber = None,
    db: options.DatabaseFile = options.DEFAULT_DATABASE,
    as_json: options.AsJson = False,
) -> None:
    """Print the best stored schedule, or what it compiles to."""
    from ..compiler import build, lower
    from .selection import select

    chosen = select(
        workload,
        arguments or [],
        db=db,
        target=target,
        key=key,
        threads=threads,
        flush=flush,
        untuned=untuned,
        record=record,
    )
    print(chosen, *chosen.failures, sep="\n  ", file=sys.stderr)
    match view:
        case View.SCHEDULE:
            text = str(chosen.schedule)
        case View.TRACE:
            text = str(chosen.schedule.trace)
        case View.LOOPS:
            text = str(lower(chosen.schedule))
        case _:
            text = build(chosen.schedule, chosen.target, threads=chosen.threads).source(view.value)
    result = {
        "record": chosen.record and chosen.record.id,
        "as": view,
        "text": text,
        "failures": chosen.failures,
    }
    print(json.dumps(result) if as_json else text)
