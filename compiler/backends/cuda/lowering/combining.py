"""Cross-thread reduction: by shuffles within a warp, then through shared memory."""

import math
from collections.abc import Set
from dataclasses import replace

from .....runtime.cuda.target import WARP
from ....language.expression import Expression, rewrite
from ....language.linear import Linear, Variable, row_major, within
from ....language.reductions import Reduction
from ....loops.program import Allocate, Body, Buffer, For, HorizontalReduce, Read, Store, stores
from ....stages.refusal import refuse
from ....stages.stage import THREADS, LoopKind
from .statements import Butterfly, Geometry, map_stores

_MOST_CELLS = 256
_MOST_UNROLLED = 32


def combine_across_threads(
    tile: Buffer, reduction: Reduction, axes: Set[LoopKind], geometry: Geometry, finish: Body
) -> Body:
    """Leave every thread with the total over the given axes, and then run `finish`, which reads the tile."""
    if tile.size > _MOST_CELLS:
        refuse(
            f"the threads would combine {tile.size} elements of {tile.name}; the limit is {_MOST_CELLS}.",
            "Accumulate at an inner loop.",
        )
    vectors = [node for store in stores(finish) for node in store.nodes if isinstance(node, HorizontalReduce)]
    if not vectors:
        return _combine(tile, reduction, axes, geometry) + finish
    # The lanes of a vector are combined first, as that needs no other thread.
    lanes = vectors[0].lanes
    totals = replace(tile, name=f"{tile.name}_totals", shape=(tile.size // lanes,))
    cell = Variable("cell", totals.size)
    fold = _each(cell, Store(totals, cell.form, replace(vectors[0], offset=cell.form * lanes)))

    def from_totals(node: Expression) -> Expression:
        return Read(totals, node.offset // lanes) if isinstance(node, HorizontalReduce) else node

    finish = map_stores(finish, lambda store: replace(store, value=rewrite(store.value, from_totals)))
    return (Allocate((totals,), (fold, *_combine(totals, reduction, axes, geometry), *finish)),)


def _combine(tile: Buffer, reduction: Reduction, axes: Set[LoopKind], geometry: Geometry) -> Body:
    # The index of a thread's partial result in shared memory, along each axis.
    places = {mark: thread.form for mark, thread in zip(THREADS, geometry.threads, strict=True)}
    shuffle: Body = ()
    leads: tuple[Linear, ...] = ()
    if LoopKind.THREAD_X in axes:
        x = geometry.threads[0]
        shuffle = (Butterfly(tile, reduction.combiner, min(x.extent, WARP)),)
        places[LoopKind.THREAD_X], leads = x.form // WARP, within(x.form % WARP, 1)
    others = {mark: Variable(f"other_{mark[-1]}", places[mark].high + 1) for mark in THREADS if mark in axes}
    if math.prod(each.extent for each in others.values()) == 1:
        return shuffle
    cell = Variable("cell", tile.size)
    shape = (tile.size, *(places[mark].high + 1 for mark in reversed(THREADS)))
    partials = Buffer(f"{tile.name}_partials", shape, tile.dtype, scope="shared")
    own = row_major([cell.form, *(places[mark] for mark in reversed(THREADS))], shape)
    theirs = row_major(
        [cell.form, *(others[mark].form if mark in axes else places[mark] for mark in reversed(THREADS))],
        shape,
    )
    gather: For | Store = Store(tile, cell.form, Read(partials, theirs), combiner=reduction.combiner)
    for variable in others.values():
        gather = _each(variable, gather)
    steps = (
        _each(cell, Store(partials, own, Read(tile, cell.form), leads)),
        _each(cell, Store(tile, cell.form, reduction.identity(tile.dtype))),
        _each(cell, gather),
    )
    return (*shuffle, Allocate((partials,), steps))


def _each(variable: Variable, statement: For | Store) -> For:
    mark = LoopKind.UNROLLED if variable.extent <= _MOST_UNROLLED else LoopKind.SERIAL
    return For(variable, 0, variable.extent, (statement,), mark)
