"""Arithmetic on a kernel's run-time sizes, as its manifest stores it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal


@dataclass(frozen=True)
class Formula:
    """A number, the size at position `number`, a sum, a product, or an operand `//` or `%` a number."""

    operator: Literal["number", "size", "+", "*", "//", "%"]
    number: int = 0
    operands: tuple[Formula, ...] = ()

    def value(self, sizes: Sequence[Any]) -> Any:
        if self.operator == "size":
            return sizes[self.number]
        values = [operand.value(sizes) for operand in self.operands]
        match self.operator:
            case "+":
                return sum(values)
            case "*":
                return math.prod(values)
            case "//":
                return values[0] // self.number
            case "%":
                return values[0] % self.number
        return self.number

    @cached_property
    def sizes(self) -> frozenset[int]:
        """The positions of the sizes that it uses."""
        own = [self.number] if self.operator == "size" else []
        return frozenset(own).union(*(operand.sizes for operand in self.operands))

    def is_linear_in(self, size: int) -> bool:
        """Whether equal steps of one size, with the others fixed, give equal steps of the value."""
        using = [operand for operand in self.operands if size in operand.sizes]
        most = {"+": len(using), "*": 1}.get(self.operator, 0)
        return len(using) <= most and all(operand.is_linear_in(size) for operand in using)

    def text(self, names: Sequence[str]) -> str:
        if not self.operands:
            return names[self.number] if self.operator == "size" else str(self.number)
        if self.operator == "+":
            return (
                " + ".join(each.text(names) for each in self.operands)
                .replace("+ -1 * ", "- ")
                .replace("+ -", "- ")
            )
        parts = [f"({each.text(names)})" if each.operands else each.text(names) for each in self.operands]
        return " * ".join(parts) if self.operator == "*" else f"{parts[0]} {self.operator} {self.number}"


@dataclass(frozen=True)
class SizeRange:
    """One of a kernel's sizes, as `kf.size` declared it."""

    name: str
    least: int
    most: int
    usual: int


@dataclass(frozen=True)
class Requirement:
    """A formula that each call must keep at 0 or above, and the same in words, such as "n >= 1"."""

    formula: Formula
    text: str
