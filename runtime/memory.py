"""This machine's main memory. An agent asks before it starts its workers, so this imports nothing heavy."""

import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

HOST_MEMORY_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def tightest_memory_limit(root: Path = Path("/")) -> tuple[int, str]:
    """How many more bytes this process can get at most, and a clause that names the limit."""
    held = _held_bytes(root)
    limits = [(HOST_MEMORY_BYTES, 0, "this machine")]
    limits += [(most, held.get("RssAnon", 0), "the control group") for most in _group_limits(root)]
    for kind, field, name in (
        (resource.RLIMIT_AS, "VmSize", "the address space (ulimit -v)"),
        (resource.RLIMIT_DATA, "VmData", "the data segment (ulimit -d)"),
    ):
        if (most := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits.append((most, held.get(field, 0), name))
    most, used, name = min(limits, key=lambda limit: limit[0] - limit[1])
    in_use = f", of which {used / 2**30:.1f} is in use" if used >= 2**30 / 10 else ""
    return most - used, f"{name} is limited to {most / 2**30:.1f} GiB{in_use}"


def _held_bytes(root: Path) -> dict[str, int]:
    rows = (line.split() for line in _lines(root / "proc/self/status"))
    return {row[0].rstrip(":"): int(row[1]) << 10 for row in rows if len(row) == 3 and row[2] == "kB"}


def _group_limits(root: Path) -> Iterator[int]:
    """The limits of this process's control group and of each one above it, in either version of cgroups."""
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            # In a container the mount is the group itself, which the last of these folders covers.
            for folder in (path := Path(group.lstrip("/")), *path.parents):
                yield from (int(text) for text in _lines(mount / folder / name) if text.isdigit())


def _lines(path: Path) -> list[str]:
    with suppress(OSError):
        return path.read_text(errors="replace").splitlines()
    return []
