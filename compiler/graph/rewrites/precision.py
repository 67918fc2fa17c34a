"""Computing a float32 graph in half floats or in TF32, with float32 sums.

Only the operands of products, and some tensors between kernels, get 16 bits. Every stage still computes in
float32, and rounds once if it is one of those. This runs on the simplified graph, so scales and batch norms
have been folded into the weights before they are rounded.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ....runtime.dtypes import DType
from ....runtime.module.arguments import Array
from ...analysis.followers import find_follower, is_alike, opened
from ...language.expression import Constant, Expression, Load, Operation, load_at, loads, nodes, rewrite
from ...language.functions import cast
from ...language.linear import Variable
from ...language.operations import select
from ...language.sizes import usual
from ...language.tensor import Tensor, define
from ...language.tf32 import to_tf32
from ..graph import Graph, Precision
from ..rewriting import Rewriter, redefined
from ..structure import gathered, is_heavy, is_product, is_statistic
from .fusion import find_epilogues

# A shorter sum gains nothing, and may be exact arithmetic on coordinates or positions.
_FEWEST_TERMS = 8
# A rounded copy of an activation must be read this often to pay, which a decoder's cache is not.
_FEWEST_USES = 16
# A table with shorter rows is no embedding.
_SHORTEST_ROW = 16
# However large their operands are, these give small results, as they do for a masked score.
_BOUNDING = {"exp", "exp2", "sigmoid", "tanh", "erf", "sin", "cos"}


def reduce_precision(graph: Graph, *, has_tf32: bool) -> Graph:
    """TF32 saves nothing but on tensor cores, so without those the products stay as they are."""
    if graph.precision in (Precision.FLOAT16, Precision.BFLOAT16):
        return _in_halves(graph, DType(graph.precision.value))
    return _in_tf32(graph) if graph.precision is Precision.TF32 and has_tf32 else graph


def _is_long_product(stage: Tensor) -> bool:
    terms = math.prod(axis.capacity for axis in stage.reduce_axes)
    return is_product(stage) and is_heavy(stage) and stage.dtype is DType.FLOAT32 and terms >= _FEWEST_TERMS


def _with_factors(product: Tensor, factors: Sequence[Expression]) -> Tensor:
    term = product.expressions[0]
    return redefined(product, lambda part: term.with_operands(tuple(factors)) if part is term else part)


def _in_tf32(graph: Graph) -> Graph:
    """Attention stays in float32: a running softmax cannot round its exponentials as a definition would."""
    rewriter = Rewriter(graph)
    in_attention: set[Tensor] = set()
    for stage in filter(_is_long_product, graph.stages):
        if follower := find_follower(stage):
            in_attention |= {stage, *(load.tensor for load in loads(opened(follower.term)))}
    for old in graph.stages:
        new = stage = rewriter.updated(old)
        factors = stage.expressions[0].operands
        if (
            _is_long_product(old)
            and old not in in_attention
            and all(isinstance(each, Load) for each in factors)
        ):
            new = _with_factors(stage, [to_tf32(each) for each in factors])
        rewriter.store(old, new)
    return rewriter.finish()


def _in_halves(graph: Graph, half: DType) -> Graph:
    choice, rewriter = _Choice(graph, half), Rewriter(graph)
    copies: dict[Tensor, Tensor] = {}

    def rounded(load: Load) -> Expression:
        """The load from a copy of its tensor in half floats."""
        source = load.tensor
        if source not in copies:
            axes = source.axes or tuple(Variable(f"i{at}", each) for at, each in enumerate(source.shape))
            copy = define(
                f"{source.name}_{half}", axes, cast(load_at(source, [each.form for each in axes]), half)
            )
            if source in graph.weights:
                copy = rewriter.add_weight(source.name, graph.weights[source].astype(half.numpy), like=copy)
            copies[source] = copy
        return cast(Load(copies[source], load.operands), DType.FLOAT32)

    def from_tables(node: Expression) -> Expression:
        return rounded(node) if isinstance(node, Load) and node.tensor in choice.tables else node

    for old in graph.stages:
        new = stage = rewriter.updated(old)
        if operands := choice.operands.get(old):
            pairs = zip(old.expressions[0].operands, stage.expressions[0].operands, strict=True)
            # An operand that is stored in half floats is already a cast of its load.
            factors = [
                rounded(own) if was in operands and isinstance(own, Load) else own for was, own in pairs
            ]
            new = _with_factors(stage, factors)
        if not choice.tables.isdisjoint(new.sources):
            new = redefined(new, lambda part: rewrite(part, from_tables))
        rewriter.credit(new, stage)
        if old in choice.narrow:
            own = [axis.form for axis in new.axes]
            narrow = define(
                new.name,
                new.axes,
                _narrowed(load_at(new, own) if new.reduction else new.expressions[0], half),
            )
            rewriter.credit(narrow, stage)
            rewriter.inline(old, define(new.name, new.axes, cast(load_at(narrow, own), DType.FLOAT32)))
        else:
            rewriter.store(old, new)
    return rewriter.finish()


def _narrowed(value: Expression, half: DType) -> Expression:
    """The value in half floats. Padding, a reshape or a concatenation of half floats remains a plain copy."""
    match value:
        case Operation(name="cast", operands=(source,)) if source.dtype is half:
            return source
        case Operation(name="select", operands=(test, *sides)) if _copied(value):
            return select(test, *(_narrowed(side, half) for side in sides))
    return cast(value, half)


def _copied(value: Expression) -> list[Load]:
    """The loads among which an expression chooses. Nothing, if it also computes."""
    found, pending = [], [value]
    while pending:
        match pending.pop():
            case Operation(name="select", operands=(_, *sides)):
                pending += sides
            case Operation(name="cast", operands=(Load() as load,)) | (Load() as load):
                found.append(load)
            case Constant():
                pass
            case _:
                return []
    return found


def _passed_on(stage: Tensor) -> list[Tensor]:
    """The tensors that a stage only selects from, as padding or a max pool does. Rounding may come first."""
    selects = not stage.reduction or stage.reduction.kind == "max"
    return [load.tensor for load in _copied(stage.expressions[0])] if selects and not stage.is_ordered else []


class _Choice:
    """What is rounded."""

    def __init__(self, graph: Graph, half: DType) -> None:
        self._graph, self._half = graph, half
        self._huge = self._find_huge()
        #: For each product in half floats, the factors to round.
        self.operands = {stage: found for stage in graph.stages if (found := self._factors(stage))}
        wide = self._find_wide()
        for stage, factors in list(self.operands.items()):
            needs_copy = (each for each in factors if each.tensor in wide)
            if graph.weights.keys().isdisjoint(stage.sources) and any(
                _uses(stage, each) < _FEWEST_USES for each in needs_copy
            ):
                del self.operands[stage]
        #: The stages that are stored in half floats.
        self.narrow = self._find_narrow(self._find_wide())
        self.tables = {
            tensor
            for tensor in gathered(graph) & graph.weights.keys()
            if len(tensor.shape) > 1 and tensor.capacity[-1] >= _SHORTEST_ROW and self._can_round(tensor)
        }

    def _can_round(self, tensor: Tensor) -> bool:
        if tensor.dtype is not DType.FLOAT32 or tensor in self._huge:
            return False
        # Weights that would all be subnormal would lose most of their bits.
        least = float(self._half.finfo.smallest_normal)
        return tensor not in self._graph.weights or not 0 < _largest(self._graph.weights[tensor]) < least

    def _find_huge(self) -> set[Tensor]:
        """The tensors that may hold a constant which would round to infinity, as a mask often does."""
        graph, limit = self._graph, float(self._half.finfo.max)
        huge = {
            tensor
            for tensor, array in graph.weights.items()
            if tensor.dtype.is_float and _largest(array) > limit
        }
        for stage in graph.stages:
            found: set[int] = set()
            for node in nodes(*stage.expressions):
                match node:
                    case Constant():
                        is_huge = limit < abs(node.value) < math.inf
                    case Load():
                        is_huge = node.tensor in huge
                    case Operation(name=name) if name in _BOUNDING:
                        is_huge = False
                    case Operation(name="divide", operands=(dividend, _)):
                        is_huge = id(dividend) in found
                    case Operation(name="minimum" | "maximum"):
                        # Exporters write the largest float for a limit that is not given.
                        is_huge = any(id(each) in found for each in node.operands if not self._is_fixed(each))
                    case _:
                        is_huge = any(id(each) in found for each in node.operands)
                found |= {id(node)} if is_huge and node.dtype.is_float else set()
            huge |= {stage} if any(id(part) in found for part in stage.expressions) else set()
        return huge

    def _is_fixed(self, node: Expression) -> bool:
        return isinstance(node, Constant) or (isinstance(node, Load) and node.tensor in self._graph.weights)

    def _factors(self, stage: Tensor) -> set[Load]:
        """The factors to round. None, unless the product then multiplies half floats."""
        if not _is_long_product(stage):
            return set()
        factors: Iterator[Expression] = iter(stage.expressions[0].operands)
        if (follower := find_follower(stage)) and follower.kind == "softmax":
            # Attention's exponentials are never stored. Its schedule rounds them where that pays.
            factors = (each for each in factors if is_alike(each, follower.payload))
        found = set()
        for factor in factors:
            match factor:
                case Load() if self._can_round(factor.tensor) and factor.tensor not in self._graph.steps:
                    found.add(factor)
                case Operation(name="cast", operands=(Load() as load,)) if load.dtype is self._half:
                    pass
                case _:
                    return set()
        return found

    def _find_wide(self) -> set[Tensor]:
        """The tensors that must remain float32. A product reads a rounded copy of such a tensor."""
        graph = self._graph
        wide = {*graph.inputs, *graph.results, *gathered(graph), *graph.steps, *self._huge}
        for stage in reversed(graph.stages):
            # A maximum that alone reads its terms is a pool, and no softmax's.
            is_pool = [graph.readers[each] for each in _passed_on(stage)] == [[stage]]
            is_exact = (
                (is_statistic(stage) and not is_pool)
                or stage.is_ordered
                or stage in graph.steps
                or stage.dtype is not DType.FLOAT32
                or (is_product(stage) and stage not in self.operands)
            )
            if is_exact:
                wide.update(stage.sources)
            elif stage in wide:
                wide.update(_passed_on(stage))
            if stage.is_ordered or stage.dtype is not DType.FLOAT32:
                wide.add(stage)
        return wide

    def _find_narrow(self, wide: set[Tensor]) -> set[Tensor]:
        graph, epilogues = self._graph, find_epilogues(self._graph)
        allowed = set(graph.stages) - wide - set(epilogues.values())
        narrow = {factor.tensor for factors in self.operands.values() for factor in factors} & allowed
        for stage in reversed(graph.stages):
            narrow |= allowed.intersection(_passed_on(stage) if stage in narrow else ())
        for stage in filter(allowed.__contains__, graph.stages):
            product = epilogues.get(stage, stage)
            # With another activation in it, it may be a residual stream, which grows from layer to layer.
            is_result = product in self.operands and (
                product is stage or all(each is product or each in graph.weights for each in stage.sources)
            )
            if is_result or ((sources := _passed_on(stage)) and narrow.issuperset(sources)):
                narrow.add(stage)
        return narrow


def _uses(product: Tensor, factor: Load) -> int:
    """How many of a product's results need each element of a factor, in a usual call."""
    return math.prod(usual(axis.extent) for axis in product.axes if axis not in factor.variables)


def _largest(array: Array) -> float:
    """The largest finite magnitude."""
    sizes = np.abs(array)
    return float(sizes.max(initial=0, where=np.isfinite(sizes)))
