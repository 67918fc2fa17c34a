"""A Ray cluster on loopback whose nodes a test adds and kills, and a laptop that is no part of it."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import threading

import psutil
from kernelfarm.tuner.farm.child import private_folder
from kernelfarm.tuner.farm.ray.actors import private_environment

from support.lab import is_gone

HEAD = """
import sys
from ray.cluster_utils import Cluster
node = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
head = {**node, "include_dashboard": False, "ray_client_server_port": int(sys.argv[1])}
cluster = Cluster(initialize_head=True, head_node_args=head)
print("answer", cluster.address, flush=True)
for _ in sys.stdin:
    print("answer", cluster.add_node(**node).all_processes["raylet"][0].process.pid, flush=True)
"""

# Runs in the laptop's namespaces. It listens on the forwarded ports there, and hands the sockets out.
LAPTOP = """
import os, socket, subprocess, sys
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
listeners = [socket.create_server(("127.0.0.1", int(port))) for port in sys.argv[2].split(",")]
socket.send_fds(socket.socket(fileno=int(sys.argv[1])), [b"."], [each.fileno() for each in listeners])
os.execv(sys.argv[3], sys.argv[3:])
"""


def actors(root):
    found = []
    for process in root.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [process] if " ".join(process.cmdline()).startswith("ray::Host") else []
    return found


def kill_tree(root):
    for process in [root, *root.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


class RayNodes:
    """It starts as a head node alone. Every node has one CPU."""

    def __init__(self):
        self._home, self._nodes = private_folder(), []
        self.environment = os.environ | private_environment(self._home)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.client_address = f"ray://127.0.0.1:{port}"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        # Ray Client's server forks for each client, and with gRPC's fork handlers that child may die.
        environment = self.environment | {"GRPC_ENABLE_FORK_SUPPORT": "0"}
        self._head = subprocess.Popen([sys.executable, "-c", HEAD, str(port)], env=environment, **pipes)
        self.root = psutil.Process(self._head.pid)
        self.address = self._answer()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        kill_tree(self.root)
        self._head.communicate()
        shutil.rmtree(self._home, ignore_errors=True)

    def add_node(self):
        """Start a node, and return its raylet."""
        print(file=self._head.stdin, flush=True)
        self._nodes.append(psutil.Process(int(self._answer())))
        return self._nodes[-1]

    def second_node(self):
        return next((node for node in self._nodes if not is_gone(node)), None) or self.add_node()

    def _answer(self):
        return next(line.split()[1] for line in self._head.stdout if line.startswith("answer"))


class Laptop:
    """Network and process namespaces with no Ray node in them, from which only the given addresses answer."""

    def __init__(self, *addresses):
        ports = ",".join(address.rpartition(":")[2] for address in addresses)
        self._ours, self._theirs = socket.socketpair()
        self._listeners = []
        unshare = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
        unshare += ["--map-root-user"] if os.getuid() else []
        # Options for `Tuning`, good for one command.
        self.options = {
            "prefix": [*unshare, sys.executable, "-c", LAPTOP, str(self._theirs.fileno()), ports],
            "pass_fds": [self._theirs.fileno()],
        }
        _in_background(self._receive_listeners, len(addresses))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in (self._theirs, self._ours, *self._listeners):
            with each, contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _receive_listeners(self, count):
        for descriptor in socket.recv_fds(self._ours, 1, count)[1]:
            self._listeners.append(socket.socket(fileno=descriptor))
            _in_background(_forward_all, self._listeners[-1])


def _in_background(function, *arguments):
    def run():
        with contextlib.suppress(OSError):
            function(*arguments)

    threading.Thread(target=run, daemon=True).start()


def _forward_all(listener):
    while True:
        _in_background(_forward, listener.accept()[0])


def _forward(inside):
    with inside, socket.create_connection(inside.getsockname()) as outside:
        for end in (inside, outside):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _in_background(_copy, outside, inside)
        _copy(inside, outside)


def _copy(source, sink):
    try:
        while data := source.recv(1 << 16):
            sink.sendall(data)
    finally:
        sink.shutdown(socket.SHUT_RDWR)
