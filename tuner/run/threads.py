"""Calling what blocks from a run's event loop."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import TypeVar

Value = TypeVar("Value")


def in_thread(function: Callable[[], Value]) -> Future[Value]:
    return in_order([function])[0]


def interruptible_result(future: Future[Value]) -> Value:
    """Wait in short steps: a signal may reach any thread, and is handled only when the main one wakes."""
    while wait([future], timeout=0.1).not_done:
        pass
    return future.result()


def in_order(functions: Sequence[Callable[[], Value]]) -> list[Future[Value]]:
    """Call functions in order in a daemon thread. An executor's thread would keep Python from exiting."""
    futures: list[Future[Value]] = [Future() for _ in functions]

    def work() -> None:
        for function, future in zip(functions, futures, strict=True):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except BaseException as error:
                    future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return futures
