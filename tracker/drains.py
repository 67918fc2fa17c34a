"""The drained devices, kept in a lab's folder so that they outlast the tracker."""

import json
from pathlib import Path

from ..rpc.transport.credentials import write_private
from ..rpc.transport.text import check_name, printable
from ..runtime.errors import ArgumentError
from .entities import Drain, Identity
from .keyring import locked

FILE_NAME = "drains.json"
FORMAT_VERSION = 1


def load_drains(folder: Path) -> dict[str, tuple[Identity, Drain]]:
    path, drains = folder / FILE_NAME, {}
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields["version"]) > FORMAT_VERSION:
            raise ValueError(f"it has format {version}, which is from a later kernelfarm")
        for entry in fields["drains"]:
            check_name("name", entry["name"])
            check_name("key", entry["key"])
            drain = Drain(printable(entry["by"]), printable(entry["reason"]))
            drains[entry["name"]] = Identity(entry["name"], entry["key"]), drain
    except FileNotFoundError:
        pass
    except (OSError, ValueError, TypeError, KeyError, AttributeError, ArgumentError) as error:
        # Going on without it would hand out devices that an admin has withheld.
        cause = f"it has no field {error}" if isinstance(error, KeyError) else error
        raise ArgumentError(f"cannot read {path} ({cause}). Mend it, or remove it and drain again.") from None
    return drains


def store_drain(folder: Path, device: Identity, drain: Drain | None) -> None:
    """Change one device's entry, and keep those of other trackers that share the folder."""
    with locked(folder):
        drains = load_drains(folder)
        if drain:
            drains[device.name] = device, drain
        elif not drains.pop(device.name, None):
            return
        entries = [
            {"name": name, "key": identity.key, "by": each.by, "reason": each.reason}
            for name, (identity, each) in drains.items()
        ]
        write_private(
            folder / FILE_NAME, json.dumps({"version": FORMAT_VERSION, "drains": entries}, indent=2)
        )
