"""What a processor and Linux count while code runs, read through perf_event_open(2)."""

from __future__ import annotations

import ctypes
import math
import os
import platform
import struct
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

# Each counter's type and number, from linux/perf_event.h. Type 0 is the processor's, and 1 is Linux's own.
EVENTS = {
    "cycles": (0, 0),
    "instructions": (0, 1),
    "cache_misses": (0, 3),
    "branch_misses": (0, 5),
    "context_switches": (1, 3),
    "cpu_seconds": (1, 1),
}
# What a counter reads: its count, and the nanoseconds for which it was wanted and for which it was counting.
READING = struct.Struct("=3Q")
Reading = tuple[int, int, int]

EMULATED = "an emulator's counts would say nothing of real hardware"
NOT_A_CPU = "this kind of device has no counters"

_SYSTEM_CALLS = {"x86_64": 298, "aarch64": 241, "riscv64": 241}
_WITH_BOTH_TIMES = 0b11
_EXCLUDE_LINUX, _EXCLUDE_HYPERVISOR = 1 << 5, 1 << 6
_CLOSE_ON_EXEC = 8
# By Linux's error numbers, since a board's agent may run on a Mac.
_ABSENT, _FORBIDDEN, _UNKNOWN_CALL = (2, 19, 22, 95), (1, 13), 38
# Counting follows timing, and takes this share of its time.
_SHARE_OF_TIMING = 0.25
_MOST_CALLS_APART = 16


@dataclass(frozen=True, repr=False, eq=False)
class Counters(Mapping[str, float]):
    """Each counter's mean for one call, summed over the call's threads. Index it by name, or print it."""

    _counts: Mapping[str, float] = field(default_factory=dict)
    #: The counters that could not be read, and why.
    missing: Mapping[str, str] = field(default_factory=dict)

    def __getitem__(self, name: str) -> float:
        if name in self.missing:
            raise KeyError(f"{name} could not be counted: {self.missing[name]}")
        return self._counts[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._counts)

    def __len__(self) -> int:
        return len(self._counts)

    def __repr__(self) -> str:
        counts = ", ".join(f"{label(name)} {shown(name, count)}" for name, count in self.items())
        return "\n".join([*([f"Each call: {counts}"] if counts else []), *excuses(self)])


def none_counted(reason: str) -> Counters:
    return Counters({}, dict.fromkeys(EVENTS, reason))


def label(name: str) -> str:
    return "CPU ms" if name == "cpu_seconds" else name.replace("_", " ")


def shown(name: str, count: float) -> str:
    count = count * 1e3 if name == "cpu_seconds" else count
    return f"{count:,.0f}" if count >= 100 else f"{count:.3g}"


def excuses(counters: Counters) -> list[str]:
    """A sentence for each reason that some counters are missing."""
    labels: dict[str, list[str]] = {}
    for name, reason in counters.missing.items():
        labels.setdefault(reason, []).append(label(name))
    return [f"Not counted ({reason}): {', '.join(each)}" for reason, each in labels.items()]


def encode(counters: Counters) -> dict[str, Any]:
    return {**counters, "missing": dict(counters.missing)}


def decode(fields: Mapping[str, Any]) -> Counters:
    """Raises TypeError or ValueError if the fields are damaged."""
    counts = {name: float(fields[name]) for name in EVENTS if name in fields}
    missing = dict(dict(fields).get("missing", {}))
    return Counters(counts, {name: str(missing[name]) for name in EVENTS if name in missing})


def calls_to_count(seconds: float, seconds_a_call: float, *, apart: bool) -> int:
    """After timing for `seconds`. Calls that are flushed, or counted by step, are `apart`, and cost more."""
    calls = max(1, math.ceil(_SHARE_OF_TIMING * min(seconds, 2.0) / max(seconds_a_call, 1e-9)))
    return min(calls, _MOST_CALLS_APART) if apart else calls


def attributes(name: str) -> bytes:
    """A counter's `struct perf_event_attr`, in the first version, which has 64 bytes.

    Only a program's own work is counted, which takes no privilege. But a context switch happens inside Linux,
    so that counter would open all the same, and always read zero.
    """
    kind, number = EVENTS[name]
    flags = _EXCLUDE_HYPERVISOR | (0 if name == "context_switches" else _EXCLUDE_LINUX)
    return struct.pack("=IIQQQQQ16x", kind, 64, number, 0, 0, _WITH_BOTH_TIMES, flags)


def why_not(name: str, error: int) -> str:
    if error in _FORBIDDEN:
        level = 1 if name == "context_switches" else 2
        return f"forbidden: it takes kernel.perf_event_paranoid={level} or less, and no sandbox against it"
    if error == _UNKNOWN_CALL:
        return "the system has no perf_event_open"
    return "the machine has no such counter" if error in _ABSENT else os.strerror(error)


def summarise(readings: Mapping[str, Sequence[Reading]], missing: Mapping[str, str], calls: int) -> Counters:
    """From what each counter gained on each thread. Where counters had to take turns, they are scaled up."""
    counts, missing = {}, dict(missing)
    for name, threads in readings.items():
        if any(wanted and not counting for _, wanted, counting in threads):
            missing[name] = "the counter was in use, or a core that ran the code has none"
        else:
            total = sum(count * wanted / counting for count, wanted, counting in threads if counting)
            counts[name] = total / calls / (1e9 if name == "cpu_seconds" else 1)
    return Counters(counts, missing)


class Meter:
    """Every counter that can be opened, on each of these threads of this process."""

    def __init__(self, threads: Sequence[int]) -> None:
        self._descriptors: dict[str, list[int]] = {}
        self.missing: dict[str, str] = {}
        for name in EVENTS:
            opened = self._descriptors[name] = []
            try:
                opened.extend(_open(name, thread) for thread in threads)
            except OSError as error:
                self.missing[name] = why_not(name, error.errno or 0)
                for descriptor in self._descriptors.pop(name):
                    os.close(descriptor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for descriptors in self._descriptors.values():
            for descriptor in descriptors:
                os.close(descriptor)

    def read(self) -> list[bytes]:
        """It does the least that it can, since the counters count this too."""
        return [os.read(each, READING.size) for group in self._descriptors.values() for each in group]

    def between(self, windows: Sequence[tuple[list[bytes], list[bytes]]], calls: int) -> Counters:
        """The counts within these pairs of readings, which together held so many calls."""
        names = [name for name, group in self._descriptors.items() for _ in group]
        readings: dict[str, list[Reading]] = {name: [] for name in names}
        for place, name in enumerate(names):
            gains = [_gain(before[place], after[place]) for before, after in windows]
            count, wanted, counting = map(sum, zip(*gains, strict=True))
            readings[name].append((count, wanted, counting))
        return summarise(readings, self.missing, calls)


def _gain(before: bytes, after: bytes) -> list[int]:
    return [end - start for start, end in zip(READING.unpack(before), READING.unpack(after), strict=True)]


def _open(name: str, thread: int) -> int:
    number = _SYSTEM_CALLS.get(platform.machine()) if sys.platform == "linux" else None
    if number is None:
        raise OSError(_UNKNOWN_CALL, "perf_event_open")
    libc = ctypes.CDLL(None, use_errno=True)
    any_core = no_group = ctypes.c_long(-1)
    arguments = (attributes(name), ctypes.c_long(thread), any_core, no_group, ctypes.c_long(_CLOSE_ON_EXEC))
    if (descriptor := libc.syscall(ctypes.c_long(number), *arguments)) < 0:
        raise OSError(ctypes.get_errno(), "perf_event_open")
    return int(descriptor)
