"""`kernelfarm tracker`"""

import asyncio
import gc
import logging
import resource
import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from ...tracker.settings import TrackerSettings
from ..lab_options import log_to_stderr


def command(
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Port 0 picks one.")
    ] = TrackerSettings.listen,
    lab: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Use TLS and tokens, from `kernelfarm lab`.")
    ] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Let anyone who can reach the address run code on the devices.")
    ] = False,
    metrics: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Serve Prometheus metrics.")
    ] = None,
    log: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Append the lab's events, as JSON Lines.")
    ] = None,
    max_hold: Annotated[
        float, typer.Option(metavar="SECONDS", min=0.1, help="The longest lease.")
    ] = TrackerSettings.max_hold,
    max_queue: Annotated[
        int, typer.Option(metavar="N", min=0, help="The most requests that may wait.")
    ] = TrackerSettings.max_queue,
) -> None:
    """Run a tracker, which hands a lab's devices out to clients."""
    from ...rpc.transport.lifetime import on_signals
    from ...tracker import serve
    from ...tracker.log_file import LogFile

    if lab and insecure:
        raise typer.BadParameter("--lab and --insecure contradict each other")
    log_to_stderr()
    leases = logging.getLogger("kernelfarm.leases")
    leases.addHandler(LogFile(log) if log else logging.StreamHandler())
    leases.propagate = False
    # Each agent and client takes a descriptor, and the usual soft limit is 1024.
    with suppress(ValueError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # A full collection stops a large lab's tracker for a tenth of a second, and few of its objects need one.
    gc.freeze()
    gc.set_threshold(100_000)
    settings = TrackerSettings(
        listen=listen, lab=lab, insecure=insecure, metrics=metrics, max_hold=max_hold, max_queue=max_queue
    )

    async def run() -> None:
        stop = on_signals(signal.SIGINT, signal.SIGTERM)
        await serve(settings, stop, lambda address: print(f"listening on {address}", flush=True))

    asyncio.run(run())
