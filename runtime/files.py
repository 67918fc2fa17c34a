"""Writing a file so that a crash or a full disk never leaves half of it, or loses what was there."""

import os
import secrets
from collections.abc import Sequence
from pathlib import Path

from .errors import ArgumentError


def write_atomically(
    path: str | os.PathLike[str], content: bytes | Sequence[bytes | memoryview], *, mode: int = 0o666
) -> None:
    """A new file gets `mode`, less the umask. An existing one keeps its own.

    The content may come in parts. A process that has mapped the old file goes on seeing it unchanged.
    """
    parts = [content] if isinstance(content, bytes) else content
    destination = (
        Path(path).expanduser().resolve()
    )  # Follow a symbolic link, so that it is not replaced by a file.
    partial = destination.parent / f".kernelfarm-{secrets.token_hex(8)}"
    try:
        if destination.exists() and not destination.is_file():
            with destination.open("wb") as stream:  # A device or a pipe must not be replaced by a file.
                stream.writelines(parts)
            return
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            try:
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
                if destination.exists():
                    partial.chmod(destination.stat().st_mode)
                partial.replace(destination)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}.") from None
