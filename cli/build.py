"""`kernelfarm build`"""

import json
from pathlib import Path
from typing import Annotated

import typer

from . import options


def command(
    output: Annotated[
        Path,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="A module for kf.load; or a .o or .so for C, with a header beside it.",
        ),
    ],
    workload: options.OptionalWorkload = None,
    arguments: options.WorkloadArguments = None,
    inputs: options.SizingInputs = None,
    target: options.TargetName = None,
    key: options.StoredKey = None,
    threads: options.Threads = None,
    flush: options.Flush = False,
    untuned: options.Untuned = False,
    record: options.RecordNumber = None,
    db: options.DatabaseFile = options.DEFAULT_DATABASE,
    as_json: options.AsJson = False,
    strict: options.Strict = False,
    precision: options.Precision = None,
    on_cpu: options.OnCpu = None,
) -> None:
    """Compile the best stored schedule, or a whole model, into a file. It needs no lab."""
    from ..compiler import build
    from ..runtime.errors import ArgumentError
    from .models.selection import ModelSelection
    from .selection import describe_failure, select

    for source in filter(None, [db, inputs, Path(workload) if workload else None]):
        options.refuse_to_overwrite(source, output)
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
        inputs=inputs,
        strict=strict,
        precision=precision,
        on_cpu=on_cpu or (),
    )
    if isinstance(chosen, ModelSelection):
        chosen.module().save(output)
        print(
            json.dumps({"file": str(output), **chosen.to_json()}) if as_json else f"wrote {output}: {chosen}"
        )
        return
    trial = chosen.record.trial if chosen.record else None
    if trial and trial.failure:
        raise ArgumentError(
            f"record {record} failed when it was tried, so it is not built: {describe_failure(trial)}"
        )
    build(chosen.schedule, chosen.target, threads=chosen.threads).save(output)
    if not as_json:
        print(f"wrote {output}: {chosen}")
        return
    result = {
        "file": str(output),
        "workload": chosen.schedule.workload.name,
        "target": chosen.target.identity,
        "threads": chosen.threads,
        "record": chosen.record and chosen.record.id,
        "seconds": trial and trial.seconds,
        "mode": chosen.task and chosen.task.mode,
    }
    print(json.dumps(result))
