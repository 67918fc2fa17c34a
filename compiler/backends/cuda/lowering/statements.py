"""The statements that only a GPU's program has: launches, barriers, shuffles and asynchronous copies."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from ....language.expression import Expression, rewrite, substituted
from ....language.linear import Linear, Variable, row_major
from ....loops.program import Action, Allocate, Body, Buffer, For, Read, Statement, Store, transform, walk

Dimensions = tuple[int, int, int]


@dataclass(frozen=True)
class Geometry:
    grid: Dimensions
    #: threadIdx.x, y and z.
    threads: tuple[Variable, Variable, Variable]

    @property
    def block(self) -> Dimensions:
        x, y, z = self.threads
        return x.extent, y.extent, z.extent

    @property
    def size(self) -> int:
        return math.prod(self.block)

    @property
    def thread(self) -> Linear:
        """A thread's number in its block. Each 32 in a row are a warp."""
        return row_major((each.form for each in reversed(self.threads)), reversed(self.block))


@dataclass(frozen=True, eq=False)
class GridLaunch(Allocate):
    """Runs its body in every thread of a grid, once all earlier launches have finished."""

    geometry: Geometry

    @property
    def heading(self) -> str:
        return f"launch(grid={self.geometry.grid}, block={self.geometry.block})"


@dataclass(frozen=True, eq=False)
class Barrier(Action):
    def __str__(self) -> str:
        return "barrier()"


@dataclass(frozen=True, eq=False)
class Butterfly(Action):
    """An all-reduce of each element of a local buffer over `width` neighbouring threads, by shuffles."""

    buffer: Buffer
    combiner: str
    width: int

    def __str__(self) -> str:
        return f"{self.combiner}_across_threads({self.buffer.name}, {self.width})"


@dataclass(frozen=True, eq=False)
class Copy(Store):
    """An asynchronous store (cp.async). It is complete only once its group has been waited for."""

    #: Whether it fills a pipeline buffer that is idle between the barriers around it, and so needs none.
    ahead: bool = False


@dataclass(frozen=True, eq=False)
class CommitCopies(Action):
    """Commits the copies since the last commit as one group, which may be empty."""

    def __str__(self) -> str:
        return "commit_copies()"


@dataclass(frozen=True, eq=False)
class WaitForCopies(Action):
    """Waits for all of this thread's groups but the latest `pending`."""

    pending: int

    def __str__(self) -> str:
        return f"wait_for_copies(pending={self.pending})"


def launches(body: Body) -> list[GridLaunch]:
    return [statement for statement in walk(body) if isinstance(statement, GridLaunch)]


def allocated(body: Body, scope: str) -> list[Buffer]:
    found = (each.buffers for each in walk(body) if isinstance(each, Allocate))
    return list(dict.fromkeys(buffer for buffers in found for buffer in buffers if buffer.scope == scope))


def map_stores(body: Body, change: Callable[[Store], Store]) -> Body:
    return transform(body, lambda each: (change(each) if isinstance(each, Store) else each,))


def map_reads(store: Store, change: Callable[[Read], Expression]) -> Store:
    value = rewrite(store.value, lambda node: change(node) if isinstance(node, Read) else node)
    return replace(store, value=value)


def substitute(body: Body, values: Mapping[Variable, Linear]) -> Body:
    """The body with some variables replaced. It holds only loops and stores, and no reduction."""

    def guards_at(guards: tuple[Linear, ...]) -> tuple[Linear, ...]:
        return tuple(moved for guard in guards if (moved := guard.substitute(values)).low < 0)

    def change_node(node: Expression) -> Expression:
        if isinstance(node, Read):
            return replace(node, offset=node.offset.substitute(values), guards=guards_at(node.guards))
        return substituted(node, dict(values))

    def change(statement: Statement) -> Body:
        if isinstance(statement, For):
            return (replace(statement, needs=guards_at(statement.needs)),)
        if not isinstance(statement, Store):
            return (statement,)
        offset, value = statement.offset.substitute(values), rewrite(statement.value, change_node)
        return (replace(statement, offset=offset, value=value, guards=guards_at(statement.guards)),)

    return transform(body, change)
