"""The process that is Ray's driver on a run's behalf. It makes actors and passes calls on to them.

Ray reads its settings when it is imported, and then changes the environment, signal handlers and exception
hooks of its process. In a process of its own it changes none of the user's, and disturbs no Ray session of
theirs.
"""

import contextlib
import importlib
import io
import logging
import os
import pickle
import secrets
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, NoReturn

import psutil
import ray

from ....runtime.errors import ArgumentError, Error
from ..child import WorkerLostError, serve
from .census import Census

_CONNECT_SECONDS = 20.0
# Ray Client's server starts a process for each client, and gives it 30 s.
_CLIENT_CONNECT_SECONDS = 40.0
_LEAVE_SECONDS = 5.0
# A builder's actor is named PREFIX/TUNE/NUMBER. Ray lists the names of all that are alive or wait for a CPU,
# which is how tunes learn of each other.
_BUILDER_PREFIX = "kernelfarm-builder/"


class Host:
    """The actor: it holds one builder or runner. Calls arrive pickled, so the driver never unpickles them."""

    def __init__(self) -> None:
        self._kept: dict[int, object] = {}

    def create(self, message: bytes) -> None:
        module, name, arguments = pickle.loads(message)
        self._service = getattr(importlib.import_module(module), name)(*arguments)

    def call(self, message: bytes) -> bytes:
        kept = self._kept

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, reference: tuple[int, bytes | None]) -> object:
                number, content = reference
                if content is not None:
                    kept[number] = pickle.loads(content)
                return kept[number]

        method, arguments = Unpickler(io.BytesIO(message)).load()
        try:
            return pickle.dumps((getattr(self._service, method)(*arguments), None))
        except Error as error:
            return pickle.dumps((None, error))


@contextlib.contextmanager
def _translating_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, ray.exceptions.RayTaskError) or getattr(error, "actor_init_failed", False):
            raise Error(f"a Ray worker failed. Does every node have this kernelfarm?\n{error}") from None
        # Ray Client raises ConnectionError, gRPC's errors and plain Exception besides Ray's own.
        raise WorkerLostError(f"Ray reports {type(error).__name__}") from None


class Driver:
    def __init__(self) -> None:
        # It sorts by age.
        self._tune = f"{time.time_ns():020}-{secrets.token_hex(4)}"
        self._actors: dict[int, Any] = {}
        # Calls run in threads, so an actor's `kill` may overtake its `create`.
        self._killed: set[int] = set()
        self._host = ray.remote(Host)
        self._creating = threading.Lock()

    def greet(self) -> None:
        """Answering is all that it takes."""

    def census(self) -> Census:
        with _translating_errors():
            cpus, free = (
                int(each().get("CPU", 0)) for each in (ray.cluster_resources, ray.available_resources)
            )
            named: Any = ray.util.list_named_actors(all_namespaces=True)
        tunes = {each["name"].split("/")[1] for each in named if each["name"].startswith(_BUILDER_PREFIX)}
        earlier, later = sum(tune < self._tune for tune in tunes), sum(tune > self._tune for tune in tunes)
        return Census(cpus, free, earlier, later)

    def create(self, actor: int, cores: int, message: bytes) -> None:
        name = f"{_BUILDER_PREFIX}{self._tune}/{actor}" if cores else None
        with _translating_errors(), self._creating:
            options = self._host.options(name=name, num_cpus=cores, scheduling_strategy="SPREAD")
            self._actors[actor] = options.remote()
        if actor in self._killed:
            self.kill(actor)
        self.forward(actor, "create", message)

    def forward(self, actor: int, method: str, message: bytes) -> Any:
        with _translating_errors():
            return ray.get(getattr(self._actors[actor], method).remote(message))

    def kill(self, actor: int) -> None:
        self._killed.add(actor)
        if (handle := self._actors.pop(actor, None)) is not None:
            with _translating_errors():
                ray.kill(handle)

    def leave(self) -> None:
        """Disconnect, which ends every actor of this tune."""
        with _translating_errors():
            ray.shutdown()


class Unreachable:
    """Stands in for the driver, and answers every call with the reason."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __getattr__(self, name: str) -> NoReturn:
        raise ArgumentError(self._message)


def _start_private(cores: int) -> Driver:
    ray.init(
        address="local",
        num_cpus=cores,
        num_gpus=0,
        include_dashboard=False,
        object_store_memory=256 << 20,
        logging_level=logging.ERROR,
        log_to_driver=False,
        _node_ip_address="127.0.0.1",
    )
    return Driver()


def _has_node_here() -> bool:
    """Ray finds the node that a driver attaches to in the same way: among this machine's processes."""
    return any(process.info["name"] == "raylet" for process in psutil.process_iter(["name"]))


def _join(address: str) -> Driver | Unreachable:
    """Ray goes on trying an address where nobody answers for minutes, so the attempt gets a thread."""
    errors: list[object] = []

    def connect() -> None:
        try:
            ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:
            errors.append(error)

    if address.startswith("ray://"):
        seconds = _CLIENT_CONNECT_SECONDS
        advice = (
            "The port must be that of Ray Client's server on the head node, which is 10001 by default. "
            "If it is, start the head with GRPC_ENABLE_FORK_SUPPORT=0."
        )
    else:
        seconds = _CONNECT_SECONDS
        head = address.rpartition(":")[0] or "HEAD"
        advice = (
            "That form of address works only on one of the cluster's own nodes. "
            f"From any other machine, give ray://{head}:10001."
        )
        if not _has_node_here():
            return Unreachable(f"cannot join a Ray cluster at {address}: no Ray node runs here. {advice}")
    thread = threading.Thread(target=connect, daemon=True)
    thread.start()
    thread.join(seconds)
    if thread.is_alive() or errors:
        reason = str(errors[0]).rstrip(". \n") if errors else f"no answer in {seconds:.0f} s"
        return Unreachable(f"cannot reach a Ray cluster at {address}: {reason}. {advice}")
    return Driver()


def _leave_promptly() -> None:
    threading.Timer(_LEAVE_SECONDS, os._exit, [0]).start()
    ray.shutdown()


def main(address: str, *private: str) -> None:
    if address != "local":
        serve(lambda: _join(address), finish=_leave_promptly)
    folder, cores = private

    def finish() -> None:
        ray.shutdown()
        shutil.rmtree(folder, ignore_errors=True)

    serve(lambda: _start_private(int(cores)), finish=finish)


if __name__ == "__main__":
    # Under its own name, so that Ray sends the actor's class by reference.
    from . import driver

    driver.main(*sys.argv[1:])
