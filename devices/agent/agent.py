"""The agent: keeps a device registered with its tracker, whatever happens to either."""

from __future__ import annotations

import asyncio
import logging
import math
import random
import secrets
import socket
import time
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from ...rpc.transport.channels import Endpoint, details, is_out_of_date, is_refusal

# isort: split
import grpc
from grpc import StatusCode

from ... import __version__
from ...proto import session_pb2 as jobs
from ...proto import tracker_pb2 as wire
from ...proto.tracker_pb2_grpc import TrackerStub
from ...rpc.transport.tasks import first
from ...rpc.transport.text import check_labels, check_name, printable
from ...runtime.errors import AuthError, LeaseError
from .. import confinement
from ..settings import AgentSettings
from .blobs import BlobCache
from .fork_server import ForkServer
from .lease import DeviceFault, Lease
from .neighbours import AgentSlot, check_cores
from .pool import WorkerGone, WorkerPool, explain_death
from .power import PowerSwitch

if TYPE_CHECKING:
    from ...proto.tracker_pb2_grpc import TrackerAsyncStub

    Registration = grpc.aio.StreamStreamCall[wire.AgentReport, wire.AgentOrder]

log = logging.getLogger(__name__)

FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.02, 2.0
WELCOME_SECONDS = 20.0
SELF_TEST_SECONDS, SELF_TEST_RUN_SECONDS = 60.0, 10.0
# How often an idle device tests itself, when it is healthy and when it is in quarantine.
HEALTHY_RETEST_SECONDS, FAULTY_RETEST_SECONDS = 60.0, 3.0
# How often a healthy idle device's processes are asked for a sign of life, which costs far less.
EXAMINE_SECONDS = 2.0
# A tracker of the first release does not answer a farewell, so the wait for that is short.
FAREWELL_SECONDS = 0.5
# Trying again cannot change these answers.
FINAL = (StatusCode.ALREADY_EXISTS, StatusCode.FAILED_PRECONDITION, StatusCode.INVALID_ARGUMENT)


async def run_agent(
    settings: AgentSettings,
    stop: asyncio.Event,
    *,
    drain: asyncio.Event | None = None,
    fork_server: ForkServer | None = None,
) -> None:
    """Offer a device until `stop` is set, or until `drain` is set and its present lease has ended.

    Raises only if the tracker refuses this agent for good.
    """
    with closing(WorkerPool(fork_server or ForkServer(settings.hardware))) as pool:
        check_name("key", settings.key)
        check_labels(settings.labels)
        if settings.name is not None:
            check_name("name", settings.name)
        if settings.cores is not None:
            check_cores(settings.cores)
        endpoint = Endpoint.find(settings.tracker, settings.credentials)
        if endpoint.credentials:
            confinement.hide_from_siblings()
        if settings.hardware.on_host and not confinement.landlock_version():
            log.warning("this system has no Landlock, so kernels can use all of this user's files")
        with closing(
            AgentSlot(endpoint.address, settings.cores if settings.hardware.on_host else ())
        ) as slot:
            agent = Agent(settings, endpoint, pool, slot)
            await first(agent.run(), agent.leave_at_once(stop), agent.leave_after(drain or asyncio.Event()))


async def _wait(event: asyncio.Event) -> None:
    await event.wait()


class Agent:
    def __init__(self, settings: AgentSettings, endpoint: Endpoint, pool: WorkerPool, slot: AgentSlot):
        self._endpoint, self._pool, self._slot = endpoint, pool, slot
        self._cache = BlobCache(settings.cache_bytes)
        host = socket.gethostname()
        # All that the tracker knows of this device, so a tracker that restarts has lost nothing.
        self._report = wire.AgentReport(
            name=settings.name or f"{host[:100]}-{slot.number}",
            key=settings.key,
            labels=settings.labels,
            instance=secrets.token_hex(8),
            host=host,
            version=__version__,
        )
        self._switch = PowerSwitch(settings, self._report.name)
        self._changed = asyncio.Event()
        # Held for a lease or a self-test: whoever has it has the hardware.
        self._hardware = asyncio.Lock()
        self._withdrawals: dict[str, asyncio.Event] = {}
        self._tested = 0.0
        self._crashed = self._leaving = self._may_be_listed = False

    async def run(self) -> None:
        await self._self_test()
        await first(self._stay_registered(), self._retest_when_idle(), self._examine_when_idle())

    async def leave_at_once(self, stop: asyncio.Event) -> None:
        await stop.wait()
        await self._say_farewell("its agent was stopped")

    async def leave_after(self, drain: asyncio.Event) -> None:
        await drain.wait()
        log.info("draining: this agent will exit when its lease ends")
        self._leaving = self._report.draining = True
        self._changed.set()
        # It stays held, so no other lease starts. The tracker gives an unanswered offer to another device.
        await self._hardware.acquire()
        await self._say_farewell("its agent was asked to exit, and did so between leases")

    async def _say_farewell(self, why: str) -> None:
        """The tracker answers by ending the registration, which ends `run`, and with it this wait."""
        self._report.farewell = why
        self._changed.set()
        if self._may_be_listed:
            await asyncio.sleep(FAREWELL_SECONDS)

    async def _stay_registered(self) -> None:
        delay, complained, blamed_dates = FIRST_RETRY_SECONDS, False, False
        # If it registered while leaving, the tracker would take that for an admin's drain, and keep it.
        while not self._leaving:
            # A new channel each time, so that this loop's back-off is the only one.
            async with self._endpoint.open_async() as channel:
                stub = TrackerStub(channel)
                registration = stub.Register(metadata=self._endpoint.metadata)
                # The tracker lists the device before its welcome arrives here.
                self._may_be_listed = True
                if registered := await self._register(registration):
                    log.info("%s is registered with %s", self._report.name, self._endpoint.address)
                    delay = FIRST_RETRY_SECONDS
                    await first(self._obey(stub, registration), self._send_reports(registration))
                self._may_be_listed = False
                if self._report.farewell:
                    return
                why, out_of_date = await _why_it_ended(registration)
            if registered:
                log.warning("lost the tracker at %s (%s); trying again", self._endpoint.address, why)
            elif out_of_date:
                if not blamed_dates:
                    log.warning("%s. This agent keeps trying.", why)
            elif not complained:
                log.warning("%s This agent keeps trying.", self._endpoint.explain_absence(why))
            # Jitter keeps a whole lab from returning in the same instant.
            await asyncio.sleep(delay * random.uniform(0.5, 1))
            delay, complained = min(2 * delay, LONGEST_RETRY_SECONDS), True
            blamed_dates = out_of_date

    async def _register(self, registration: Registration) -> bool:
        with suppress(grpc.RpcError, asyncio.InvalidStateError, TimeoutError):
            async with asyncio.timeout(WELCOME_SECONDS):
                self._changed.clear()
                await registration.write(self._report)
                return isinstance(await registration.read(), wire.AgentOrder)
        return False

    async def _send_reports(self, registration: Registration) -> None:
        with suppress(grpc.RpcError, asyncio.InvalidStateError):
            while True:
                await self._changed.wait()
                self._changed.clear()
                await registration.write(self._report)

    async def _obey(self, stub: TrackerAsyncStub, registration: Registration) -> None:
        """Follow the tracker's orders. When they stop, so does any lease: the device returns clean."""
        async with asyncio.TaskGroup() as leases:
            try:
                with suppress(grpc.RpcError):
                    while isinstance(order := await registration.read(), wire.AgentOrder):
                        match order.WhichOneof("order"):
                            case "offer":
                                self._withdrawals[order.offer.lease] = asyncio.Event()
                                leases.create_task(self._serve(stub, order.offer))
                            case "withdraw" if order.withdraw in self._withdrawals:
                                self._withdrawals[order.withdraw].set()
                            case "draining":
                                self._report.draining = order.draining or self._leaving
                                self._changed.set()
                            case "probe":
                                self._changed.set()
            finally:
                for withdrawal in self._withdrawals.values():
                    withdrawal.set()

    async def _serve(self, stub: TrackerAsyncStub, offer: wire.Offer) -> None:
        try:
            async with self._hardware:
                stream = stub.Serve(metadata=self._endpoint.metadata)
                lease = Lease(stream, offer, self._pool, self._report.cores, self._cache, self._note_crash)
                try:
                    await first(lease.serve(), _wait(self._withdrawals[offer.lease]))
                except DeviceFault as fault:
                    self._set_fault(str(fault))
                    self._report.cleaned = offer.lease  # Sent at once, so that the client hears the cause.
                finally:
                    await lease.clean()
                # A crash is usually the kernel's fault, but failing hardware looks the same.
                if self._crashed or self._cores_changed():
                    await self._self_test()
        finally:
            del self._withdrawals[offer.lease]
            self._report.cleaned = offer.lease
            self._changed.set()

    def _note_crash(self, message: str) -> None:
        self._crashed, self._report.last_error = True, printable(message)
        self._changed.set()

    def _cores_changed(self) -> bool:
        return self._slot.cores()[0] != tuple(self._report.cores)

    async def _retest_when_idle(self) -> None:
        while True:
            await asyncio.sleep(1)
            interval = FAULTY_RETEST_SECONDS if self._report.fault else HEALTHY_RETEST_SECONDS
            if self._hardware.locked():
                continue
            if time.monotonic() > self._tested + interval or self._cores_changed():
                async with self._hardware:
                    await self._self_test()
                    if self._switch.is_due:
                        await self._power_cycle()

    async def _examine_when_idle(self) -> None:
        while True:
            await asyncio.sleep(EXAMINE_SECONDS)
            if not (self._hardware.locked() or self._report.fault) and (
                trouble := await self._pool.examine()
            ):
                log.warning("%s", printable(trouble))
                self._note_crash(trouble)
                self._tested = -math.inf

    async def _power_cycle(self) -> None:
        outcome = await self._switch.cycle()
        log.warning("%s", outcome)
        self._report.power_cycles += 1
        self._report.last_error = printable(f"{outcome}, after {self._report.fault}")
        self._changed.set()

    async def _self_test(self) -> None:
        """Learn the device's cores and target afresh, and whether it can run a kernel."""
        cores, shared = self._slot.cores()
        if shared and cores != tuple(self._report.cores):
            log.warning("another agent also uses the cores %s, so timings will be noisy", list(cores))
        self._crashed = False
        reply = await self._ask_for_self_test(cores)
        self._report.cores[:] = cores
        self._report.target = reply.target or self._report.target
        self._set_fault(reply.failure.message and f"its self-test failed: {reply.failure.message}")
        self._switch.note_self_test(has_passed=not self._report.fault)
        self._tested = time.monotonic()

    async def _ask_for_self_test(self, cores: tuple[int, ...]) -> jobs.Reply:
        try:
            worker = await self._pool.take(cores)
        except OSError as error:
            return jobs.Reply(failure=jobs.Failure(message=f"cannot start a worker: {error}"))
        try:
            with suppress(WorkerGone, TimeoutError):
                async with asyncio.timeout(SELF_TEST_SECONDS):
                    await worker.send_request(
                        jobs.Request(self_test=jobs.SelfTest(), time_limit=SELF_TEST_RUN_SECONDS)
                    )
                    return await worker.receive_reply()
        finally:
            code = await self._pool.end(worker)
        return jobs.Reply(failure=explain_death(code, SELF_TEST_RUN_SECONDS))

    def _set_fault(self, fault: str) -> None:
        fault = printable(fault)
        if fault != self._report.fault:
            log.warning("%s", f"quarantined: {fault}" if fault else "the device works again")
        self._report.fault, self._report.last_error = fault, fault or self._report.last_error
        self._changed.set()


async def _why_it_ended(registration: Registration) -> tuple[str, bool]:
    """The cause, and whether it is the certificate's dates. Raises if this agent will never be accepted."""
    try:
        async with asyncio.timeout(1):
            code = await registration.code()
    except TimeoutError:
        return "it does not answer", False
    error = grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(), await registration.details())
    # A board with no battery for its clock boots in the past, and learns the time from the network later.
    if is_refusal(error) and not is_out_of_date(error):
        raise AuthError(details(error))
    if code in FINAL:
        raise LeaseError(f"the tracker refused this agent: {details(error)}")
    return details(error), is_out_of_date(error)
