"""`kernelfarm device`"""

import asyncio
import logging
import signal
from dataclasses import replace
from typing import Annotated

import typer

from ...devices.agent.fork_server import ForkServer
from ...devices.agent.probe import probe
from ...devices.settings import AgentSettings, Hardware, gpu_hardware
from ...runtime.errors import DeviceLostError
from ..lab_options import CredentialsFile, Tracker, log_to_stderr, require_tracker


def command(
    key: Annotated[str, typer.Option(help="The kind of device. Clients ask for devices by key.")],
    tracker: Tracker = None,
    name: Annotated[str | None, typer.Option(help="By default, the host's name and a number.")] = None,
    label: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="May be repeated.")] = None,
    cores: Annotated[
        str | None, typer.Option(metavar="0,2-3", help="By default, agents on one host share its cores out.")
    ] = None,
    cuda: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Offer this NVIDIA GPU, counted from 0.")
    ] = None,
    ssh: Annotated[
        str | None,
        typer.Option(metavar="HOST", help="Drive a board that has no Python. May hold ssh's options."),
    ] = None,
    emulator: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="Run kernels under this emulator. Needs --target.")
    ] = None,
    target: Annotated[str | None, typer.Option(help="What the emulator, or the board, is.")] = None,
    credentials: CredentialsFile = None,
    memory: Annotated[
        int, typer.Option(metavar="MIB", min=128, help="What a worker may use.")
    ] = Hardware.memory_bytes >> 20,
    cache: Annotated[
        int, typer.Option(metavar="MIB", min=1, help="Memory for uploaded modules and test data.")
    ] = AgentSettings.cache_bytes >> 20,
    power_cycle: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", help="A shell command to run when the board stops answering."),
    ] = None,
    boot_time: Annotated[
        float, typer.Option(metavar="SECONDS", min=1, help="The least time between two power cycles.")
    ] = AgentSettings.boot_seconds,
) -> None:
    """Offer this machine to a tracker. It will run any code that the tracker's clients send.

    SIGTERM lets the present lease finish first. Ctrl-C stops at once.
    """
    require_tracker(tracker, credentials)
    if cuda is not None and (ssh, emulator, target, cores) != (None,) * 4:
        raise typer.BadParameter(
            "it does not go with --ssh, --emulator, --target or --cores", param_hint="--cuda"
        )
    hardware = _hardware(ssh, emulator, target, cores) if cuda is None else gpu_hardware(cuda)
    settings = AgentSettings(
        tracker=tracker,
        key=key,
        name=name,
        labels=_parse_labels(label or []),
        cores=None if cores is None else _parse_cores(cores),
        credentials=credentials,
        hardware=replace(hardware, memory_bytes=memory << 20),
        cache_bytes=cache << 20,
        power_cycle=power_cycle,
        boot_seconds=boot_time,
    )
    log_to_stderr()
    if not hardware.on_host:
        _probe(settings)
    fork_server = ForkServer(settings.hardware)  # It loads LLVM while this process loads gRPC.

    from ...devices import run_agent
    from ...rpc.transport.lifetime import on_signals

    async def run() -> None:
        await run_agent(
            settings, on_signals(signal.SIGINT), drain=on_signals(signal.SIGTERM), fork_server=fork_server
        )

    asyncio.run(run())


def _probe(settings: AgentSettings) -> None:
    try:
        probe(settings.hardware)
    except DeviceLostError as error:
        if not settings.power_cycle:
            raise
        logging.getLogger("kernelfarm").warning("%s A power cycle may bring it back.", error)


def _hardware(ssh: str | None, emulator: str | None, target: str | None, cores: str | None) -> Hardware:
    if ssh is None and emulator is None:
        if target is not None:
            raise typer.BadParameter(
                "it goes with --ssh or --emulator; this machine reports its own", param_hint="--target"
            )
        return Hardware()
    if ssh is not None and emulator is not None:
        raise typer.BadParameter("give --ssh or --emulator, not both")
    if emulator is not None and not target:
        raise typer.BadParameter(
            "it needs --target; `kernelfarm targets` lists some", param_hint="--emulator"
        )
    if cores is not None:
        raise typer.BadParameter(
            "it pins only kernels that run in this machine's workers", param_hint="--cores"
        )
    options = {"ssh": ssh or "", "emulator": emulator or "", "target": target or ""}
    return Hardware(
        backend="kernelfarm.devices.backends.bare.backend:BareBackend", options=options, on_host=False
    )


def _parse_labels(texts: list[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for text in texts:
        name, _, value = (part.strip() for part in text.partition("="))
        if not (name and value) or labels.setdefault(name, value) != value:
            raise typer.BadParameter(
                f"write NAME=VALUE, once for each name, not {text!r}", param_hint="--label"
            )
    return labels


def _parse_cores(text: str) -> tuple[int, ...]:
    cores: set[int] = set()
    for part in text.split(","):
        ends = [end.strip() for end in part.split("-", 1)]
        if not all(end.isdecimal() and len(end) < 6 for end in ends) or int(ends[0]) > int(ends[-1]):
            raise typer.BadParameter(
                f"write numbers and ranges, such as 0,2-3, not {text!r}", param_hint="--cores"
            )
        cores.update(range(int(ends[0]), int(ends[-1]) + 1))
    return tuple(sorted(cores))
