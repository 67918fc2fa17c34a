"""The cycles that a stage takes when all its data is in the first-level cache.

The core is a generic wide one: two arithmetic operations, two loads and a store each cycle.
"""

import math
from collections import Counter

from .....compiler.analysis.accesses import TRANSPOSED_COLUMNS, AccessKind
from .....compiler.analysis.vectors import SERIES, has_cheap_masks, is_multiply_add, vector_lanes
from .....compiler.intrinsics import available_for
from .....compiler.language.expression import (
    Expression,
    Index,
    Load,
    NonNegative,
    Operation,
    loads,
    nodes,
    variables,
)
from .....compiler.language.linear import Linear, Variable
from .....compiler.language.lookups import Lookup
from .....compiler.language.ordered.nodes import Scan, Scatter, Sort
from .....compiler.stages.stage import LoopKind
from .....runtime.targets.target import Target
from .nests import BufferAccess, Nest

_LATENCY = 4
_ISSUE_WIDTH = 5
_LOOP_EXIT = 8
# How much longer a polynomial such as exp's takes when no independent vector hides its latency.
_LONE_CHAIN = 0.45
# In units of one multiply-add. Functions that are not listed call the C library, lane by lane.
_WEIGHTS = {
    **dict.fromkeys(("add", "subtract", "negative", "abs", "and", "or", "xor", "not", "copysign"), 0.6),
    **dict.fromkeys(("multiply", "less", "less_equal", "equal", "not_equal", "select", "cast"), 1.0),
    **dict.fromkeys(("shift_left", "shift_right", "floor", "ceil", "trunc", "nearbyint"), 1.0),
    **dict.fromkeys(("minimum", "maximum", "popcount", "clz"), 2.0),
    **dict.fromkeys(("divide", "sqrt", "rsqrt", "floordiv", "floormod", "truncdiv", "truncmod"), 8.0),
    **SERIES,
    "reinterpret": 0.0,
    # Merging one term into a joint reduction.
    "argmax": 9.0,
    "argmin": 9.0,
    "moments": 16.0,
    "softmax": 26.0,
}
_LIBRARY_CALL = 50.0
# The operations that make and test a key or a place; and a sort's cycles to keep a key, and to merge it once.
_KEY_OPERATIONS, _KEEPING, _MERGING = 6, 10, 4


class _Block:
    """The straight-line code inside the innermost serial loop."""

    def __init__(self, nest: Nest, target: Target) -> None:
        self.nest, self.lanes = nest, vector_lanes(target, nest.store.tensor.dtype)
        self.has_masks = has_cheap_masks(target)
        #: How many times the code is repeated for each unrolled, vectorised or tensorized loop.
        self.copies: dict[Variable, int] = {}
        #: The variables of the vector loop, of a dot product's terms, and of the loop around the vector one.
        self.vector: Variable | None = None
        self.group: Variable | None = None
        self.unrolled: Variable | None = None
        for variable, mark in reversed(nest.loops):
            if not mark.is_written_out:
                break
            self.copies[variable] = variable.extent
            if mark is LoopKind.VECTORIZED:
                self.vector, self.copies[variable] = variable, -(-variable.extent // self.lanes)
            elif mark is LoopKind.TENSORIZED and self._has_dot_product(variable, target):
                self.group, self.copies[variable] = variable, 1
            elif self.vector and len(self.copies) == 2:
                self.unrolled = variable
        self.width = min(self.lanes, self.vector.extent) if self.vector else 1
        spatial = nest.tile - nest.reductions
        self.accumulators = self.count(spatial | {self.vector} if self.vector else spatial)
        self.spare = target.vector_registers - self.accumulators * bool(nest.tile)
        self.arithmetic = self.loads = self.stores = 0.0

    def _has_dot_product(self, variable: Variable, target: Target) -> bool:
        return any(dot.group == variable.extent for dot in available_for(target, self.nest.placement.body))

    def count(self, variables: frozenset[Variable]) -> int:
        return math.prod(copies for variable, copies in self.copies.items() if variable in variables)

    def distinct(self, access: BufferAccess) -> int:
        """How many loads the block makes. Loops with equal strides, as in a window, repeat addresses.

        Those are loaded once only if they fit in the registers that the accumulators leave free.
        """
        if access.gathered:
            return self.count(frozenset(self.copies))
        spans: Counter[float] = Counter()
        for variable, copies in self.copies.items():
            if stride := access.strides.get(variable):
                spans[stride * (self.lanes if variable is self.vector else 1)] += copies - 1
        addresses = math.prod(span + 1 for span in spans.values())
        return (
            addresses
            if addresses <= 2 * self.spare
            else self.count(frozenset(filter(access.strides.get, self.copies)))
        )

    def load(self, access: BufferAccess, count: float, masked: bool = False) -> None:
        """Count vector loads. `masked` ones go lane by lane unless they are contiguous."""
        kind = access.kind(self.vector, self.unrolled)
        if self.group and self.group in access.strides:
            # A dot product takes an operand in one load only if each lane's terms are packed side by side.
            packed = (
                not masked
                and access.stride(self.group) == 1
                and access.stride(self.vector) in (0, self.group.extent)
            )
            kind = AccessKind.BROADCAST if packed else AccessKind.IRREGULAR
            count *= 1 if packed else self.group.extent
            self.arithmetic += count * (access.tensor.dtype.bytes * self.group.extent < 4)
        match kind:
            case AccessKind.BROADCAST:
                self.loads += count
            case AccessKind.CONTIGUOUS:
                self.loads += count * self._crossing(access)
            case AccessKind.TRANSPOSING:
                self.loads += count * self.width / TRANSPOSED_COLUMNS
                self.arithmetic += count * 3
            case _:
                pieces = self.width if masked else self._pieces(access, kind)
                self.loads += count * pieces
                self.arithmetic += count * pieces * 1.2

    def store(self, access: BufferAccess, count: float) -> None:
        if access.kind(self.vector) in (AccessKind.BROADCAST, AccessKind.CONTIGUOUS):
            self.stores += count * self._crossing(access) ** 2 * self.width.bit_count()
        else:
            self.stores += count * self.width
            self.arithmetic += count * self.width

    def _pieces(self, access: BufferAccess, kind: AccessKind) -> int:
        """About how many loads are shuffled together into a vector whose lanes are not neighbours."""
        if access.gathered or self.vector is None:
            return self.width
        stride = abs(access.stride(self.vector) or 0)
        if kind is AccessKind.STRIDED and 2 * stride <= self.width:
            return stride
        moving = access.offset.part(lambda atom: self.vector in atom.variables)
        if moving.variables != {self.vector}:
            return self.width
        places = {moving.evaluate({self.vector: lane}) // self.width for lane in range(self.width)}
        return len(places) if 2 * len(places) <= self.width else self.width

    def _crossing(self, access: BufferAccess) -> float:
        """An unaligned vector sometimes straddles two cache lines, and then counts twice."""
        others = access.offset.part(lambda atom: atom is not self.vector)
        aligned = math.gcd(others.step, access.offset.constant, self.lanes) == self.lanes
        return 1.0 if aligned or self.vector is None else 1 + self.width * access.tensor.dtype.bytes / 64

    def compute(self, term: Expression, skip: Expression | None) -> None:
        depends: dict[int, frozenset[Variable]] = {}
        seen = set()
        for node in nodes(term):
            own = node.form.variables if isinstance(node, Index | NonNegative) else frozenset()
            depends[id(node)] = own.union(*(depends[id(operand)] for operand in node.operands))
            if isinstance(node, Load):
                access = self.nest.loads[id(node)]
                if (access.tensor, access.offset) not in seen:
                    seen.add((access.tensor, access.offset))
                    self.load(
                        access,
                        self.distinct(access),
                        node.conditional and bool(self.group or not self.has_masks),
                    )
            elif isinstance(node, Lookup):
                # In straight-line code it is a constant. Otherwise each lane may load its own element.
                is_known = depends[id(node)] <= self.copies.keys() and not list(loads(node))
                lanes = self.width if self.vector in depends[id(node)] and not is_known else 1
                self.loads += lanes * self.count(depends[id(node)])
                self.arithmetic += 1.2 * (lanes - 1) * self.count(depends[id(node)])
            elif isinstance(node, Operation) and node is not skip and not self.group:
                if node.dtype.is_float or node.name not in ("and", "or", "not"):
                    calls = self.width if self.vector in depends[id(node)] else 1
                    self.arithmetic += _WEIGHTS.get(node.name, _LIBRARY_CALL * calls) * self.count(
                        depends[id(node)]
                    )
            elif isinstance(node, NonNegative) and self.vector and node.form.stride(self.vector) is None:
                # A division of the lane's number alone is a constant vector. Any other is done lane by lane.
                by_lane = node.form.part(lambda atom: self.vector in atom.variables)
                self.arithmetic += (1 if by_lane.variables == {self.vector} else 3 * self.width) * self.count(
                    own
                )

    def cycles(self, latency: float = 0) -> float:
        issued = (self.arithmetic + self.loads + self.stores + 2) / _ISSUE_WIDTH
        limits = sorted((self.arithmetic / 2, self.loads / 2, self.stores, issued, latency))
        # A second resource that is nearly saturated slows the bottleneck further.
        return limits[-1] * (1 + 0.12 * (limits[-2] / limits[-1]) ** 4)


def cycles(nest: Nest, target: Target) -> float:
    """For one computation of the stage's region."""
    placement, block = nest.placement, _Block(nest, target)
    reduction, term = placement.stage.op.reduction, placement.body
    serial = [variable for variable, _ in nest.loops if variable not in block.copies]
    steps = math.prod(variable.extent for variable in serial)
    exits: float = _LOOP_EXIT * math.prod(variable.extent for variable in serial[:-1]) * bool(serial)
    guards = placement.spatial_guards + placement.reduction_guards
    share = math.prod(_useful_share(guard, block) for guard in guards)
    if isinstance(placement.stage.op.body, Scan | Scatter | Sort):
        return share * (steps * _ordered_step(nest, block) + exits) + _ordered_rest(nest, block)
    term = term.operands[0] if placement.stage.op.is_ordered else term
    if reduction is None:
        block.compute(term, None)
        block.store(nest.store, vectors := block.count(frozenset(block.copies)))
        if any(isinstance(node, Operation) and node.name in SERIES for node in nodes(term)):
            block.arithmetic *= 1 + _LONE_CHAIN / min(vectors, 4)
        return share * (steps * block.cycles() + exits)

    fused = is_multiply_add(reduction.combiner, term)
    block.compute(term, term if fused else None)
    updates = block.count(frozenset(block.copies))
    block.arithmetic += updates * (1 if fused or block.group else _WEIGHTS[reduction.combiner])
    spatial, accumulators = nest.tile - nest.reductions, block.accumulators
    if block.spare < 2 or any(variable in spatial for variable in serial):
        block.loads += updates
        block.stores += updates
    # Each accumulator is a dependency chain. The extra cycle penalises a tile that only just hides it.
    inner = block.cycles((_LATENCY + 1 if term.dtype.is_float else 1) * updates / accumulators)

    finish = _Block(nest, target)
    results = block.count(spatial) * math.prod(variable.extent for variable in serial if variable in spatial)
    if block.vector in nest.reductions:
        finish.arithmetic += accumulators + results * 4 * math.log2(block.width)
        # Nothing hides the latency of the last horizontal reduction.
        exits += 4 * _LATENCY * math.log2(block.width)
    finish.store(nest.store, results)
    if any(variable in nest.reductions for variable in serial if variable not in nest.tile):
        finish.unrolled = finish.group = None
        finish.load(nest.store, results)
    tiles = math.prod(variable.extent for variable in serial if variable not in nest.tile)
    return share * (steps * inner + tiles * (finish.cycles() + 2 * _LATENCY) + exits)


def _ordered_step(nest: Nest, block: _Block) -> float:
    """The cycles for one block of the terms of a scan, a scatter or a sort."""
    stage, body = nest.placement.stage, nest.placement.body
    block.compute(body, body)
    vectors = block.count(frozenset(block.copies))
    is_along = block.vector is None or block.vector in map(nest.placement.variables.get, stage.ordered_loops)
    if isinstance(stage.op.body, Sort):
        block.arithmetic += _KEY_OPERATIONS * vectors
        return block.cycles()
    if isinstance(stage.op.body, Scan):
        block.arithmetic += vectors * (1 + 2 * math.log2(block.width) * is_along)
        block.store(nest.store, vectors)
        return block.cycles(_LATENCY * vectors * is_along)
    places = [body.operands[1 + each] for each in stage.op.body.dimensions(stage.op.axes)]  # type: ignore[union-attr]
    updates = vectors * (block.width if is_along or block.vector in variables(*places) else 1)
    block.arithmetic += 2 * updates + _KEY_OPERATIONS * vectors * is_along
    block.loads += updates
    block.stores += updates
    return block.cycles()


def _ordered_rest(nest: Nest, block: _Block) -> float:
    """The cycles that a scatter takes for its init, or a sort for merging the terms that pass its bar."""
    stage, elements = nest.placement.stage, math.prod(nest.placement.region)
    if not isinstance(stage.op.body, Sort):
        return elements / block.lanes if stage.op.reduction else 0
    wanted, terms = stage.op.body.rank.high + 1, stage.roots[-1].extent
    kept = min(terms, 2 * wanted * (1 + math.log(terms / wanted)))
    return elements / wanted * kept * (_KEEPING + _MERGING * math.log2(min(terms, 4 * wanted)))


def _useful_share(guard: Linear, block: _Block) -> float:
    """The share of the blocks that a tail's guard lets run. A partial block is cheaper, but not by much."""
    inside = guard.part(lambda atom: atom.variables <= block.copies.keys())
    size, total, kept = inside.high - inside.low + 1, guard.high - guard.low + 1, guard.high + 1
    whole, rest = divmod(max(kept, 0), size)
    if block.vector in inside.variables:
        rest = -(-rest // block.lanes) * block.lanes
    edge = max(rest / size, 0.65) if rest else 0
    return min(1.0, (whole + edge) * size / total)
