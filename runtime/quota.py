"""A process's CPU quota, which containers and systemd units set through control groups."""

import math
import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from .system_files import ReadFile

# Where the hierarchies usually are, for a sandbox that does not list its mounts.
_USUAL_MOUNTS = {1: ("/sys/fs/cgroup/cpu", "/sys/fs/cgroup/cpu,cpuacct"), 2: ("/sys/fs/cgroup",)}


def quota_in_cores(read_file: ReadFile) -> int | None:
    """The smallest quota of the process's own group and of those above it, rounded up to whole cores."""
    quotas = [_quota(read_file, version, folder) for version, folder in _groups(read_file)]
    return min(filter(None, quotas), default=None)


def _quota(read_file: ReadFile, version: int, folder: PurePosixPath) -> int | None:
    names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if version == 1 else ("cpu.max",)
    match [word for name in names for word in read_file(str(folder / name)).split()]:
        case [allowed, period] if allowed.isdecimal() and period.isdecimal() and int(period):
            return math.ceil(int(allowed) / int(period))
    return None  # No limit is "-1" in version 1, and "max" in version 2.


def _groups(read_file: ReadFile) -> Iterator[tuple[int, PurePosixPath]]:
    """The version and the folder of each visible group that the process is in."""
    own = {1: "/", 2: "/"}
    for controllers, path in re.findall(r"^\d+:([^:]*):(/.*)$", read_file("/proc/self/cgroup"), re.MULTILINE):
        if not controllers or "cpu" in controllers.split(","):
            own[1 if controllers else 2] = path
    usual = [(version, "/", point) for version, points in _USUAL_MOUNTS.items() for point in points]
    for version, root, mount_point in list(_mounts(read_file)) or usual:
        # A container is often shown only its own part of the hierarchy, with `root` at the mount point.
        group = PurePosixPath(own[version])
        below = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
        for each in (below, *below.parents):
            yield version, mount_point / each


def _mounts(read_file: ReadFile) -> Iterator[tuple[int, str, str]]:
    """The version, the root and the mount point of each hierarchy that can limit CPU time. See proc(5)."""
    pattern = r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$"
    for root, point, kind, options in re.findall(pattern, read_file("/proc/self/mountinfo"), re.MULTILINE):
        if kind == "cgroup2" or "cpu" in options.split(","):
            yield 2 if kind == "cgroup2" else 1, _unescaped(root), _unescaped(point)


def _unescaped(path: str) -> str:
    """Spaces and backslashes, which systemd's names often have, are written in octal."""
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), path)
