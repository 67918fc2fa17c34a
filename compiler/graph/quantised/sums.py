"""Moving scales and zero points out of a sum of products.

    sum(s * (a - p) * t * (b - q))    ->    s * t * (sum(a * b) - p * sum(b) - q * (sum(a) - n * p))

The main sum then multiplies plain 8-bit integers, as dot-product instructions do. It is exact, and so is the
same on every processor. If only the weight is quantised, the sum converts each element as it reads it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ....runtime.dtypes import DType
from ...language.expression import Expression, load_at, variables
from ...language.functions import cast
from ...language.linear import Variable
from ...language.reductions import Reduction
from ...language.tensor import Tensor, define
from .parts import Quantised

#: More terms could overflow int32.
MOST_TERMS = 2**31 // 255**2

Factor = Quantised | Expression


@dataclass
class Sums:
    """Writes a sum over `terms`, along which no scale or zero point varies, as a function of `axes`."""

    axes: Sequence[Variable]
    terms: tuple[Variable, ...]
    #: The stages that it has made.
    stages: list[Tensor] = field(default_factory=list)

    def of_products(self, data: Factor, weight: Quantised) -> Expression:
        if not isinstance(data, Quantised):
            return self._sum("products", data * weight.centred) * weight.scale
        total = self._sum("products", _wide(data.integer) * _wide(weight.integer))
        if data.zero is not None:
            total = total - _wide(data.zero) * self._sum("column_sums", _wide(weight.integer))
        if weight.zero is not None:
            rows = self._sum("row_sums", _wide(data.integer))
            if data.zero is not None:
                rows = rows - _wide(data.zero) * math.prod(axis.extent for axis in self.terms)
            total = total - _wide(weight.zero) * rows
        return cast(total, DType.FLOAT32) * (data.scale * weight.scale)

    def _sum(self, name: str, term: Expression) -> Expression:
        axes = tuple(filter(variables(term).__contains__, self.axes))
        self.stages.append(define(name, axes, term, Reduction("sum", self.terms)))
        return load_at(self.stages[-1], [axis.form for axis in axes])


def _wide(value: Expression) -> Expression:
    return cast(value, DType.INT32)
