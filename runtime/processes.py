"""Starting our own child processes, so that none outlives its parent.

A child's standard input is a pipe or a socket whose other end only the parent holds. The system closes that
end however the parent dies, even by SIGKILL, and the child then reads the end of the file.
"""

import _thread
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import Any


def spawn(
    module: str, *arguments: str, environment: Mapping[str, str] = os.environ, **options: Any
) -> subprocess.Popen[bytes]:
    """Run one of our modules in a session of its own, so that only the parent gets the terminal's Ctrl-C."""
    return subprocess.Popen(
        # -P keeps a stray file in the working directory from shadowing a library.
        [sys.executable, "-P", "-m", module, *arguments],
        # No child does linear algebra. BLAS threads slow the import of NumPy, and make a fork unsafe.
        env={**environment, "OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,
        **options,
    )


def on_parent_exit(action: Callable[[], object]) -> None:
    """Call `action` from another thread when standard input closes.

    Kernels release the GIL, so this works even in the middle of one.
    """

    def watch() -> None:
        while os.read(0, 4096):
            pass
        action()

    # Unlike threading.Thread, this does not wait for the thread to be scheduled.
    _thread.start_new_thread(watch, ())


def die_with_parent() -> None:
    """Kill this process's whole group when standard input closes. The caller must lead its own group."""
    on_parent_exit(lambda: os.killpg(0, signal.SIGKILL))
