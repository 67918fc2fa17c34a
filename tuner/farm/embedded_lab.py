"""The private tracker and device of a run that was given no tracker, together in one process.

They are the same tracker and agent as in any lab. The tracker listens on a socket in a folder that only this
user can enter, which is what keeps the machine's other users out.
"""

import contextlib
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

from ...devices.settings import OWN_HARDWARE
from ...runtime.errors import LeaseError
from ...runtime.processes import spawn
from ..settings import LOCAL_KEY
from .child import private_folder
from .placement import Cores

_EXIT_SECONDS = 5.0


def runs_on_cores(kind: str) -> bool:
    """Whether kernels of this kind of target take this machine's cores from the builders."""
    return OWN_HARDWARE[kind].on_host


class EmbeddedLab:
    def __init__(self, cores: Cores, kind: str = "llvm") -> None:
        self._folder = str(private_folder())
        self._process = spawn(
            __name__, self._folder, kind, *map(str, cores), stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def wait_for_address(self) -> str:
        assert self._process.stdout
        with self._process.stdout as output:
            if not (address := output.readline().decode().strip()):
                raise LeaseError(
                    f"the private tracker did not start: it ended with status {self._process.wait()}."
                )
        return address

    def close(self) -> None:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            # Until it has given its address, it has nothing to finish.
            self._process.wait(_EXIT_SECONDS if self._process.stdout.closed else 0)
        self._process.kill()
        self._process.wait()
        self._process.stdout.close()
        shutil.rmtree(self._folder, ignore_errors=True)


def _serve(folder: Path, kind: str, cores: tuple[int, ...]) -> None:
    from ...devices.agent.fork_server import ForkServer

    # The fork server starts first, so that it imports LLVM while this process imports gRPC.
    fork_server = ForkServer(hardware := OWN_HARDWARE[kind])

    import asyncio

    from ...devices import AgentSettings, run_agent
    from ...rpc.transport.lifetime import stop_with_parent
    from ...tracker import TrackerSettings, serve

    async def run_both() -> None:
        stop = stop_with_parent()

        async def fall_silent() -> None:
            """Hide the errors that gRPC logs for the calls that shutting down cancels."""
            await stop.wait()
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)

        async with asyncio.TaskGroup() as both:
            both.create_task(fall_silent())

            def on_ready(address: str) -> None:
                settings = AgentSettings(
                    tracker=address, key=LOCAL_KEY, name=LOCAL_KEY, cores=cores or None, hardware=hardware
                )
                both.create_task(run_agent(settings, stop, fork_server=fork_server))
                with contextlib.suppress(BrokenPipeError):
                    print(address, flush=True)

            # However slowly the agent starts, its key must not be refused as unknown.
            tracker = TrackerSettings(listen=f"unix:{folder / 'tracker'}", grace=math.inf)
            await serve(tracker, stop, on_ready=on_ready)

    asyncio.run(run_both())


if __name__ == "__main__":
    try:
        _serve(Path(sys.argv[1]), sys.argv[2], tuple(sorted(map(int, sys.argv[3:]))))
    finally:
        shutil.rmtree(sys.argv[1], ignore_errors=True)
