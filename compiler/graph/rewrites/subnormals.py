"""Keeping subnormal numbers out of a softmax.

A score that lies about 100 below its row's maximum has a subnormal exponential, and x86 takes a microcode
assist for each multiplication that meets one. Swin masks its scores with just that, -100.
"""

from ...language.expression import Expression, Load, Operation, nodes, rewrite
from ...language.functions import exp
from ...language.softmax_exp import flushed
from ..graph import Graph
from ..rewriting import Rewriter, redefined


def flush_subnormal_weights(graph: Graph) -> Graph:
    """Make `exp(x - max(x))` zero where it would be subnormal. The largest in the same row is 1."""
    rewriter = Rewriter(graph)
    for old in graph.stages:
        new = stage = rewriter.updated(old)
        if any(map(_is_softmax_weight, nodes(*stage.expressions))):
            new = redefined(stage, lambda part: rewrite(part, _flushed))
        rewriter.store(old, new)
    return rewriter.finish()


def _is_softmax_weight(node: Expression) -> bool:
    match node:
        case Operation(name="exp", operands=(Operation(name="subtract", operands=(_, Load() as peak)),)):
            reduction = peak.tensor.reduction
            return node.dtype.bits >= 32 and reduction is not None and reduction.kind == "max"
    return False


def _flushed(node: Expression) -> Expression:
    return exp(flushed(node.operands[0])) if _is_softmax_weight(node) else node
