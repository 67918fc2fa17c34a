"""Emitting a reduction's register tile on Intel's matrix tiles (AMX).

One instruction multiplies a tile of 16 rows by a tile of 16 columns, over 64 bytes of terms. Of the eight
registers, four accumulate up to 32 x 32 results, and two hold each operand. The loops must be these:

    for step in ...:                        # any reduction loops
        for row in range(32):
            for term in tensorized(64):     # 32 for bfloat16
                for column in vectorized(32):
                    tile[row, column] += a[row, term] * b[term, column]

The terms of `a` are neighbours in memory. In `b`, four bytes of terms lie side by side for each column.
A tail is computed whole, and what lies past its end is never read, so both operands must be padded that far.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

from ....runtime.cpu import support
from ....runtime.targets.target import Target
from ...intrinsics import TILE_BYTES, TILE_ROWS, tile_product
from ...language.linear import Linear
from ...llvm.values import Values
from ...llvm.writer import ModuleWriter, Value, literal
from ...loops.program import Body, For, Prefetch, Read, Statement, Store, stores
from ...stages.stage import LoopKind

#: What the code calls in the C library.
TILE_IMPORTS = ("syscall",)
_CONFIGURE = "kf.configure_tiles"
_FIRST_ROWS, _FIRST_COLUMNS = 4, 6


def needed_target(module_writer: ModuleWriter) -> Target:
    """The target of a module with this code."""
    return replace(module_writer.target, matrix_tiles=_CONFIGURE in module_writer.symbols)


@dataclass
class MatrixUpdate:
    rows: For
    terms: For
    columns: For
    store: Store
    first: Read
    second: Read
    instruction: str

    @staticmethod
    def within(body: Body, target: Target) -> MatrixUpdate | None:
        """The update in a reduction's nest, if it has the loops that the module's docstring shows."""
        around: list[For] = []
        while target.matrix_tiles:
            match [each for each in body if not is_hint(each)]:
                case [For(mark=LoopKind.SERIAL | LoopKind.UNROLLED) as loop]:
                    around, body = [*around, loop], loop.body
                case [For(mark=LoopKind.TENSORIZED, body=(For(body=(Store(combiner="add"),)),)) as terms] if (
                    around
                ):
                    return MatrixUpdate._of(around, terms)
                case _:
                    break
        return None

    @staticmethod
    def _of(around: list[For], terms: For) -> MatrixUpdate | None:
        (*steps, rows), (columns,) = around, terms.body
        assert isinstance(columns, For)
        (store,) = stores(columns.body)
        if (product := tile_product(store.value)) is None or rows.body != (terms,):
            return None
        instruction, first, second = product
        if not (isinstance(first, Read) and isinstance(second, Read)):
            return None
        update = MatrixUpdate(rows, terms, columns, store, first, second, instruction)
        reduced = {terms.variable, *(loop.variable for loop in steps)}
        is_whole = all(reduced.isdisjoint(form.variables) for form in (store.offset, *store.guards))
        return update if is_whole and update._fits else None

    @property
    def _fits(self) -> bool:
        row, term, column = (loop.variable for loop in (self.rows, self.terms, self.columns))
        size, first, second = self.first.dtype.bytes, self.first.offset, self.second.offset
        group, sides = 4 // size, (TILE_ROWS, 2 * TILE_ROWS)
        packed = (
            term.form // group * (group * TILE_ROWS) + term.form % group + column.form % TILE_ROWS * group
        )
        halves = (second - packed).part(lambda atom: not atom.variables.isdisjoint((term, column)))
        return (
            row.extent in sides
            and column.extent in sides
            and self.terms.stop == term.extent == TILE_BYTES // size
            and self.store.offset == row.form * column.extent + column.form
            and (first.stride(term), first.stride(column), second.stride(row)) == (1, 0, 0)
            and first.stride(row) is not None
            and halves.terms.keys() <= (column.form // TILE_ROWS).terms.keys()
            and all(
                not (read.guards or read.gathers)
                and read.offset.low >= 0
                and read.offset.high < read.buffer.size
                for read in (self.first, self.second)
            )
        )

    def emit(self, values: Values, steps: Callable[[], None]) -> None:
        """Clear the accumulators, write the loops with `steps`, which calls `step`, and store the results."""
        writer = values.writer
        writer.module_writer.symbols.setdefault(_CONFIGURE, support.native_source("tiles.ll"))
        writer.call(_CONFIGURE, "i32", 1)  # As a pure call, it is made once, at the top of the function.
        for row, column in self._pairs:
            _call(values, "tilezero", 2 * row + column)
        steps()
        for row, column in self._pairs:
            place = values.memory.address(self.store.buffer, self._corner(self.store.offset, row, column))
            _call(
                values,
                "tilestored64",
                2 * row + column,
                place,
                literal(4 * self.columns.variable.extent, "i64"),
            )
        values.memory.forget()

    def step(self, values: Values, loaded: dict[int, Value]) -> None:
        """`loaded` has the address from which each register was last loaded, in this straight run of code."""
        row_bytes = (self.first.offset.stride(self.rows.variable) or 0) * self.first.dtype.bytes
        for row, column in self._pairs:
            operands = (
                (_FIRST_ROWS + row, self.first, row_bytes),
                (_FIRST_COLUMNS + column, self.second, TILE_BYTES),
            )
            for register, read, pitch in operands:
                place = values.memory.address(read.buffer, self._corner(read.offset, row, column))
                if loaded.get(register) != place:
                    loaded[register] = place
                    _call(values, "tileloadd64", register, place, literal(pitch, "i64"))
            _call(values, self.instruction, 2 * row + column, _FIRST_ROWS + row, _FIRST_COLUMNS + column)

    @property
    def _pairs(self) -> list[tuple[int, int]]:
        rows, columns = (range(-(-loop.stop // TILE_ROWS)) for loop in (self.rows, self.columns))
        return list(itertools.product(rows, columns))

    def _corner(self, offset: Linear, row: int, column: int) -> Linear:
        starts = {self.rows: row * TILE_ROWS, self.terms: 0, self.columns: column * TILE_ROWS}
        return offset.substitute({loop.variable: Linear.of(start) for loop, start in starts.items()})


def is_hint(statement: Statement) -> bool:
    return isinstance(statement, Prefetch) or (
        isinstance(statement, For) and all(map(is_hint, statement.body))
    )


def _call(values: Values, name: str, *arguments: int | Value) -> None:
    """An int is the number of a tile register."""
    given = (literal(each, "i8") if isinstance(each, int) else each for each in arguments)
    values.writer.write(values.writer.call_text(f"llvm.x86.{name}", "void", *given))
