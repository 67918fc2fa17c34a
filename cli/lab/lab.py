"""`kernelfarm lab`"""

import shlex
from pathlib import Path
from typing import Annotated

import typer


def command(
    folder: Annotated[Path, typer.Argument(help="Where to keep them. It must be new or empty.")],
    tracker: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where others will reach the tracker.")],
    certificate: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An existing certificate for HOST, as PEM.")
    ] = None,
    private_key: Annotated[Path | None, typer.Option(metavar="FILE", help="That certificate's key.")] = None,
    authority: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The private authority that signed it, if one did.")
    ] = None,
) -> None:
    """Create a lab's credentials: a certificate, and tokens for devices, clients and an admin."""
    from ...rpc.transport.address import split
    from ...tracker.founding import found_lab

    found_lab(folder, tracker, certificate=certificate, private_key=private_key, authority=authority)
    print(f"Made device.json, client.json and admin.json in {folder}. Each is a secret: copy it with care.\n")
    listen = f"0.0.0.0:{split(tracker)[1]}"
    print(f"  here          kernelfarm tracker --lab {shlex.quote(str(folder))} --listen {listen}")
    print("  on a device   kernelfarm device --credentials device.json --key KEY")
    print("  on a laptop   kernelfarm join client.json")
