"""Merging the projections of one input that feed an attention, as q, k and v do, into one product.

    q[i, f] = sum(x[i, k] * wq[f, k]) + bq[f]      ->      merged[i, f] = sum(x[i, k] * w[f, k]) + b[f]
    v[i, f] = sum(x[i, k] * wv[f, k])                      v[i, f] = merged[i, f + 384]

That saves two steps, and the attention reads its operands where they lie.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....runtime.dtypes import DType
from ...language.expression import Expression, Load, Operation, load_at, variables
from ...language.functions import cast
from ...language.linear import Linear, Variable
from ...language.reductions import Reduction
from ...language.sizes import usual
from ...language.tensor import Tensor, define
from ...reference import evaluate_stage
from ..graph import Graph
from ..rewriting import Rewriter
from ..structure import is_heavy, is_product, weight_loads


@dataclass(frozen=True)
class _Projection:
    """Its features are its last axis. The result is the product itself, or that plus a bias.

    Half floats are widened for the product, and the result is then rounded back.
    """

    result: Tensor
    product: Tensor
    data: Load
    weight: Load
    bias: Expression | None

    @property
    def source(self) -> object:
        """Equal for projections of the same elements."""
        *rows, _ = self.product.axes
        numbered: dict[Any, int] = {
            axis: number for number, axis in enumerate((*rows, *self.product.reduce_axes))
        }
        forms = tuple(
            form
            and (form.constant, *((numbered.get(atom, atom), factor) for atom, factor in form.terms.items()))
            for form in self.data.forms
        )
        dtypes = self.weight.dtype, self.product.dtype, self.result.dtype
        return self.data.tensor, forms, tuple(axis.extent for axis in numbered), dtypes


def merge_projections(graph: Graph, most_rows: float) -> Graph:
    """Each epilogue must have the axes of its reduction."""
    groups: dict[object, list[_Projection]] = defaultdict(list)
    for stage in graph.stages:
        if math.prod(map(usual, stage.shape[:-1])) <= most_rows and (projection := _projection(graph, stage)):
            groups[projection.source].append(projection)
    group_of = {each.result: group for group in groups.values() if len(group) > 1 for each in group}
    rewriter = Rewriter(graph)
    slices: dict[Tensor, Tensor] = {}
    for old in graph.stages:
        if old in group_of and old not in slices:
            slices |= _merged(graph, rewriter, group_of[old])
        if old in slices:
            rewriter.inline(old, slices[old])
        else:
            rewriter.store(old, rewriter.updated(old))
    return rewriter.finish()


def _projection(graph: Graph, result: Tensor) -> _Projection | None:
    readers = graph.readers[result]
    feeds_attention = all(
        is_product(each) and is_heavy(each) and not weight_loads(graph, each) for each in readers
    )
    reads = [load for each in readers for load in each.loads if load.tensor is result]
    if (
        result in graph.results
        or not feeds_attention
        or any(load.conditional or None in load.forms for load in reads)
    ):
        return None
    product, bias = result, None
    if not (result.reduction or result.is_ordered):
        total = _before_cast(result.expressions[0])
        if isinstance(total, Operation) and total.name == "add":
            total, bias = sorted(total.operands, key=lambda each: _is_of(graph, each, result.axes[-1:]))
            if not _is_of(graph, bias, result.axes[-1:]):
                return None
        if not (isinstance(total, Load) and total.tensor.axes == result.axes):
            return None
        product = total.tensor
        if graph.readers[product] != [result] or total.forms != tuple(axis.form for axis in result.axes):
            return None
    if not (
        is_product(product) and product.axes and len(product.expressions) == len(product.reduce_axes) == 1
    ):
        return None
    factors, features = _factors(product), product.axes[-1]
    for data, weight in (factors, factors[::-1]):
        if isinstance(data, Load) and isinstance(weight, Load) and isinstance(features.extent, int):
            is_plain = None not in data.forms and not data.conditional and features not in data.variables
            if is_plain and _is_of(graph, weight, (features, *product.reduce_axes)):
                return _Projection(result, product, data, weight, bias)
    return None


def _before_cast(value: Expression) -> Expression:
    return value.operands[0] if isinstance(value, Operation) and value.name == "cast" else value


def _factors(product: Tensor) -> list[Expression]:
    return [_before_cast(each) for each in product.expressions[0].operands]


def _is_of(graph: Graph, value: Expression, axes: tuple[Variable, ...]) -> bool:
    """Whether the value is an element of a weight, along these axes alone."""
    load = _before_cast(value)
    return isinstance(load, Load) and load.tensor in graph.weights and variables(load) == set(axes)


def _merged(graph: Graph, rewriter: Rewriter, group: list[_Projection]) -> dict[Tensor, Tensor]:
    """For each projection, its slice of their merged product."""
    first = group[0].product
    (depth,), counts = first.reduce_axes, [each.product.shape[-1] for each in group]
    features = Variable(first.axes[-1].name, sum(counts))
    axes = (*first.axes[:-1], features)

    def joined(name: str, parts: list[Expression | None], dtype: DType, *, with_depth: bool) -> Load:
        arrays = []
        for each, part in zip(group, parts, strict=True):
            own = (each.product.axes[-1], *each.product.reduce_axes[: int(with_depth)])
            stage = Tensor(name, tuple(axis.extent for axis in own), dtype, False, own, part)
            arrays.append(
                np.zeros(stage.shape, dtype.numpy) if part is None else evaluate_stage(stage, graph.weights)
            )
        values = np.concatenate(arrays)
        weight = rewriter.add_weight(name, values, like=Tensor(name, values.shape, dtype))
        return load_at(weight, [features.form, *[depth.form] * with_depth])

    data = rewriter.updated(first).expressions[0].operands[_factors(first)[1] is group[0].data]
    weight = joined("projections", [each.weight for each in group], group[0].weight.dtype, with_depth=True)
    merged = define(first.name, axes, data * cast(weight, first.dtype), Reduction("sum", (depth,)))
    rewriter.credit(merged, *(each.product for each in group))
    if any(each.result is not each.product for each in group):
        total: Expression = load_at(merged, [axis.form for axis in axes])
        if any(each.bias is not None for each in group):
            total += joined("biases", [each.bias for each in group], first.dtype, with_depth=False)
        merged = define(group[0].result.name, axes, cast(total, group[0].result.dtype))
        rewriter.credit(merged, *(each.result for each in group))
    slices = {}
    for number, each in enumerate(group):
        *rows, own = (axis.form for axis in each.result.axes)
        element = load_at(merged, [*rows, own + Linear.of(sum(counts[:number]))])
        slices[each.result] = define(each.result.name, each.result.axes, element)
    return slices
