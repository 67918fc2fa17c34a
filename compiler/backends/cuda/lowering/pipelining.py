"""Software pipelining: fetching shared stages some iterations ahead, into a ring of buffers.

for k in 8:                    fetch(0)
    fetch(k)           ->      for k in 8:
    use(k)                         wait for fetch(k); barrier()
                                   if k + 1 < 8: fetch(k + 1)
                                   use(k)

The one barrier ensures both that iteration k's data has arrived, and that nobody still uses that of k - 1.
"""

from collections.abc import Mapping
from dataclasses import replace

from ....language.linear import Linear
from ....loops.limiting import limit_of, needs_of
from ....loops.program import Allocate, Body, Buffer, For, If, Read, Statement, Store, stores, walk
from ....stages.refusal import refuse
from ....stages.stage import LoopKind
from .statements import Barrier, CommitCopies, Copy, WaitForCopies, map_reads, map_stores, substitute

_ALIGNMENT = 16


def pipeline(loop: For, wanted: Mapping[Buffer, int]) -> Statement:
    """`wanted` has the number of buffers for some of the stages attached to the loop. All get the largest."""
    (allocate,), variable = loop.body, loop.variable
    assert isinstance(allocate, Allocate)
    fetch = tuple(each for each in allocate.body if any(store.buffer in wanted for store in stores((each,))))
    _check(loop, fetch, next(iter(wanted)))
    if (depth := min(max(wanted.values()), variable.extent)) == 1:
        return loop
    # Nothing is fetched for an iteration that sizes or a mask cut off: nobody would wait for that copy.
    needs = tuple(need for need in needs_of(loop) if limit_of(need, variable) and not loop.runs_once)
    wanted_if = (*needs, *(limit - 1 - variable.form for limit in loop.limits))
    rings = {buffer: replace(buffer, shape=(depth, _padded_size(buffer))) for buffer in wanted}

    def slot(buffer: Buffer) -> Linear:
        return variable.form % depth * rings[buffer].shape[1]

    def from_ring(read: Read) -> Read:
        if read.buffer not in rings:
            return read
        return replace(read, buffer=rings[read.buffer], offset=read.offset + slot(read.buffer))

    def fetching(iteration: Linear, *, ahead: bool) -> Body:
        def copy(store: Store) -> Store:
            offset = store.offset + slot(store.buffer)
            return Copy(rings[store.buffer], offset, store.value, store.guards + wanted_if, ahead=ahead)

        return substitute(map_stores(fetch, copy), {variable: iteration})

    prologue = tuple(
        statement
        for first in range(depth - 1)
        for statement in (*fetching(Linear.of(first), ahead=False), CommitCopies())
    )
    later = variable.form + (depth - 1)
    use = tuple(each for each in allocate.body if each not in fetch)
    body = (
        WaitForCopies(depth - 2),
        Barrier(),
        If(-later + variable.high, fetching(later, ahead=True)),
        CommitCopies(),
        *map_stores(use, lambda store: map_reads(store, from_ring)),
    )
    others = tuple(buffer for buffer in allocate.buffers if buffer not in rings)
    return Allocate(
        tuple(rings.values()), (*prologue, replace(loop, body=(Allocate(others, body),), needs=needs))
    )


def _padded_size(buffer: Buffer) -> int:
    return -(-buffer.bytes // _ALIGNMENT) * _ALIGNMENT // buffer.dtype.bytes


def _check(loop: For, fetch: Body, example: Buffer) -> None:
    if loop.mark not in (LoopKind.SERIAL, LoopKind.UNROLLED):
        refuse(
            f"cannot double-buffer stage {example.name}: it is attached to {loop.variable.name}, which is "
            f"{loop.mark}, so there is no next iteration to fetch for.",
            "Attach it to a serial loop.",
        )
    for statement in fetch:
        *_, last = stores((statement,))
        reads = (node for node in last.nodes if isinstance(node, Read))
        if any(isinstance(each, Allocate) for each in walk((statement,))) or any(
            read.buffer.scope != "global" for read in reads
        ):
            refuse(
                f"cannot double-buffer stage {last.buffer.name}: it reduces, or reads an attached stage.",
                "Only what is computed straight from inputs, or from stages at the root, can run ahead.",
            )
