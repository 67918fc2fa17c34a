"""The agent's side of its workers: one is always forked ahead, so a lease need not wait for it."""

from __future__ import annotations

import asyncio
import signal
import socket
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from google.protobuf.message import DecodeError

from ...proto import session_pb2 as wire
from ...rpc.transport import limits
from ...runtime.cores import pin
from .fork_server import ForkServer

# How long an idle worker may take to answer. For its first answer it may still be opening its hardware.
_ANSWER_SECONDS, _FIRST_ANSWER_SECONDS = 5.0, 60.0


class WorkerGone(Exception):
    """A worker has died, or no longer makes sense."""


class WorkerHandle:
    """The agent's end of a worker's socket."""

    def __init__(self, process: int, connection: socket.socket):
        self.process = process
        self._connection = connection
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * limits.CHUNK_BYTES)
        # The digest and size of each blob that it holds, the least recently used first.
        self.blobs: dict[bytes, int] = {}

    def is_waiting(self) -> bool:
        """Whether it is alive and silent, as it should be between requests."""
        try:
            self._connection.recv(1, socket.MSG_PEEK)
        except BlockingIOError:
            return True
        except OSError:
            pass
        return False

    async def send(self, data: bytes | memoryview) -> None:
        try:
            await asyncio.get_running_loop().sock_sendall(self._connection, data)
        except OSError:
            raise WorkerGone from None

    async def send_request(self, request: wire.Request) -> None:
        message = request.SerializeToString()
        await self.send(len(message).to_bytes(4, "little") + message)

    async def receive(self, most: int) -> bytes:
        """Some bytes, and at least one."""
        with suppress(OSError):
            if data := await asyncio.get_running_loop().sock_recv(self._connection, most):
                return data
        raise WorkerGone

    async def receive_reply(self) -> wire.Reply:
        # Uploaded code can write to the socket, so nothing on it is taken on trust.
        length = int.from_bytes(await self._receive_exactly(4), "little")
        with suppress(DecodeError):
            if length <= limits.CHUNK_BYTES:
                return wire.Reply.FromString(await self._receive_exactly(length))
        raise WorkerGone

    def close(self) -> None:
        self._connection.close()

    async def _receive_exactly(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            data += await self.receive(size - len(data))
        return data


class WorkerPool:
    def __init__(self, fork_server: ForkServer):
        self._fork_server = fork_server
        # The fork server's calls block. One thread keeps them in order, and whole even if their caller is
        # cancelled.
        self._thread = ThreadPoolExecutor(1)
        self._spare: Future[tuple[int, socket.socket]] | None = None
        self._spare_has_answered = False
        # Held while the spare worker is being examined or handed out.
        self._turn = asyncio.Lock()

    def replenish(self) -> None:
        self._spare = self._spare or self._thread.submit(self._fork_server.fork)

    async def take(self, cores: Sequence[int]) -> WorkerHandle:
        """A worker that has served nobody, pinned to the cores if there are any.

        Raises OSError if it fails.
        """
        async with self._turn:
            for _ in range(3):
                worker = await self._spare_worker()
                self._spare, self._spare_has_answered = None, False
                if worker.is_waiting():
                    with suppress(ProcessLookupError):
                        pin(cores, worker.process)
                    return worker
                await self.end(worker)
        raise ConnectionError("workers die as soon as they start")

    async def examine(self) -> str | None:
        """Ask the spare worker and the fork server for a sign of life. If one fails, it is replaced.

        Returns what was wrong, if anything.
        """
        async with self._turn:
            try:
                worker = await self._spare_worker()
            except OSError as error:
                return f"cannot start a worker: {error}"
            trouble = await self._ping(worker)
            if not await asyncio.wrap_future(self._thread.submit(self._fork_server.answers)):
                trouble = "the process that forks its workers froze or died, and was replaced"
            self._spare_has_answered = not trouble
            if trouble:
                self._spare = None
                await self.end(worker)
            return trouble

    async def _spare_worker(self) -> WorkerHandle:
        self.replenish()
        spare = self._spare
        assert spare is not None
        if not spare.done():
            await asyncio.wait([asyncio.wrap_future(spare)])
        if spare.exception():
            self._spare = None
        return WorkerHandle(*spare.result())

    async def _ping(self, worker: WorkerHandle) -> str | None:
        try:
            async with asyncio.timeout(
                _ANSWER_SECONDS if self._spare_has_answered else _FIRST_ANSWER_SECONDS
            ):
                await worker.send_request(wire.Request())
                return (await worker.receive_reply()).failure.message or None
        except (WorkerGone, TimeoutError):
            return "its idle worker froze or died, and was replaced"

    async def end(self, worker: WorkerHandle) -> int | None:
        """Kill a worker, and wait until it has gone. Returns its exit code, or minus its signal."""
        ending = asyncio.wrap_future(self._thread.submit(self._fork_server.end, worker.process))
        ending.add_done_callback(lambda _: worker.close())
        self.replenish()
        return await asyncio.shield(ending)

    def close(self) -> None:
        self._fork_server.interrupt()
        self._thread.shutdown(cancel_futures=True)
        self._fork_server.close()


def explain_death(code: int | None, time_limit: float) -> wire.Failure:
    if code == -signal.SIGALRM:
        return wire.Failure(
            cause=wire.Failure.TIME_LIMIT, message=f"the kernel passed its time limit of {time_limit:g} s"
        )
    if code is not None and -code in set(signal.Signals):
        name = signal.Signals(-code).name
        message = f"the kernel crashed with {name} ({signal.strsignal(-code)})"
        return wire.Failure(cause=wire.Failure.CRASH, message=message, signal=name)
    status = "" if code is None else f" with status {code}"
    return wire.Failure(cause=wire.Failure.CRASH, message=f"the kernel's process exited{status}")
