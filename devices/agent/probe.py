"""Checking the hardware before an agent starts, so that a mistake is an error and not a quarantine."""

import json
import subprocess
from dataclasses import asdict

from ...runtime import errors
from ...runtime.processes import spawn
from ..settings import Hardware


def probe(hardware: Hardware) -> None:
    """Open the hardware in a child process, and raise the error that it meets there, if any.

    For a bare board this also builds the executor, which would not fit in a worker's time limit.
    """
    description = json.dumps(asdict(hardware))
    with spawn(
        "kernelfarm.devices.worker.probing", description, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        assert child.stdout
        report = child.stdout.read()
        # Leaving the block closes the child's standard input, which would kill it before it had tidied up.
        status = child.wait()
    if status:
        raise errors.DeviceLostError(f"the process that opens the hardware ended with status {status}.")
    if report:
        name, message = json.loads(report)
        raise getattr(errors, name, errors.Error)(message)
