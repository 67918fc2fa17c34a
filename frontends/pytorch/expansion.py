"""A node of a graph as calls of the operators that have a lowering.

Any other operator is run on fake tensors through PyTorch's own decomposition of it, and what that calls is
recorded. The graph itself stays as it was, so what must run in PyTorch still runs as one operator there.
"""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from . import operators as operators
from .registry import OPERATORS
from .sizes import SYMBOLIC

# A decomposition may call its own operator: with simpler arguments, or else without end.
_DEEPEST_RECURSION = 4
# What scaled_dot_product_attention becomes on a GPU. PyTorch has no decomposition of these.
_GPU_ATTENTION = {
    f"aten._scaled_dot_product_{each}_attention.default" for each in ("flash", "efficient", "cudnn")
}


@dataclass(frozen=True)
class Step:
    """One call of an operator. Its tensors are fake, and are told apart by identity."""

    operator: OpOverload
    positional: Sequence[Any]
    named: Mapping[str, Any]
    result: Any


@dataclass(frozen=True)
class Expansion:
    steps: Sequence[Step]
    #: The node's value, among the steps' results or the node's own arguments.
    result: Any

    @property
    def is_lowered(self) -> bool:
        return all(str(each.operator) in OPERATORS for each in self.steps)


def example(node: Node) -> Any:
    """What tracing saw: a fake tensor, a symbolic number, a list of these, or None."""
    return node.meta.get("val")


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def is_item(node: Node) -> bool:
    """Whether the node takes one result of an operator that has several."""
    return node.target is operator.getitem


def is_arithmetic(node: Node) -> bool:
    """Whether the node works out a number from sizes. Its example has the formula, which is enough."""
    value = example(node)
    return isinstance(value, (*SYMBOLIC, int, float)) and not has_free_unbacked_symbols(value)


def expand(node: Node) -> Expansion:
    """Steps that have no lowering remain, and are refused when they are lowered."""
    target = node.target
    assert isinstance(target, OpOverload)
    positional, named = map_arg(node.args, example), map_arg(node.kwargs, example)
    # A graph's lists are frozen, and some decompositions write to theirs.
    positional = [list(each) if isinstance(each, list) else each for each in positional]
    whole = Expansion([Step(target, positional, named, example(node))], example(node))
    if str(target) in _GPU_ATTENTION:
        return _plain_attention(whole.steps[0]) or whole
    entry = OPERATORS.get(str(target))
    if entry and not (entry.first_result_only and any(item.args[1] and item.users for item in node.users)):
        return whole
    mode = detect_fake_mode([*tensors_in((positional, named, example(node)))])
    if mode is None or target._schema.is_mutable:
        return whole
    recorder = _Recorder()
    try:
        with mode, torch.no_grad(), torch._C._DisableAutocast():
            result = recorder.decomposed(target, positional, named)
    # A decomposition is arbitrary Python, which may need a tensor's values or reject a rare argument.
    except Exception:
        return whole
    return whole if result is NotImplemented else Expansion(recorder.steps, result)


def _plain_attention(step: Step) -> Expansion | None:
    """Only the first result is given. The others are for the gradient."""
    names = (each.name for each in step.operator._schema.arguments)
    given = dict(zip(names, step.positional, strict=False)) | dict(step.named)
    query, key, is_causal = given["query"], given["key"], given.get("is_causal", False)
    # Flash attention aligns a causal mask with the last key, and the others with the first.
    if (
        is_causal
        and "flash" in str(step.operator)
        and not statically_known_true(query.shape[-2] == key.shape[-2])
    ):
        return None
    operands = query, key, given["value"], given.get("attn_bias"), given.get("dropout_p", 0.0), is_causal
    first, *others = step.result
    plain = Step(
        torch.ops.aten.scaled_dot_product_attention.default, operands, {"scale": given.get("scale")}, first
    )
    return Expansion([plain], [first, *[None] * len(others)])


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self._open: list[OpOverload] = []

    def decomposed(self, target: OpOverload, positional: Sequence[Any], named: Mapping[str, Any]) -> Any:
        if self._open.count(target) >= _DEEPEST_RECURSION or target.namespace == "prim":
            return NotImplemented
        # A composite operator's own definition goes first. The table's entry may be written for the Python
        # function of that name, as is that of nll_loss, which misreads the operator's `reduction`.
        definition = target.decompose if target._can_decompose() else decomposition_table.get(target)
        if definition is None:
            return NotImplemented
        self._open.append(target)
        try:
            with self:
                return definition(*positional, **named)
        finally:
            self._open.pop()

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        named = kwargs or {}
        if (pure := self._without_write(func, args)) is not None:
            # From here on, the tensor that would have been written stands for the new value.
            with self:
                value = pure(*args, **named)
            self.steps.append(Step(torch.ops.aten.copy.default, (args[0], value), {}, args[0]))
            return args[0]
        is_whole = str(func) in OPERATORS or func._schema.is_mutable
        if not is_whole and (result := self.decomposed(func, args, named)) is not NotImplemented:
            return result
        result = func(*args, **named)
        # The rest are questions about a tensor, such as its device.
        if tensors_in(result) or is_whole:
            self.steps.append(Step(func, args, named, result))
        return result

    def _without_write(self, target: OpOverload, args: Sequence[Any]) -> OpOverload | None:
        """For `add_` and the like, `add`; if what it writes is a temporary whose memory nothing shares."""
        name, _, overload = target.__name__.partition(".")
        if not (target._schema.is_mutable and name.endswith("_")) or torch.Tag.inplace_view in target.tags:
            return None
        sharing = [
            (step, each)
            for step in self.steps
            for each in tensors_in(step.result)
            if torch._C._is_alias_of(each, args[0])
        ]
        if not sharing or any(each is not args[0] or step.operator.is_view for step, each in sharing):
            return None
        return getattr(getattr(torch.ops.aten, name[:-1], None), overload, None)
