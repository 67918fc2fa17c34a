"""A device whose health a test controls. Workers import this through PYTHONPATH."""

import asyncio
import sys
from pathlib import Path

from kernelfarm.devices.backends.cpu import CpuBackend
from kernelfarm.runtime.errors import DeviceLostError


class Unpluggable(CpuBackend):
    def __init__(self, cable):
        self._cable = Path(cable)

    def launch(self, *arguments):
        if not self._cable.exists():
            raise DeviceLostError("the cable is out\x1b[2J")
        return super().launch(*arguments)


if __name__ == "__main__":
    from kernelfarm.devices import AgentSettings, Hardware, run_agent  # A worker must not load gRPC.

    tracker, name, backend, cable, *switch = sys.argv[1:]
    hardware = Hardware(backend=backend, options={"cable": cable}, on_host=False)
    power = {"power_cycle": switch[0], "boot_seconds": 1.0} if switch else {}
    settings = AgentSettings(tracker=tracker, key=name, name=name, hardware=hardware, **power)
    asyncio.run(run_agent(settings, asyncio.Event()))
