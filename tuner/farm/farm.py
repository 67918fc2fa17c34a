"""The builders and devices of one run: starting them, placing them on cores, and ending them.

Making a Farm starts its processes and returns at once. This module imports nothing heavy, so they load their
libraries while the caller loads its own.
"""

from __future__ import annotations

import contextlib
import functools
import socket
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Self, TypeVar

from ...runtime.backend import backend_for
from ...runtime.cores import available_cores
from ...runtime.errors import ArgumentError, DeviceLostError, LeaseError, TargetError, suggest
from ...runtime.targets.target import Target
from ..jobs import Problem
from ..settings import LOCAL_KEY, Settings
from .builders import BuilderPool, WorkerBuilder
from .child import Child, RemoteObject
from .embedded_lab import EmbeddedLab, runs_on_cores
from .placement import Cores, cores_to_measure_on, cores_within_quota, quiet_cores
from .queues import CoreLock
from .ray.actors import RayCluster, RayRunner
from .ray.builders import BuilderSupervisor

if TYPE_CHECKING:
    from ... import rpc
    from ...rpc.client.roster import Progress
    from .device_pool import DevicePool

Value = TypeVar("Value")

# How many more leases are taken for a job that has lost its device.
_BORROWINGS = 2
# One search keeps about this many builders busy, and each costs 100 MB.
_LOCAL_BUILDERS = 6
# The most jobs that a user's own Builder or Runner gets in one call.
_USER_BATCH = 8
# A private tracker that has died will not come back.
_EMBEDDED_OUTAGE_SECONDS = 2.0


class Farm:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.builders = BuilderPool()
        self._cores = cores_within_quota(available_cores())
        self._measured: Cores = frozenset()
        self._lock = CoreLock()
        self._lab: EmbeddedLab | None = None
        self._ray: RayCluster | None = None
        self._supervisor: BuilderSupervisor | None = None
        self._client: rpc.Client | None = None
        self._pools: list[DevicePool] = []
        self._workers: list[WorkerBuilder] = []
        # Each key's target, as its devices report it.
        self._reported: dict[str, Target] = {}
        self._closed = False
        self._kind = settings.parsed_target.kind if settings.parsed_target else Target.kind
        if not settings.uses_lab:
            if runs_on_cores(self._kind):
                self._measured = cores_to_measure_on(self._cores, settings.threads)
            if settings.runner is None:
                self._lab = EmbeddedLab(self._measured, self._kind)
        if settings.ray:
            self._ray = RayCluster(settings.ray, min(len(self._cores), _LOCAL_BUILDERS))
        if settings.builder is None and settings.ray in (None, "local"):
            self._workers.append(WorkerBuilder(self._start_worker))
            if not self._ray:
                self._workers[0].launch()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        with contextlib.ExitStack() as stack:
            # Closed in the opposite order, each even if another fails.
            builders = (self._supervisor, *self._workers)
            for part in (self._lab, self._ray, self._client, *builders, *self._pools, self.builders):
                if part:
                    stack.callback(part.close)

    @property
    def quiet_cores(self) -> Cores:
        """This machine's cores that no device measures on. With none, building and measuring alternate."""
        return quiet_cores(self._cores, self._measured)

    @property
    def measuring_seconds(self) -> float:
        return sum(pool.busy_seconds for pool in self._pools)

    def find_targets(self) -> dict[str, Target]:
        """What to compile for, for each key. For a tracker this may wait until a device is online."""
        chosen, runner = self.settings.parsed_target, self.settings.runner
        if chosen and runner and not getattr(runner, "target", None):
            return {LOCAL_KEY: chosen}  # Only its author knows what such a runner can run.
        self._reported = self._reported_targets()
        return {key: chosen.measured_on(own) if chosen else own for key, own in self._reported.items()}

    def _reported_targets(self) -> dict[str, Target]:
        if not self.settings.uses_lab:
            if target := getattr(self.settings.runner, "target", None):
                return {LOCAL_KEY: Target.parse(target)}
            return {LOCAL_KEY: self._own_target()}
        listed = self._connect().status().devices
        keys = self.settings.keys or tuple({device.key for device in listed})
        if len(keys) != 1 and not self.settings.keys:
            raise ArgumentError(f"say which key to tune for. {suggest('', keys)}")
        targets = {key: self._target_of(key) for key in keys}
        for device in self._connect().status().devices:
            if device.key in keys:
                self._measured |= self._cores_here(device)
        return targets

    def _own_target(self) -> Target:
        try:
            own = backend_for(self._kind).own_target()
        except TargetError as error:
            raise TargetError(
                f"cannot tune for '{self.settings.parsed_target}' with no tracker: {error}"
            ) from None
        return replace(own, cores=len(self._measured) or own.cores)

    def open_devices(self, key: str, progress: Callable[[str], Progress]) -> DevicePool:
        """`progress` gives what the lab is told of the run on a key. Another thread calls it."""
        from .device_pool import DevicePool
        from .runners import LabRunner, UserRunner

        self._pools.append(pool := DevicePool(self.settings.wait))
        if self.settings.runner:
            pool.add("runner", UserRunner(self.settings.runner), batch=_USER_BATCH, lock=self._lock)
            return pool
        client = self._connect()

        def add(device: rpc.DeviceInfo) -> None:
            arguments = (client, key, device.name, self.settings.priority)
            lock = self._lock if self._cores_here(device) else None
            if ray := self._ray:
                start = functools.partial(ray.actor, 0, LabRunner.__module__, LabRunner.__name__, *arguments)
                pool.add(device.name, RayRunner(start), lock=lock)
            else:
                pool.add(device.name, LabRunner(*arguments), lock=lock)

        of_key = functools.partial(progress, key)
        pool.follow(client, key, self._reported[key], add, priority=self.settings.priority, progress=of_key)
        return pool

    def borrow_device(self, key: str, pool: DevicePool, use: Callable[[rpc.Device], Value]) -> Value:
        """Call `use` with a lease of its own, which the pool gives way to. A lost device is replaced."""
        client, settings = self._connect(), self.settings
        with pool.lending() as trusted:
            names = [trusted, *[None] * _BORROWINGS]
            while True:
                try:
                    with client.lease(
                        key, name=names.pop(0), priority=settings.priority, wait=settings.wait
                    ) as device:
                        is_here = self._cores_here(device.info)
                        with self._lock.take("measure") if is_here else contextlib.nullcontext():
                            return use(device)
                except DeviceLostError:
                    if not names or self._closed:
                        raise

    def cores_for_building(self) -> contextlib.AbstractContextManager[None]:
        """Hold measurements off, if they would share their cores with the work that is done meanwhile."""
        return contextlib.nullcontext() if self.quiet_cores else self._lock.take("build")

    def forget(self, problem: Problem) -> None:
        """Let go of a problem's cases, so that their memory is freed."""
        for pool in self._pools:
            pool.forget(problem)

    def start_builders(self) -> Callable[[], None]:
        """Start the first builder, and return a function that starts the rest.

        Started at once, they would delay the first result by competing for cores while they load their
        libraries.
        """
        if self._ray:
            self._ray.wait_until_connected()
        quiet = self.quiet_cores
        if self.settings.builder:
            self.builders.add(self.settings.builder, batch=_USER_BATCH, lock=None if quiet else self._lock)
            return lambda: None
        if self._ray and self._ray.address != "local":
            self._supervisor = BuilderSupervisor(
                self._ray, self.builders, self._start_worker, self.settings.wait
            )
            return lambda: None
        places: list[Cores] = [quiet] * len(quiet) + [self._cores - quiet] * len(self._cores - quiet)
        places = places[:_LOCAL_BUILDERS]

        def start(worker: WorkerBuilder, cores: Cores) -> None:
            worker.cores = cores
            self.builders.add(worker, lock=self._lock if cores - quiet else None, idle_only=bool(quiet))

        def start_others() -> None:
            while len(self._workers) < len(places) and not self._closed:
                self._workers.append(WorkerBuilder(self._start_worker))
                start(self._workers[-1], places[len(self._workers) - 1])

        start(self._workers[0], places[0])
        if self._ray:
            start_others()
        return start_others

    def _start_worker(self) -> RemoteObject:
        module = f"{__package__}.build_worker"
        return self._ray.actor(1, module, "BuildService") if self._ray else Child(module)

    def _connect(self) -> rpc.Client:
        from ... import rpc

        if self._client is None:
            if self._lab:
                self._client = rpc.connect(self._lab.wait_for_address(), outage=_EMBEDDED_OUTAGE_SECONDS)
            else:
                self._client = rpc.connect(self.settings.tracker, credentials=self.settings.credentials_file)
        return self._client

    def _target_of(self, key: str) -> Target:
        from ...rpc.client.status import is_online
        from .device_pool import OFFLINE_SECONDS

        client = self._connect()
        online = [device for device in client.status().devices if device.key == key and is_online(device)]
        targets = [device.target for device in online if device.target]
        if len(kinds := {str(target) for target in targets}) > 1:
            raise LeaseError(
                f"the devices of the key {key!r} are unlike ({'; '.join(sorted(kinds))}), so their times "
                "cannot be compared. Give each kind a key of its own."
            )
        if targets:
            return min(targets, key=lambda target: target.cores)
        # The tracker knows best whether the key is misspelt or its devices are only away.
        wait = min(self.settings.wait, OFFLINE_SECONDS)
        with client.lease(key, priority=self.settings.priority, wait=wait) as device:
            return device.target

    def _cores_here(self, device: rpc.DeviceInfo) -> Cores:
        """The cores of this machine that a device measures on."""
        return frozenset(device.cores if device.host == socket.gethostname() else ())
