"""Checking and timing candidates on a leased device."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...proto import session_pb2 as jobs
from ...runtime.errors import ArgumentError
from ...runtime.module.arguments import Array, check_threads
from ...runtime.module.module import Module
from ..case import Case, tolerances_of
from ..compare import Tolerance
from ..measurement import Measurement
from ..messages import read_failure, read_timing
from ..transport import limits
from .remote import check_time_limit, module_blob, raw, weight_blobs
from .session import Blob, Session, check_seconds

_RACERS = 32


class Bench:
    """Cases on a device, to try candidates against. `Device.bench` makes one.

    The arrays are not copied, so they must not change. They are sent once: the device keeps them through
    crashes, and for this client's later leases. A candidate's failure is a result, and never an exception.
    """

    def __init__(
        self,
        session: Session,
        cases: Sequence[Case],
        threads: int | None,
        flush: bool,
        streamed_bytes: int = 0,
    ):
        self._session = session
        self._blobs: list[Blob] = []
        # Cases share their weights. Each array is kept beside its position, so that its id stays its own.
        self._positions: dict[int, tuple[int, Array]] = {}
        if not cases:
            raise ArgumentError("a bench needs at least one case")
        if not isinstance(streamed_bytes, int) or not 0 <= streamed_bytes < 2**63:
            raise ArgumentError(f"streamed_bytes must be a number of bytes, not {streamed_bytes!r:.80}")
        self._problem = jobs.Problem(
            cases=[self._add_case(case) for case in cases],
            threads=0 if threads is None else check_threads(threads),
            flush=flush,
            streamed_bytes=streamed_bytes,
        )
        if len(self._blobs) > (limit := limits.BLOBS_IN_REQUEST - _RACERS):
            raise ArgumentError(f"the cases hold {len(self._blobs)} arrays, and the limit is {limit}")

    def measure(
        self, module: Module, *, rival: Module | None = None, time_limit: float = 10.0, once: bool = False
    ) -> Measurement:
        """Check a one-kernel module, then interleave its samples with `rival`'s. A clear loser gets fewer.

        `time_limit` is for one run. With `once`, the time is that of the check, and no samples are taken.
        """
        position = len(self._blobs)
        job = jobs.Measure(problem=self._problem, candidate=position, once=once)
        if rival is not None:
            job.rival = position + 1
        request = jobs.Request(measure=job, time_limit=check_time_limit(time_limit))
        reply = self._ask(request, [module] if rival is None else [module, rival])
        if reply.HasField("failure"):
            return Measurement(failure=read_failure(reply.failure))
        return read_timing(*reply.timings)

    def race(
        self,
        modules: Sequence[Module],
        *,
        seconds: float = 1.0,
        time_limit: float = 10.0,
        counters: bool = False,
    ) -> list[Measurement]:
        """Time modules in interleaved rounds, until the fastest is clear or about `seconds` have passed.

        Rank the results by their `seconds`, which are corrected for drift in the machine's speed.
        """
        if len(modules) > _RACERS:
            raise ArgumentError(f"a race takes at most {_RACERS} modules, not {len(modules)}")
        if not modules:
            return []
        positions = range(len(self._blobs), len(self._blobs) + len(modules))
        job = jobs.Race(problem=self._problem, modules=positions, seconds=check_seconds("seconds", seconds))
        job.counters = counters
        reply = self._ask(jobs.Request(race=job, time_limit=check_time_limit(time_limit)), modules)
        if not reply.HasField("failure"):
            return [read_timing(timing) for timing in reply.timings]
        # A dead worker cannot say which module killed it, so each runs alone and those that pass race again.
        alone = [self.measure(module, time_limit=time_limit) for module in modules]
        sound = [module for module, result in zip(modules, alone, strict=True) if not result.failure]
        if len(sound) == len(modules):
            return alone
        raced = iter(self.race(sound, seconds=seconds, time_limit=time_limit, counters=counters))
        return [result if result.failure else next(raced) for result in alone]

    def _ask(self, request: jobs.Request, modules: Sequence[Module]) -> jobs.Reply:
        return self._session.ask(request, [*self._blobs, *map(module_blob, modules), *weight_blobs(*modules)])

    def _add_case(self, case: Case) -> jobs.Case:
        outputs = [self._add_output(*pair) for pair in zip(case.expected, tolerances_of(case), strict=True)]
        return jobs.Case(
            inputs=[self._add(array) for array in case.inputs], outputs=outputs, sizes=case.sizes.values()
        )

    def _add_output(self, array: Array, tolerance: Tolerance) -> jobs.Expected:
        expected = jobs.Expected(blob=self._add(array), relative=tolerance.relative)
        if not np.ndim(tolerance.absolute):
            expected.absolute = float(tolerance.absolute)
        elif np.shape(tolerance.absolute) == array.shape:
            expected.absolute_blob = self._add(np.asarray(tolerance.absolute, np.float64))
        else:
            raise ArgumentError(
                f"a tolerance has shape {np.shape(tolerance.absolute)}, its output {array.shape}"
            )
        return expected

    def _add(self, array: Array) -> int:
        if id(array) not in self._positions:
            self._positions[id(array)] = len(self._blobs), array
            self._blobs.append(Blob.of(raw(array)))
        return self._positions[id(array)][0]
