"""The loop program: what lowering produces, what passes rewrite, and what code generation reads."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from ...runtime.dtypes import DType
from ..display import Code
from ..language.expression import Expression, NonNegative, nodes
from ..language.linear import Extent, Linear, Variable
from ..language.printing import condition_text
from ..stages.stage import LoopKind
from .pitches import offset_text


@dataclass(frozen=True, eq=False)
class Buffer:
    """A flat array. Accesses use one offset, so only the product of `shape` matters to the code."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    role: Literal["input", "output", "prepared", "scratch"] = "scratch"
    #: Its storage scope on a GPU: visible to all threads, to those of one block, or to one.
    scope: Literal["global", "shared", "local"] = "local"
    #: For an input or an output that may be smaller than `shape`, which is its capacity: its true shape.
    extents: tuple[Extent, ...] = ()
    #: The variables that hold its pitches, outermost first. See pitches.py for what they do to its offsets.
    pitches: tuple[Variable, ...] = ()
    #: For such a buffer, the offset of its last element.
    last: Linear | None = None
    #: Whether it is a part of a larger array, and its offsets have that one's strides.
    has_gaps: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.bytes


@dataclass(frozen=True, eq=False, repr=False)
class Read(Expression):
    """`buffer[offset]`. The load is predicated: where a guard is below 0, the value is unspecified.

    In a gather, each operand is a data-dependent index, with an `(extent, stride)` in `gathers`. It is
    clamped to the extent, multiplied by the stride and added to the offset. A `conditional` read stands
    under a select, and may load uninitialised memory.
    """

    buffer: Buffer
    offset: Linear
    guards: tuple[Linear, ...] = ()
    conditional: bool = False
    operands: tuple[Expression, ...] = ()
    gathers: tuple[tuple[Extent, int], ...] = ()

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.buffer.dtype

    def text(self, operands: list[str]) -> str:
        pitches = self.buffer.pitches
        terms = [offset_text(self.offset, pitches)] * bool(self.offset != Linear.of(0) or not operands) + [
            f"clamp({index}, 0, {extent - 1})"
            + f" * {offset_text(Linear.of(stride), pitches)}" * (stride != 1)
            for index, (extent, stride) in zip(operands, self.gathers, strict=True)
        ]
        return f"{self.buffer.name}[{' + '.join(terms)}{guard_text(self.guards)}]"


@dataclass(frozen=True, eq=False, repr=False)
class HorizontalReduce(Expression):
    """The `lanes` elements from `buffer[offset]` on, combined into one."""

    combiner: str
    buffer: Buffer
    offset: Linear
    lanes: int
    operands = ()

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.buffer.dtype

    def text(self, operands: list[str]) -> str:
        return f"{self.combiner}_across({self.buffer.name}[{self.offset} : {self.offset + self.lanes}])"


@dataclass(frozen=True, eq=False)
class Store:
    """Where no guard is below 0, sets `buffer[offset]` to `value`, or to `combiner(old value, value)`."""

    buffer: Buffer
    offset: Linear
    value: Expression
    guards: tuple[Linear, ...] = ()
    combiner: str | None = None
    #: A guard and a vector loop's variable, if the lanes that this guard skips may as well be written.
    spare: tuple[Linear, Variable] | None = None

    @cached_property
    def nodes(self) -> list[Expression]:
        return nodes(self.value)

    @cached_property
    def conditions(self) -> tuple[Linear, ...]:
        """Every condition that the statement tests, each as a form that is compared with 0."""
        found = list(self.guards)
        for node in self.nodes:
            found += (
                node.guards
                if isinstance(node, Read)
                else [node.form]
                if isinstance(node, NonNegative)
                else []
            )
        return tuple(dict.fromkeys(found))

    @property
    def accesses(self) -> list[Store | Read | HorizontalReduce]:
        return [self, *(node for node in self.nodes if isinstance(node, Read | HorizontalReduce))]


@dataclass(frozen=True, eq=False)
class Prefetch:
    """A hint to bring `buffer[offset]` into the cache. The offset may lie outside the buffer."""

    buffer: Buffer
    offset: Linear
    #: The nearest level of cache to fill.
    level: int = 1


@dataclass(frozen=True, eq=False, kw_only=True)
class PacedPrefetch(Prefetch):
    """Hints for one iteration's share of the `length` elements from `offset` on.

    The iterations that share them are counted at run time, so they fetch all the elements at any size.
    """

    length: int
    #: The variable of each loop whose iterations share them, outermost first, and that loop's limits.
    loops: tuple[tuple[Variable, tuple[Linear, ...]], ...]


@dataclass(frozen=True)
class Digit:
    """`variable // stride % radix`, of which a loop visits only the values below `limit`."""

    stride: int
    radix: int
    limit: Linear


@dataclass(frozen=True, eq=False)
class For:
    """Runs `variable` from the greatest of `start` and the `starts`, to the least of `stop` and the `limits`.

    A loop that has `digits`, lowest first, runs over their combinations instead.
    """

    variable: Variable
    start: int
    stop: int
    body: Body
    mark: LoopKind = LoopKind.SERIAL
    limits: tuple[Linear, ...] = ()
    #: Buffers to prefetch, each with a distance, until `insert_prefetches` makes statements of them.
    prefetches: tuple[tuple[Buffer, int | None], ...] = ()
    intrinsic: str | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)
    starts: tuple[Linear, ...] = ()
    digits: tuple[Digit, ...] = ()
    #: Its stage's guards on sizes. After `limit_loops`, conditions that hold in each of its iterations.
    needs: tuple[Linear, ...] = ()
    #: Whether its first iteration must run at any size, as that of a reduction which stores the init.
    runs_once: bool = False
    #: Whether it is tensorized, and sums products too small to saturate any intrinsic.
    has_small_products: bool = False


@dataclass(frozen=True, eq=False)
class If:
    """Runs `body` where `condition >= 0`."""

    condition: Linear
    body: Body
    otherwise: Body = ()


@dataclass(frozen=True, eq=False)
class Allocate:
    """Buffers that exist while `body` runs. Those whose uses do not overlap may share memory."""

    buffers: tuple[Buffer, ...]
    body: Body

    @property
    def heading(self) -> str | None:
        """The line printed above the body, for a subclass that is also a scope, such as a GPU's launch."""
        return None


class Action:
    """A statement that only some targets have, such as a GPU's barrier. It prints as its `str()`."""


Statement = Store | Prefetch | For | If | Allocate | Action
Body = tuple[Statement, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Program(Code):
    """`prepare` fills the `prepared` buffers from the constant inputs; `body` does the rest."""

    name: str
    parameters: tuple[Buffer, ...]
    prepared: tuple[Buffer, ...]
    prepare: Body
    body: Body
    #: The run-time sizes. The call gives these, and then the pitches of each parameter.
    sizes: tuple[Variable, ...] = ()

    @property
    def shapes(self) -> tuple[Variable, ...]:
        """The variable for each entry of the call's `shapes`."""
        return (*self.sizes, *(pitch for buffer in self.parameters for pitch in buffer.pitches))

    def map(self, change: Callable[[Body], Body]) -> Program:
        return replace(self, prepare=change(self.prepare), body=change(self.body))

    def __str__(self) -> str:
        from .printing import program_text  # which reads these classes, and so imports this module

        return program_text(self)


def walk(body: Body) -> Iterator[Statement]:
    """Every statement, in the order of the text."""
    stack = list(reversed(body))
    while stack:
        yield (statement := stack.pop())
        if isinstance(statement, If):
            stack += reversed(statement.otherwise)
        if isinstance(statement, For | If | Allocate):
            stack += reversed(statement.body)


def stores(body: Body) -> Iterator[Store]:
    return (statement for statement in walk(body) if isinstance(statement, Store))


def buffers_used(body: Body) -> set[Buffer]:
    fetched = {statement.buffer for statement in walk(body) if isinstance(statement, Prefetch)}
    return fetched | {access.buffer for store in stores(body) for access in store.accesses}


def map_bodies(statement: Statement, change: Callable[[Body], Body]) -> Body:
    """The statement with `change` applied to its bodies; nothing if they all come out empty."""
    if isinstance(statement, If):
        body, otherwise = change(statement.body), change(statement.otherwise)
        return (If(statement.condition, body, otherwise),) if body or otherwise else ()
    if isinstance(statement, For | Allocate):
        if not (body := change(statement.body)):
            return ()
        return (statement if body == statement.body else replace(statement, body=body),)
    return (statement,)


def transform(body: Body, change: Callable[[Statement], Body]) -> Body:
    """Replace each statement by what `change` makes of it, inner statements first."""
    result: list[Statement] = []
    for statement in body:
        for rebuilt in map_bodies(statement, lambda inner: transform(inner, change)):
            result += change(rebuilt)
    return tuple(result)


def guard_text(guards: tuple[Linear, ...]) -> str:
    return f" if {' and '.join(map(condition_text, guards))}" if guards else ""
