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
    PLAN = "plan"
    GRAPH = "graph"
    WORKLOAD = "workload"


def command(
    context: typer.Context,
    workload: options.OptionalWorkload = None,
    arguments: options.WorkloadArguments = None,
    view: Annotated[
        View,
        typer.Option("--as", case_sensitive=False, help="What to print. For a model the default is plan."),
    ] = View.SCHEDULE,
    kernel: Annotated[
        str | None, typer.Option(metavar="NAME", help="One kernel of a model, as its plan names it.")
    ] = None,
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
    """Print the best stored schedule, what it compiles to, its definition, or a model's plan or graph."""
    from ..compiler import Workload, build, lower
    from .models.selection import ModelSelection
    from .selection import select
    from .workloads import load_workload

    subject = (
        load_workload(workload, arguments or [], inputs, strict=strict, precision=precision)
        if workload and not record
        else workload
    )
    if kernel is not None and (record or isinstance(subject, Workload)):
        raise typer.BadParameter("only a model has kernels to choose from.", param_hint="--kernel")
    if view is View.WORKLOAD and isinstance(subject, Workload):
        # A definition needs no record, and no search.
        text = subject.to_text().rstrip("\n")
        print(json.dumps({"record": None, "as": view, "text": text, "failures": []}) if as_json else text)
        return
    chosen = select(
        subject,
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
        needs_records=False,
    )
    if isinstance(chosen, ModelSelection):
        if (source := context.get_parameter_source("view")) and source.name == "DEFAULT":
            view = View.PLAN if kernel is None else View.SCHEDULE
        if view is not View.GRAPH:
            print(chosen, file=sys.stderr)
        text = chosen.view(view.value) if kernel is None else chosen.kernel_view(view.value, kernel)
        print(json.dumps({**chosen.to_json(), "as": view, "text": text}) if as_json else text)
        return
    print(chosen, *chosen.failures, sep="\n  ", file=sys.stderr)
    match view:
        case View.SCHEDULE:
            text = str(chosen.schedule)
        case View.TRACE:
            text = str(chosen.schedule.trace)
        case View.LOOPS:
            text = str(lower(chosen.schedule))
        case View.WORKLOAD:
            text = chosen.schedule.workload.to_text().rstrip("\n")
        case View.PLAN:
            text = str(build(chosen.schedule, chosen.target, threads=chosen.threads).plan)
        case View.GRAPH:
            raise typer.BadParameter("only a model has a graph. For a workload, try --as loops.")
        case _:
            text = build(chosen.schedule, chosen.target, threads=chosen.threads).source(view.value)
    result = {
        "record": chosen.record and chosen.record.id,
        "as": view,
        "text": text,
        "failures": chosen.failures,
    }
    print(json.dumps(result) if as_json else text)
