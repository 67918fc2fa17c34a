"""The node that reads a literal table. Its values are part of the code, so it loads no tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ...runtime.dtypes import DType
from .expression import Expression, Operation


@dataclass(frozen=True)
class Literals:
    """A table's elements in row-major order. As bytes, a NaN equals itself and the two zeros differ."""

    shape: tuple[int, ...]
    dtype: DType
    content: bytes = field(repr=False)
    name: str = field(default="table", compare=False)

    @cached_property
    def array(self) -> Any:
        return np.frombuffer(self.content, self.dtype.numpy).reshape(self.shape)

    @cached_property
    def values(self) -> list[Any]:
        """The elements as Python numbers, in one flat list."""
        return [each.item() for each in self.array.flat]

    def at(self, indices: Sequence[Any]) -> Any:
        """The elements at arrays of indices, each clamped to its dimension."""
        places = zip(indices, self.shape, strict=True)
        clamped = (
            np.clip(np.asarray(at, np.float64), 0, extent - 1).astype(np.intp) for at, extent in places
        )
        return np.asarray(self.array[tuple(clamped)])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Lookup(Operation):
    """An element of a table. The operands are its indices, each of which is clamped to its dimension."""

    literals: Literals

    @staticmethod
    def of(literals: Literals, indices: Sequence[Expression]) -> Lookup:
        return Lookup("lookup", tuple(indices), literals.dtype, literals=literals)

    def with_operands(self, operands: tuple[Expression, ...]) -> Expression:
        return replace(self, operands=operands)
