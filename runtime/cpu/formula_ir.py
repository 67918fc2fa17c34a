"""Formulas of run-time sizes as LLVM IR."""

import functools

from ..module.formulas import Formula


class FormulaWriter:
    """Collects the `lines` of straight-line code that computes formulas as i64, each part once."""

    def __init__(self, shapes: str) -> None:
        """`shapes` is a pointer to the sizes."""
        self.lines: list[str] = []
        self._shapes = shapes
        self._values: dict[Formula, str] = {}

    def value(self, formula: Formula) -> str:
        if formula not in self._values:
            self._values[formula] = self._compute(formula, list(map(self.value, formula.operands)))
        return self._values[formula]

    def _compute(self, formula: Formula, operands: list[str]) -> str:
        number = formula.number
        match formula.operator:
            case "number":
                return str(number)
            case "size":
                place = self._emit(f"getelementptr i64, ptr {self._shapes}, i32 {number}")
                return self._emit(f"load i64, ptr {place}")
            case "+" | "*":
                name = "add" if formula.operator == "+" else "mul"
                return functools.reduce(lambda a, b: self._emit(f"{name} i64 {a}, {b}"), operands)
        # LLVM's division rounds towards zero, and a formula's rounds down.
        truncated = self._emit(f"srem i64 {operands[0]}, {number}")
        is_negative = self._emit(f"icmp slt i64 {truncated}, 0")
        correction = self._emit(f"select i1 {is_negative}, i64 {number}, i64 0")
        remainder = self._emit(f"add i64 {truncated}, {correction}")
        if formula.operator == "%":
            return remainder
        return self._emit(f"sdiv exact i64 {self._emit(f'sub i64 {operands[0]}, {remainder}')}, {number}")

    def _emit(self, instruction: str) -> str:
        self.lines.append(f"%formula{len(self.lines)} = {instruction}")
        return f"%formula{len(self.lines) - 1}"
