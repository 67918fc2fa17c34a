"""`kernelfarm tune`"""

import contextlib
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from ..runtime.errors import ArgumentError
from ..tuner.farm.child import collect_seldom
from ..tuner.settings import OPTIONS, Settings
from . import options
from .lab_options import CredentialsFile, require_tracker


def command(
    context: typer.Context,
    workload: options.WorkloadName,
    arguments: options.WorkloadArguments = None,
    trials: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            help="New candidates for each key: 64, 16 a kernel of a model, or all that fit --time.",
        ),
    ] = None,
    time_limit: Annotated[
        float | None, typer.Option("--time", metavar="SECONDS", help="For the whole run.")
    ] = None,
    target: Annotated[
        str | None,
        typer.Option("--target", metavar="TARGET", help="Any that the device can run. By default, its own."),
    ] = None,
    threads: options.Threads = None,
    flush: options.Flush = False,
    seed: Annotated[int, typer.Option(metavar="N", min=0, help="Seeds the search.")] = Settings.seed,
    db: options.DatabaseFile = options.DEFAULT_DATABASE,
    tracker: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="A lab. Without one, candidates run on this machine."),
    ] = None,
    key: Annotated[list[str] | None, typer.Option(help="Which devices to tune for. May be repeated.")] = None,
    credentials: CredentialsFile = None,
    priority: Annotated[
        int, typer.Option(metavar="N", min=-10, max=10, help="Higher is served first.")
    ] = Settings.priority,
    wait: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long to queue for a device.")
    ] = Settings.wait,
    ray: Annotated[
        str | None, typer.Option(metavar="local|ADDRESS", help="Build and run in Ray actors.")
    ] = None,
    inputs: Annotated[
        Path | None,
        typer.Option(
            metavar="IN.npz", help="Arrays to check and time on. Their shapes give a model its sizes."
        ),
    ] = None,
    as_json: options.AsJson = False,
    strict: options.Strict = False,
    precision: options.Precision = None,
    on_cpu: options.OnCpu = None,
) -> None:
    """Search for a fast schedule. Every trial is stored as it ends, and a later run resumes from them."""
    started = time.monotonic()
    collect_seldom()
    # After computing the reference, OpenBLAS's threads would busy-wait on the cores that build and measure.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    given = {name: value for name, value in context.params.items() if name in OPTIONS}
    try:
        settings = Settings(tuple(dict.fromkeys(key or ())), **given)
    except ArgumentError as error:
        raise typer.BadParameter(str(error)) from None
    if settings.uses_lab:
        require_tracker(tracker, credentials)

    from ..tuner.farm.farm import Farm

    # The farm's processes load their libraries while this one loads its own.
    with _ending_like_ctrl_c(), Farm(settings) as farm:
        from .tuning import tune_and_summarise
        from .workloads import load_workload

        subject = load_workload(workload, arguments or [], inputs, strict=strict, precision=precision)
        outcome = tune_and_summarise(farm, subject, inputs, started, as_json=as_json)
    if outcome.error:
        raise outcome.error
    if outcome.interrupted:
        raise KeyboardInterrupt


@contextlib.contextmanager
def _ending_like_ctrl_c() -> Iterator[None]:
    """Take SIGTERM and SIGHUP for Ctrl-C. One that is ignored, as under `nohup`, stays so."""
    ending = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) == signal.SIG_DFL]
    is_ending = False

    def interrupt(*_: object) -> None:
        # `timeout` and a closing terminal each signal twice, and the second must not cut the summary short.
        nonlocal is_ending
        if not is_ending:
            is_ending = True
            raise KeyboardInterrupt

    for each in ending:
        signal.signal(each, interrupt)
    try:
        yield
    finally:
        if not is_ending:
            for each in ending:
                signal.signal(each, signal.SIG_DFL)
