"""Assigning buffers their offsets within one block of memory."""

from collections.abc import Iterable

from ...runtime.module.manifest import ALIGNMENT
from .program import Allocate, Buffer, buffers_used


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def side_by_side(buffers: Iterable[Buffer]) -> tuple[dict[Buffer, int], int]:
    """An offset for each buffer, and the size of them all."""
    offsets, size = {}, 0
    for buffer in buffers:
        offsets[buffer], size = size, size + aligned(buffer.bytes)
    return offsets, size


def overlay(allocate: Allocate, large: set[Buffer]) -> tuple[dict[Buffer, int], int]:
    """First-fit offsets for some of an allocation's buffers. Those with disjoint lifetimes may overlap."""
    if len(large) < 2:
        return side_by_side(large)
    first_use: dict[Buffer, int] = {}
    last_use: dict[Buffer, int] = {}
    for position, statement in enumerate(allocate.body):
        for buffer in buffers_used((statement,)) & large:
            first_use.setdefault(buffer, position)
            last_use[buffer] = position
    offsets: dict[Buffer, int] = {}
    live: list[Buffer] = []
    for buffer in sorted(
        (each for each in allocate.buffers if each in large), key=lambda each: first_use.get(each, 0)
    ):
        live = [other for other in live if last_use.get(other, 0) >= first_use.get(buffer, 0)]
        offset = 0
        for other in sorted(live, key=offsets.__getitem__):
            if offset + buffer.bytes > offsets[other]:
                offset = max(offset, offsets[other] + aligned(other.bytes))
        offsets[buffer] = offset
        live.append(buffer)
    return offsets, max(offset + aligned(buffer.bytes) for buffer, offset in offsets.items())
