"""A part of a workload as a workload of its own, and carrying decisions between the two."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

from ...compiler.language.expression import Expression, Load, rewrite
from ...compiler.language.tensor import Tensor
from ...compiler.language.workload import Workload
from ..spaces.plan import relabel
from .points import Decisions


@dataclass(frozen=True)
class Piece:
    workload: Workload
    #: For each of its tensors' labels, that of the same tensor in the whole workload.
    labels: Mapping[str, str]

    def to_whole(self, decisions: Decisions) -> dict[Any, Any]:
        return relabel(decisions, self.labels)

    def from_whole(self, decisions: Decisions) -> dict[Any, Any]:
        return relabel(decisions, {whole: own for own, whole in self.labels.items()})


def cut_out(output: Tensor, stored: Set[Tensor], positions: Mapping[Tensor, int]) -> Piece:
    """The stages that compute `output` from the `stored` tensors, which become inputs.

    `positions` are those of the whole workload's tensors.
    """
    found, pending = {output}, [output]
    while pending:
        unseen = set(pending.pop().sources) - found
        found |= unseen
        pending += unseen - stored
    copies: dict[Tensor, Tensor] = {}
    for tensor in sorted(found, key=positions.__getitem__):
        name = f"tensor{len(copies)}"
        if tensor.body is None or (tensor in stored and tensor is not output):
            copies[tensor] = Tensor(name, tensor.shape, tensor.dtype, tensor.constant)
        else:
            body, *init = _reading(copies, tensor.expressions)
            reduction = tensor.reduction and replace(tensor.reduction, init=init[0] if init else None)
            copies[tensor] = replace(tensor, name=name, body=body, reduction=reduction)
    workload = Workload([copy for copy in copies.values() if copy.body is None], [copies[output]])
    originals = {copy: tensor for tensor, copy in copies.items()}
    return Piece(
        workload, {str(own): str(positions[originals[copy]]) for own, copy in enumerate(workload.tensors)}
    )


def _reading(copies: Mapping[Tensor, Tensor], expressions: Sequence[Expression]) -> list[Expression]:
    def redirect(node: Expression) -> Expression:
        return replace(node, tensor=copies[node.tensor]) if isinstance(node, Load) else node

    return [rewrite(expression, redirect) for expression in expressions]
