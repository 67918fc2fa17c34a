"""Recognising a kernel that multiplies activations by weights, and putting another sum in its place."""

from dataclasses import dataclass

from ..graph.rewriting import redefined
from ..graph.structure import divisions, is_product
from ..language.expression import Expression, Load, Operation, rewrite
from ..language.sizes import is_sized
from ..language.tensor import Tensor, define
from ..language.workload import Workload


@dataclass(frozen=True)
class Product:
    """A stage `sum(data[..., k] * weight[f, k])`, whose last axis is f. Either factor may be widened."""

    workload: Workload
    stage: Tensor
    data: Load
    weight: Load

    def replaced_by(self, total: Expression, name: str) -> Workload:
        """The kernel with this value, which is over its output's axes, in the place of the stage."""
        (output,) = self.workload.outputs

        def replaced(node: Expression) -> Expression:
            return total if isinstance(node, Load) and node.tensor is self.stage else node

        if output is self.stage:
            result = define(output.name, output.axes, total)
        else:
            result = redefined(output, lambda body: rewrite(body, replaced))
        return Workload(self.workload.inputs, [result], f"{self.workload.name}_{name}")


def find_product(workload: Workload) -> Product | None:
    """The product of a kernel that has nothing else but padding before it and an epilogue after it."""
    output, *more = workload.outputs
    sums = [each for each in workload.tensors if each.reduction]
    if more or len(sums) != 1 or not is_product(stage := sums[0]) or len(stage.expressions) > 1:
        return None
    # The rows are numbered in one axis, which is affine only if the outermost extent alone varies.
    if workload.updates or is_sized(
        *stage.shape[1:], *stage.shape[-1:], *(k.extent for k in stage.reduce_axes)
    ):
        return None
    own = tuple(axis.form for axis in output.axes)
    reads = [(each, load) for each in workload.tensors for load in each.loads if load.tensor is stage]
    if output.shape != stage.shape or any(each is not output or load.forms != own for each, load in reads):
        return None
    factors = [load for load in map(_widened_load, stage.expressions[0].operands) if load is not None]
    if len(factors) != 2 or not stage.axes:
        return None
    if any(load.conditional or None in load.forms or divisions(load.forms) for load in factors):
        return None
    (data, weight), (*rows, feature) = sorted(factors, key=lambda load: load.tensor.constant), stage.axes
    is_matrix = weight.tensor.constant and feature not in data.variables and weight.variables.isdisjoint(rows)
    return Product(workload, stage, data, weight) if is_matrix else None


def _widened_load(factor: Expression) -> Load | None:
    if (
        isinstance(factor, Operation)
        and factor.name == "cast"
        and factor.dtype.bits > factor.operands[0].dtype.bits
    ):
        factor = factor.operands[0]
    return factor if isinstance(factor, Load) else None
