"""The process that is Ray's driver on a run's behalf. It makes actors and passes calls on to them.

Ray reads its settings when it is imported, and then changes the environment, signal handlers and exception
hooks of its process. In a process of its own it changes none of the user's, and disturbs no Ray session of
theirs.
"""

import importlib
import io
import itertools
import logging
import pickle
import shutil
import sys
import threading
from typing import Any

import ray

from ....runtime.errors import ArgumentError, Error
from ..child import WorkerLostError, serve

_CONNECT_SECONDS = 20.0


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


class Driver:
    def __init__(self) -> None:
        self._actors: dict[int, Any] = {}
        self._numbers = itertools.count()

    def cores(self) -> int:
        return int(ray.cluster_resources().get("CPU", 0))

    def reserve(self, cores: int) -> int:
        number = next(self._numbers)
        self._actors[number] = ray.remote(Host).options(num_cpus=cores, scheduling_strategy="SPREAD").remote()
        return number

    def forward(self, actor: int, method: str, message: bytes) -> Any:
        try:
            return ray.get(getattr(self._actors[actor], method).remote(message))
        except ray.exceptions.RayTaskError as error:
            raise Error(f"a Ray worker failed. Does every node have this kernelfarm?\n{error}") from None
        except (ray.exceptions.RayError, KeyError) as error:
            raise WorkerLostError(f"its Ray worker was lost ({type(error).__name__})") from None

    def kill(self, actor: int) -> None:
        if handle := self._actors.pop(actor, None):
            ray.kill(handle)


class Unreachable:
    def __init__(self, message: str) -> None:
        self._message = message

    def cores(self) -> int:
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


def _join(address: str) -> Driver | Unreachable:
    """Ray goes on trying an address where nobody answers for minutes, so the attempt gets a thread."""
    errors: list[object] = []

    def connect() -> None:
        try:
            ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=connect, daemon=True)
    thread.start()
    thread.join(_CONNECT_SECONDS)
    if thread.is_alive() or errors:
        reason = errors[0] if errors else f"no answer in {_CONNECT_SECONDS:.0f} s"
        return Unreachable(f"cannot reach a Ray cluster at {address}: {reason}")
    return Driver()


def main(address: str, *private: str) -> None:
    if address != "local":
        serve(lambda: _join(address))
    folder, cores = private

    def finish() -> None:
        ray.shutdown()
        shutil.rmtree(folder, ignore_errors=True)

    serve(lambda: _start_private(int(cores)), finish=finish)


if __name__ == "__main__":
    # Under its own name, so that Ray sends the actor's class by reference.
    from . import driver

    driver.main(*sys.argv[1:])
