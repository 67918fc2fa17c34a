"""Builders on a cluster, as many as this tune's share of the CPUs that are there at the moment."""

import logging
import threading
import time
from collections.abc import Callable

from ....runtime.errors import LeaseError
from ...units import count
from ..builders import BuilderPool, WorkerBuilder
from ..child import RemoteObject
from .actors import RayCluster
from .census import Census

# One search keeps about this many builders busy.
_MOST_BUILDERS = 32
_POLL_SECONDS = 1.0
# How long a builder may take to start on a free CPU before the user is told. It is also the shortest wait.
_START_SECONDS = 30.0
# How long a run waits in silence when no CPU is free: time for another tune to hand one over.
_HANDOVER_SECONDS = 3.0


class ClusterBuilder(WorkerBuilder):
    """A builder that takes no job until its actor has a CPU, so that no job waits behind it."""

    def wait_for_turn(self) -> bool:
        while not (self.ready or self.dismissed or self.get_ready()):
            time.sleep(_POLL_SECONDS)
        return not self.dismissed


class BuilderSupervisor:
    """Adds and dismisses a pool's builders, as nodes and other tunes come and go."""

    def __init__(
        self, cluster: RayCluster, pool: BuilderPool, start: Callable[[], RemoteObject], wait: float
    ) -> None:
        self._cluster, self._pool, self._start = cluster, pool, start
        self._wait = max(wait, _START_SECONDS)
        self._builders: list[ClusterBuilder] = []
        self._closed = threading.Event()
        threading.Thread(target=self._supervise, daemon=True).start()

    def close(self) -> None:
        """Stop. The actors end with the connection to the cluster."""
        self._closed.set()
        for builder in self._builders:
            builder.dismissed = True

    def _supervise(self) -> None:
        try:
            while not self._closed.is_set():
                census = self._cluster.census()
                self._resize(census)
                if not self._has_builder():
                    self._wait_for_builder(census)
                self._closed.wait(_POLL_SECONDS)
        except BaseException as error:
            self._pool.close(error)
            self.close()

    def _has_builder(self) -> bool:
        return any(builder.ready for builder in self._builders)

    def _resize(self, census: Census) -> None:
        # With no share, one request still stands: it tells other tunes, and an autoscaler, that we wait.
        wanted = max(1, min(census.share, _MOST_BUILDERS))
        ready_first = sorted(self._builders, key=lambda builder: not builder.ready)
        self._builders = ready_first[:wanted]
        for builder in ready_first[wanted:]:
            builder.dismiss()
        while len(self._builders) < wanted and not self._closed.is_set():
            self._builders.append(ClusterBuilder(self._start))
            self._pool.add(self._builders[-1])

    def _wait_for_builder(self, census: Census) -> None:
        started, told = time.monotonic(), False
        silence = _START_SECONDS if census.free_cpus else _HANDOVER_SECONDS
        while not (self._closed.wait(_POLL_SECONDS) or self._has_builder()):
            census, waited = self._cluster.census(), time.monotonic() - started
            self._resize(census)
            if waited > self._wait:
                raise LeaseError(
                    f"no builder could be started in {waited:.0f} s: {self._describe(census)}. "
                    "Add nodes, or allow a longer wait."
                )
            if waited > silence and not told:
                told = True
                logging.getLogger("kernelfarm").warning(
                    "waiting up to %.0f s for a CPU to build on: %s.", self._wait, self._describe(census)
                )

    def _describe(self, census: Census) -> str:
        text = f"the Ray cluster at {self._cluster.address} has {count(census.cpus, 'CPU')}"
        text += f", with {census.free_cpus} free"
        if census.other_tunes:
            text += f", and serves {count(census.other_tunes, 'other tune')}"
        return text
