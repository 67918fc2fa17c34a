"""Power-cycling a board that has stopped answering, with a command that its owner gives."""

import asyncio
import math
import os
import signal
import subprocess
import tempfile
import time
from contextlib import suppress

from ...rpc.transport.credentials import VARIABLE
from ...rpc.transport.text import printable
from ..settings import AgentSettings

# One failed self-test may be a passing fault of the network.
_FAILURES = 2
# The pause after a power cycle doubles with each that does not help, up to this many times the boot time.
_LONGEST_PAUSE = 32
_COMMAND_SECONDS = 120.0


class PowerSwitch:
    def __init__(self, settings: AgentSettings, device: str):
        self._command, self._boot_seconds, self._device = settings.power_cycle, settings.boot_seconds, device
        self._failures = 0
        self._pause = 0.0
        self._cycled = -math.inf

    @property
    def is_due(self) -> bool:
        is_rested = time.monotonic() >= self._cycled + max(self._pause, self._boot_seconds)
        return bool(self._command) and self._failures >= _FAILURES and is_rested

    def note_self_test(self, *, has_passed: bool) -> None:
        self._failures = 0 if has_passed else self._failures + 1
        if has_passed:
            self._pause = 0.0

    async def cycle(self) -> str:
        """Run the command, and say how it went."""
        try:
            failure = await self._run()
        except OSError as error:
            failure = str(error)
        self._cycled = time.monotonic()
        self._pause = min(2 * self._pause or self._boot_seconds, _LONGEST_PAUSE * self._boot_seconds)
        return f"the power-cycle command failed ({failure})" if failure else "the board was power-cycled"

    async def _run(self) -> str | None:
        assert self._command
        environment = {name: text for name, text in os.environ.items() if name != VARIABLE}
        # Not a pipe, which a program that the command leaves running would hold open.
        with tempfile.TemporaryFile() as output:
            process = await asyncio.create_subprocess_shell(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment | {"KERNELFARM_DEVICE": self._device},
                start_new_session=True,
            )
            try:
                status = await asyncio.wait_for(process.wait(), _COMMAND_SECONDS)
            except TimeoutError:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.wait()
                return f"it did not end in {_COMMAND_SECONDS:g} s"
            output.seek(max(0, output.tell() - 200))
            said = printable(output.read().decode(errors="replace").strip())
        return f"status {status}{said and f': {said}'}" if status else None
