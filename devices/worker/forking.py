"""The fork server's process: loads what workers need, then forks and ends them as its agent orders.

It never sees a client's data, so each worker starts clean. Its standard input is a pipe that only the agent
can write to, and which therefore closes when the agent dies, however that happens.
"""

import gc
import json
import os
import select
import signal
import socket
import sys
import traceback
from contextlib import suppress
from typing import NoReturn

from ...runtime.processes import die_with_parent
from .. import confinement
from ..backends.backend import backend_class
from ..fork_protocol import FORK, MESSAGE, PING
from ..settings import Hardware
from . import worker


def main(orders: socket.socket, hardware: Hardware) -> None:
    confinement.raise_oom_score()  # First, since a process that is not dumpable may not write its own score.
    confinement.hide_from_siblings()
    # A worker meets the same error again, and can tell the agent of it.
    with suppress(Exception):
        backend_class(hardware).preload()
    ruleset = confinement.make_ruleset() if hardware.on_host else None
    gc.freeze()  # A collection in a worker would otherwise copy every page that holds an object.
    # The wait status of each worker, once it has one.
    workers: dict[int, int | None] = {}
    try:
        while True:
            if not select.select([orders], [], [], 1.0)[0]:
                _end_frozen(workers)
                continue
            message, descriptors, _, _ = socket.recv_fds(orders, MESSAGE.size, 1)
            if not message:
                return
            (order,) = MESSAGE.unpack(message)
            if order == FORK:
                with socket.socket(fileno=descriptors[0]) as connection:
                    if not (answer := os.fork()):
                        orders.close()
                        _become_worker(connection, hardware, ruleset)
                workers[answer] = None
            else:
                answer = PING if order == PING else _end(order, workers.pop(order))
            orders.sendall(MESSAGE.pack(answer))
    finally:
        for process, status in workers.items():
            _end(process, status)


def _end(process: int, status: int | None) -> int:
    if status is not None:
        return status
    # It may not have made its group yet, so it is killed by its own id too.
    os.kill(process, signal.SIGKILL)
    _kill_group(process)
    return os.waitpid(process, 0)[1]


def _kill_group(process: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process, signal.SIGKILL)


def _end_frozen(workers: dict[int, int | None]) -> None:
    """Kill workers that were stopped by a signal, since they cannot enforce their own time limit."""
    for process in [process for process, status in workers.items() if status is None]:
        changed, status = os.waitpid(process, os.WNOHANG | os.WUNTRACED)
        if changed:
            _kill_group(process)
            workers[process] = _end(process, None) if os.WIFSTOPPED(status) else status


def _become_worker(connection: socket.socket, hardware: Hardware, ruleset: int | None) -> NoReturn:
    try:
        os.setpgid(0, 0)
        connection.set_inheritable(False)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        confinement.limit_memory(hardware.memory_bytes)
        if ruleset is not None:
            confinement.confine(ruleset)
        die_with_parent()  # Standard input is the agent's pipe, inherited through the fork.
        worker.serve(connection, hardware)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


if __name__ == "__main__":
    with suppress(ConnectionError):
        main(socket.socket(fileno=int(sys.argv[1])), Hardware(**json.loads(sys.argv[2])))
    os._exit(0)
