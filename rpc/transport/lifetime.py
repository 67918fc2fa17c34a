"""Events that tell a tracker or an agent to stop. Call these inside a running event loop."""

import asyncio
import signal
from contextlib import suppress

from ...runtime.processes import on_parent_exit


def stop_with_parent() -> asyncio.Event:
    """Set when the parent process exits, or closes this one's standard input."""
    loop, stop = asyncio.get_running_loop(), asyncio.Event()

    def notify() -> None:
        with suppress(RuntimeError):  # The loop has already closed.
            loop.call_soon_threadsafe(stop.set)

    on_parent_exit(notify)
    return stop


def on_signals(*numbers: signal.Signals) -> asyncio.Event:
    """Set when one of the signals arrives."""
    event = asyncio.Event()
    for number in numbers:
        asyncio.get_running_loop().add_signal_handler(number, event.set)
    return event
