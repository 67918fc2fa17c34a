"""A leased device."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Self

import numpy.typing as npt

from ...runtime.errors import TargetError
from ...runtime.module.module import Module
from ...runtime.targets.target import Target
from ..case import Case
from .bench import Bench
from .remote import RemoteModule, RemoteTensor, load, upload, zeros
from .session import Session
from .status import read_device


class Device:
    """Sole use of a device, until it is closed, its time is up or its connection is lost.

    `Client.lease` makes one. After it has ended, every call raises DeviceLostError with the reason.
    """

    def __init__(self, session: Session):
        self._session = session
        self.info = read_device(session.grant.device)

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def key(self) -> str:
        return self.info.key

    @property
    def target(self) -> Target:
        """What to build for, as the device itself reports it."""
        if self.info.target is None:
            raise TargetError(
                f"device {self.name} has a processor that this kernelfarm does not know. Upgrade it."
            )
        return self.info.target

    @property
    def seconds_left(self) -> float:
        return max(0.0, self._session.deadline - time.monotonic())

    def others_waiting(self) -> bool:
        """Whether another client is queueing for this device, or it is being drained."""
        return self._session.others_waiting()

    def load(self, module: Module) -> RemoteModule:
        """Send a module to the device. Raises TargetError if the device cannot run it."""
        return load(self._session, module, self.target.emulated)

    def upload(self, array: npt.ArrayLike) -> RemoteTensor:
        """Keep a copy of an array on the device."""
        return upload(self._session, array)

    def zeros(self, shape: int | Sequence[int], dtype: npt.DTypeLike) -> RemoteTensor:
        """Make a tensor on the device, to pass as `out=`."""
        return zeros(self._session, shape, dtype)

    def bench(
        self,
        cases: Sequence[Case],
        *,
        threads: int | None = None,
        flush: bool = False,
        streamed_bytes: int = 0,
    ) -> Bench:
        """Set up to check candidates on all of `cases`, and time them on the first.

        With `streamed_bytes`, their constants are as cold as inside a model whose weights have that size.
        """
        return Bench(self._session, cases, threads, flush, streamed_bytes)

    def close(self) -> None:
        """Give the device back. This interrupts a call in another thread."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Device {self.name} with key {self.key}>"
