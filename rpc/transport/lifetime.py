"""Events that tell a tracker or an agent to stop. Call these inside a running event loop."""

import asyncio
import os
import signal
import threading
from contextlib import suppress


def stop_with_parent() -> asyncio.Event:
    """Set when standard input closes. If that is a pipe from the parent, even its SIGKILL does that."""
    loop, stop = asyncio.get_running_loop(), asyncio.Event()

    def watch() -> None:
        while os.read(0, 4096):
            pass
        with suppress(RuntimeError):  # The loop has already closed.
            loop.call_soon_threadsafe(stop.set)

    threading.Thread(target=watch, daemon=True).start()
    return stop


def on_signals(*numbers: signal.Signals) -> asyncio.Event:
    """Set when one of the signals arrives."""
    event = asyncio.Event()
    for number in numbers:
        asyncio.get_running_loop().add_signal_handler(number, event.set)
    return event
