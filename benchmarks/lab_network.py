"""Machines made of network namespaces, on one switch, with no route to anything else.

Needs Linux and iproute2.
"""

import ctypes
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lab_processes import Processes, wait_until

_INSIDE = "KERNELFARM_ISOLATED"
_SUBNET = "10.77.0"


def isolate() -> None:
    """Start this program again, with a network of its own, as a process that no child can outlive."""
    if not os.environ.get(_INSIDE):
        unshare = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
        unshare += ["--map-root-user"] if os.getuid() else []
        os.execvpe("unshare", [*unshare, sys.executable, *sys.argv], os.environ | {_INSIDE: "1"})
    assert os.getpid() == 1, "refusing to change a network that this program did not make"
    _ip(
        "link set lo up",
        "link add switch type bridge",
        f"addr add {_SUBNET}.254/24 dev switch",
        "link set switch up",
    )


def _ip(*commands: str, prefix: tuple[str, ...] = ()) -> None:
    subprocess.run([*prefix, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


class NetworkHost:
    def __init__(self, group: Processes, number: int):
        self.address, self._port = f"{_SUBNET}.{number}", f"port{number}"
        holder = group.start("unshare", "--net", "--uts", "sleep", "infinity")
        self.namespace = Path(f"/proc/{holder.pid}/ns/net")
        wait_until(lambda: self.namespace.readlink() != Path("/proc/self/ns/net").readlink())
        # Put this before a command to run it on the machine.
        self.prefix = ("nsenter", f"--target={holder.pid}", "--net", "--uts")
        subprocess.run([*self.prefix, "hostname", self.address], check=True)
        _ip(f"link add {self._port} type veth peer name eth0 netns {holder.pid}", f"link set {self._port} up")
        _ip("link set lo up", f"addr add {self.address}/24 dev eth0", "link set eth0 up", prefix=self.prefix)
        self.reconnect()

    def cut_off(self) -> None:
        """Its link stays up and its packets vanish, so nobody is told."""
        _ip(f"link set {self._port} nomaster")

    def reconnect(self) -> None:
        _ip(f"link set {self._port} master switch")


@contextmanager
def inside(namespace: Path) -> Iterator[None]:
    """Processes that this thread starts in the block are on that machine."""
    setns = ctypes.CDLL(None, use_errno=True).setns
    with Path("/proc/thread-self/ns/net").open() as home, namespace.open() as away:
        if setns(away.fileno(), 0):
            raise OSError(ctypes.get_errno(), f"cannot enter {namespace}")
        try:
            yield
        finally:
            setns(home.fileno(), 0)
