"""Builders and runners as Ray actors: the same objects as in a local run, held by a remote process."""

from __future__ import annotations

import contextlib
import io
import itertools
import pickle
import secrets
import shutil
import site
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ....rpc.measurement import Failure, RunResult
from ....runtime.errors import Error
from ...jobs import LOST, Problem, RunInput
from ..child import Child, WorkerLostError, private_folder
from .census import Census

# Left to itself, Ray looks up cloud metadata, contacts a public address to learn its own, and posts reports.
LOOPBACK_ONLY = {
    # Despite its name this works on Linux too. It makes 127.0.0.1 the node's address and the only one
    # listened on.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9599/",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
# Beyond a job's own limits: time to upload its tensors and to check its outputs.
_GRACE_SECONDS = 120.0
# How long Ray may take to start, or to place and start an actor.
_START_SECONDS = 120.0
# A cluster whose head is silent for this long has gone. Ray's own nodes give up on it after as long.
_SILENCE_SECONDS = 60.0
_CLOSE_SECONDS = 5.0


def private_environment(home: Path) -> dict[str, str]:
    """The variables for a Ray that talks to loopback only. The bootstrap file stops its cloud lookups."""
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    # Ray would make a token itself, but announce it on standard error.
    (home / ".ray").mkdir(0o700)
    (token := home / ".ray" / "auth_token").touch(0o600)
    token.write_text(secrets.token_hex(32))
    return {**LOOPBACK_ONLY, "HOME": str(home), "RAY_TMPDIR": str(home)}


class RayCluster:
    """A cluster that exists, or with the address "local" a private one with `cores` cores."""

    def __init__(self, address: str, cores: int) -> None:
        self.address = address
        self._numbers = itertools.count()
        self._why_gone = "its driver process has ended"
        module = f"{__package__}.driver"
        self._folder = private_folder() if address == "local" else None
        if self._folder:
            # Python finds the user's own packages through the real home.
            environment = {**private_environment(self._folder), "PYTHONUSERBASE": site.getuserbase()}
            self._driver = Child(module, address, str(self._folder), str(cores), environment=environment)
        else:
            self._driver = Child(module, address, environment={"RAY_USAGE_STATS_ENABLED": "0"})

    def wait_until_connected(self) -> None:
        try:
            self._driver.call("greet", timeout=_START_SECONDS)
        except WorkerLostError as error:
            raise Error(f"Ray did not start: {error}.") from None

    def census(self) -> Census:
        """Count the CPUs and the tunes. If the cluster has gone, end every call to it and raise Error."""
        deadline = time.monotonic() + _SILENCE_SECONDS
        while True:
            self._require_driver()
            try:
                census: Census = self._driver.call("census", timeout=_SILENCE_SECONDS)
            except WorkerLostError as error:
                if time.monotonic() >= deadline:
                    self._why_gone = str(error)
                    self._driver.close()
                time.sleep(1.0)
            else:
                return census

    def actor(self, cores: int, module: str, name: str, *arguments: object) -> Actor:
        self._require_driver()
        return Actor(self._driver, next(self._numbers), cores, pickle.dumps((module, name, arguments)))

    def close(self) -> None:
        # A private Ray holds nothing worth a clean shutdown, which takes seconds. A shared one would keep
        # the CPUs of a client that just vanished, in case it came back.
        if not self._folder:
            with contextlib.suppress(Error):
                self._driver.call("leave", timeout=_CLOSE_SECONDS)
        self._driver.close_with_descendants()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _require_driver(self) -> None:
        if self._driver.has_ended:
            raise Error(f"the Ray cluster at {self.address} has gone: {self._why_gone}. Check its head node.")


class Actor:
    """A RemoteObject on Ray. Its first call creates it, and counts it lost if the cluster has no room."""

    def __init__(self, driver: Child, number: int, cores: int, creation: bytes) -> None:
        self._driver, self._number, self._cores = driver, number, cores
        self._creation: bytes | None = creation
        self._sent: dict[Problem, int] = {}

    def call(self, method: str, *arguments: object, timeout: float | None = None) -> Any:
        if self._creation:
            self._driver.call("create", self._number, self._cores, self._creation, timeout=_START_SECONDS)
            self._creation = None
        message = self._pickled((method, arguments))
        value, error = pickle.loads(
            self._driver.call("forward", self._number, "call", message, timeout=timeout)
        )
        if error:
            raise error
        return value

    def close(self) -> None:
        with contextlib.suppress(Error):
            self._driver.call("kill", self._number, timeout=_CLOSE_SECONDS)

    def _pickled(self, content: object) -> bytes:
        sent = self._sent

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: object) -> tuple[int, bytes | None] | None:
                """A problem holds whole tensors, so it travels once and is then referred to by number."""
                if not isinstance(value, Problem):
                    return None
                if value in sent:
                    return sent[value], None
                sent[value] = len(sent)
                return sent[value], pickle.dumps(value)

        buffer = io.BytesIO()
        Pickler(buffer).dump(content)
        return buffer.getvalue()


class RayRunner:
    """A DeviceRunner in an actor. Losing the actor is like losing the device: the job is tried again."""

    def __init__(self, start: Callable[[], Actor]) -> None:
        self._start = start
        self._actor: Actor | None = None

    def acquire(self, wait: float) -> bool:
        self._actor = self._actor or self._start()
        return bool(self._call("acquire", wait, timeout=wait + _GRACE_SECONDS))

    def run(self, inputs: list[RunInput], /) -> list[RunResult]:
        return self._measure(inputs, "run")

    def race(self, inputs: list[RunInput], seconds: float) -> list[RunResult]:
        return self._measure(inputs, "race", seconds)

    def is_wanted(self) -> bool:
        return self._call("is_wanted") is not False

    def release(self) -> None:
        self._call("release")

    def close(self) -> None:
        actor, self._actor = self._actor, None
        if actor:
            actor.close()

    def _measure(self, inputs: list[RunInput], method: str, *options: float) -> list[RunResult]:
        timeout = _GRACE_SECONDS + sum(options) + 10 * sum(job.time_limit for job in inputs)
        results = self._call(method, inputs, *options, timeout=timeout)
        return results or [RunResult(failure=Failure(LOST, "the runner's Ray worker was lost"))] * len(inputs)

    def _call(self, method: str, *arguments: object, timeout: float = _GRACE_SECONDS) -> Any:
        try:
            return actor.call(method, *arguments, timeout=timeout) if (actor := self._actor) else None
        except WorkerLostError:
            self.close()
            return None
