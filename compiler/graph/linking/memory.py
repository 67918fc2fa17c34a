"""Planning a model's memory: a pool and an offset for each buffer, from its size and its lifetime.

Buffers whose lifetimes do not meet may share memory. Finding the smallest such plan is NP-hard, but no plan
is smaller than the most bytes alive at one step, and first fit in a good order comes within a few percent.
"""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from numbers import Integral

import numpy as np

from ....runtime.errors import ArgumentError
from ....runtime.module.plan import DEFAULT_POOL, MemoryPool

_MOST_POOLS = 16
# Reordering stops when the plan is this close to its lower bound, or has placed this many buffers in all.
_CLOSE_ENOUGH = 1.02
_MOST_PLACEMENTS = 30_000
_MOST_ORDERS = 200


@dataclass(frozen=True, eq=False)
class Lifetime:
    """A buffer that is needed from step `first` to step `last`, both included."""

    #: A multiple of the alignment.
    bytes: int
    first: int
    last: int
    #: The bytes that all steps load from it and store to it.
    traffic: int


@dataclass(frozen=True)
class MemoryPlan:
    pools: tuple[MemoryPool, ...]
    #: The number of each buffer's pool, and its offset there.
    places: Mapping[Lifetime, tuple[int, int]]


def check_pools(pools: object) -> dict[str, int | None]:
    """A user's `pools=`, or the default for None."""
    if pools is None:
        return {DEFAULT_POOL: None}
    if not isinstance(pools, Mapping) or not 0 < len(pools) <= _MOST_POOLS:
        raise ArgumentError(
            f"pools must map 1 to {_MOST_POOLS} names to their bytes, best first, as in "
            f'{{"fast": 512 * 1024, "main": None}}; not {pools!r:.80}.'
        )
    for name, limit in pools.items():
        if not isinstance(name, str) or not name:
            raise ArgumentError(f"a pool's name must be some text, not {name!r:.80}.")
        if limit is not None and (
            isinstance(limit, bool) or not isinstance(limit, Integral) or int(limit) < 0
        ):
            raise ArgumentError(
                f"pool {name!r} needs a whole number of bytes, or None for no limit; not {limit!r:.80}."
            )
    return {name: None if limit is None else int(limit) for name, limit in pools.items()}


def plan_memory(buffers: Sequence[Lifetime], limits: Mapping[str, int | None]) -> MemoryPlan:
    """Give the buffers with the most traffic for their size the first pool that has room."""
    last, limit = list(limits.items())[-1]
    needs = []
    # If the last pool overflows, it may help to keep the largest buffers out of it instead.
    for priority in (lambda each: -each.traffic / each.bytes, lambda each: -each.bytes):
        plan = _fill_pools(sorted(buffers, key=priority), limits)
        needs.append(plan.pools[-1].bytes)
        if limit is None or needs[-1] <= limit:
            return plan
    raise ArgumentError(
        f"the model does not fit its pools: {last!r} needs {min(needs)} bytes, and its limit is {limit}. "
        "Raise that limit, add a last pool with the limit None, or compile for fewer threads."
    )


def live_bytes(buffers: Sequence[Lifetime], steps: int) -> list[int]:
    """The bytes alive at each step."""
    changes = [0] * (steps + 1)
    for buffer in buffers:
        changes[buffer.first] += buffer.bytes
        changes[buffer.last + 1] -= buffer.bytes
    return list(accumulate(changes[:-1]))


def _fill_pools(waiting: Sequence[Lifetime], limits: Mapping[str, int | None]) -> MemoryPlan:
    """The last pool takes all that is left, whatever its limit."""
    pools = []
    places: dict[Lifetime, tuple[int, int]] = {}
    for number, (name, limit) in enumerate(limits.items()):
        if limit is None or number == len(limits) - 1:
            offsets = _pack(waiting)
        elif _peak(waiting) > limit or _size(offsets := _pack(waiting)) > limit:
            offsets = _first_fit(waiting, limit)
        pools.append(MemoryPool(name, _size(offsets), limit))
        places |= {buffer: (number, offset) for buffer, offset in offsets.items()}
        waiting = [buffer for buffer in waiting if buffer not in offsets]
    return MemoryPlan(tuple(pools), places)


def _pack(buffers: Sequence[Lifetime]) -> dict[Lifetime, int]:
    """Offsets for all. The largest go first; then those that ended up too high are moved ahead."""
    order = sorted(buffers, key=lambda each: (-each.bytes, each.first, each.last))
    goal = _peak(buffers) * _CLOSE_ENOUGH
    chance = random.Random(0)  # Seeded, so that a model's plan is the same in every build.
    best = latest = _first_fit(order)
    for _ in range(min(_MOST_ORDERS, _MOST_PLACEMENTS // (len(order) or 1))):
        if _size(best) <= goal:
            break
        # Moving them all the way to the front would go round in cycles.
        ranks = {
            each: rank * chance.random() if latest[each] + each.bytes > goal else rank
            for rank, each in enumerate(order)
        }
        order.sort(key=ranks.__getitem__)
        latest = _first_fit(order)
        best = min(best, latest, key=_size)
    return best


def _first_fit(buffers: Sequence[Lifetime], limit: int | None = None) -> dict[Lifetime, int]:
    """Put each buffer in turn at the lowest offset that is free for its lifetime, if within `limit`."""
    offsets: dict[Lifetime, int] = {}
    firsts, lasts, starts, ends = columns = np.empty((4, len(buffers)), np.int64)
    for buffer in buffers:
        placed, offset = len(offsets), 0
        meeting = np.flatnonzero((firsts[:placed] <= buffer.last) & (lasts[:placed] >= buffer.first))
        for start, end in sorted(zip(starts[meeting].tolist(), ends[meeting].tolist(), strict=True)):
            if offset + buffer.bytes <= start:
                break
            offset = max(offset, end)
        if limit is None or offset + buffer.bytes <= limit:
            columns[:, placed] = buffer.first, buffer.last, offset, offset + buffer.bytes
            offsets[buffer] = offset
    return offsets


def _peak(buffers: Sequence[Lifetime]) -> int:
    return max(live_bytes(buffers, 1 + max((buffer.last for buffer in buffers), default=0)))


def _size(offsets: Mapping[Lifetime, int]) -> int:
    return max((offset + buffer.bytes for buffer, offset in offsets.items()), default=0)
