"""Scaling each block of a sum once, where the weights have a scale for each block of terms.

    sum(a[b, k] * (w[b, k] * s[b]), axis=[b, k])    ->    sum(sum(a[b, k] * w[b, k], axis=k) * s[b], axis=b)

It is done to a kernel once that is cut out, so that the graph's passes see one product like any other.
"""

from ...language.expression import loads, variables
from ...language.reductions import Reduction
from ...language.tensor import Tensor, define
from ...language.workload import Workload
from ..rewriting import rebuilt
from ..structure import is_product
from .parts import Quantised, as_quantised
from .sums import Sums


def sum_by_blocks(workload: Workload) -> Workload:
    return rebuilt(workload, lambda stage: _by_blocks(stage) or stage)


def _by_blocks(stage: Tensor) -> Tensor | None:
    if not is_product(stage) or len(stage.expressions) > 1 or len(stage.reduce_axes) < 2:
        return None
    given, factor = stage.expressions[0].operands
    if (weight := as_quantised(factor)) is None or not all(each.tensor.constant for each in loads(factor)):
        return None
    data = as_quantised(given) or given
    varying = variables(*weight.parameters, *(data.parameters if isinstance(data, Quantised) else ()))
    blocks = tuple(axis for axis in stage.reduce_axes if axis in varying)
    terms = tuple(axis for axis in stage.reduce_axes if axis not in varying)
    if len(blocks) != 1:
        return None
    value = Sums(stage.axes + blocks, terms).of_products(data, weight)
    return define(stage.name, stage.axes, value, Reduction("sum", blocks))
