"""Packing: copying a reduction's operands into the order in which its register tile reads them."""

import math
from collections.abc import Sequence

from .....compiler.intrinsics import OTHER_SIGN, are_small, available, available_for, sum_factors
from .....compiler.language.expression import Expression, Load, Operation, nodes
from .....compiler.language.linear import Variable
from .....compiler.language.magnitudes import magnitude
from .....compiler.language.sizes import usual
from .....compiler.language.tensor import Tensor
from .....compiler.stages.layout import LayoutAxis
from .....compiler.stages.stage import Loop, LoopKind
from .....runtime.dtypes import DType
from ...extents import bytes_of, length
from .plan import CpuPlan
from .tiles import Tile, is_read_once_by_rows, uses_of_element

_LINE_BYTES = 64
# Rows this far apart, or a multiple of it, compete for the same few cache sets.
_CONFLICT_BYTES = 1024
_SMALLEST_STREAMED = 128 << 10  # bytes


def match_signs(plan: CpuPlan, tensor: Tensor) -> None:
    """Shift an operand between int8 and uint8, if a wider dot-product instruction then applies."""
    op = plan.definition(tensor)
    factors, own = sum_factors(op), available_for(plan.target, op.body)

    def group(dtype: DType, other: Expression) -> int:
        small = are_small(int(max(map(abs, dtype.limits))), magnitude(other))
        return max((dot.group for dot in available(plan.target, dtype, other.dtype, small=small)), default=1)

    gaining = {
        op.sources.index(factor.tensor): factor.tensor
        for factor, other in zip(factors, reversed(factors), strict=True)
        if isinstance(factor, Load)
        and factor.dtype in OTHER_SIGN
        and group(OTHER_SIGN[factor.dtype], other) > max((dot.group for dot in own), default=1)
    }
    # The correction sums the other operand, which costs nothing if that is the constant one.
    numbers = sorted(gaining, key=lambda number: gaining[number] in plan.constants)
    if (
        choice := plan.choose(tensor, "rebias", [*(f"operand{number}" for number in numbers), "none"])
    ) != "none":
        copy, bias = plan.schedule.rebias(op.sources[int(choice.removeprefix("operand"))], tensor)
        plan.add_stage(copy, tensor, "rebiased")
        plan.add_stage(bias, tensor, "bias")
        plan.conversions.add(copy)


def pack_operands(plan: CpuPlan, tensor: Tensor, tile: Tile) -> None:
    """Read each operand in place ("none"), or from a copy.

    The copy is in the tile's order ("panels"), in its own order but converted ("copy"), or has a cache line
    of padding after each row ("padded").
    """
    op = plan.definition(tensor)
    for number, source in enumerate(op.sources):
        first, *others = (load for load in op.loads if load.tensor is source)
        used = first.variables
        simple = not any(
            load.conditional or None in load.forms or load.forms != first.forms for load in (first, *others)
        )
        if not simple or used.isdisjoint(op.reduce_axes) or plan.schedule.stage(source).location == "inlined":
            continue
        # A weight stays as narrow as it was stored. The tile widens each vector once, for all its rows.
        dtype = first.dtype if source in plan.constants else _working_dtype(op, first, tile)
        settled = _settled_layout(plan, source) if plan.is_tuned(tensor) else None
        styles = (
            _styles(plan, op, first, tile, dtype) if settled is None else ["panels" if settled else "none"]
        )
        style = plan.choose(tensor, f"operand{number}", styles)
        if style == "none":
            continue
        if style == "panels":
            copy = plan.schedule.reindex(source, tensor, dtype=str(dtype))
            plan.schedule.set_layout(copy, settled or _panel_layout(op, _axes_of_copy(op, first), tile))
        else:
            copy = plan.schedule.cache_read(source, tensor, dtype=str(dtype))
            plan.schedule.pad_storage(copy, -1, extra=_LINE_BYTES // dtype.bytes * (style == "padded"))
        plan.add_stage(copy, tensor, f"operand{number}")
        plan.copies.add(copy)


def settled_panel(plan: CpuPlan, op: Tensor, columns: Sequence[Variable]) -> int | None:
    """The width of the panels along these axes, if a constant operand must be packed in given ones."""
    for load in op.loads:
        axes = _axes_of_copy(op, load)
        for entry in _settled_layout(plan, load.tensor) or ():
            if not isinstance(entry, int) and axes[entry[0] : entry[0] + 1] == list(columns):
                return entry[1]
    return None


def _settled_layout(plan: CpuPlan, source: Tensor) -> list[LayoutAxis] | None:
    """The layout that a constant's copy must have; empty if it is to be read in place, and None if free."""
    if plan.packing is None or source not in plan.constants:
        return None
    layout = plan.packing.layouts.get(plan.schedule.stage(source).name)
    return list(layout.axes) if layout else []


def _axes_of_copy(op: Tensor, load: Load) -> list[Variable]:
    """The reader's axes, in the order in which `reindex` gives them to its copy."""
    return [axis for axis in op.reduce_axes + op.axes if axis in load.variables]


def prefetch_operands(plan: CpuPlan, tensor: Tensor, steps: Loop) -> None:
    """Offer to prefetch packed weights, and any other operand too large for the second-level cache."""
    for number, source in enumerate(plan.definition(tensor).sources):
        stays, size = source.body is None or source in plan.constants, bytes_of(source)
        if source in plan.constants and source in plan.copies and size >= _SMALLEST_STREAMED:
            # In a model they come from main memory, since the other layers' have passed through the cache.
            if plan.choose(tensor, f"operand{number}.stream", [True, False], estimated=False):
                plan.schedule.stream(source, steps)
        elif stays and size > plan.target.l2_bytes:
            distances = [0, 4, 16, *[steps.extent] * (steps.extent <= 256)]
            if distance := plan.choose(tensor, f"operand{number}.ahead", distances):
                plan.schedule.prefetch(source, steps, distance)


def single_use_constant(plan: CpuPlan, op: Tensor, tile: Tile) -> Tensor | None:
    """The constant operand of which one tile makes all the uses, as in a matrix-vector product.

    Such a product is bound by memory, since a model's weights do not stay in the cache.
    """
    if len(tile.column_axes) != 1:
        return None
    most_uses = tile.rows if tile.column_axes[0] in op.axes else 1
    for load in op.loads:
        is_matrix = {tile.depth, *tile.column_axes} <= load.variables and None not in load.forms
        is_large = bytes_of(load.tensor) > plan.target.l2_bytes // 8
        if (
            load.tensor in plan.constants
            and is_matrix
            and is_large
            and uses_of_element(op, load) <= most_uses
        ):
            return load.tensor
    return None


def prefetch_panels(plan: CpuPlan, tensor: Tensor, weights: Tensor, steps: Loop) -> None:
    """Prefetch a little way down each of the panels that the tile reads."""
    stage = plan.schedule.stage(tensor)
    inside = stage.loops[stage.loops.index(steps) + 1 :]
    terms = math.prod(
        loop.extent for loop in inside if loop.is_reduction and stage.mark(loop) is LoopKind.UNROLLED
    )
    if inside[-1].is_reduction:
        terms *= -(-inside[-1].extent // plan.lanes(tensor.dtype))
    if vectors := plan.choose(tensor, "lookahead", [16, 8, 32, 0], estimated=False):
        plan.schedule.prefetch(weights, steps, -(-vectors // terms))


def _styles(plan: CpuPlan, op: Tensor, load: Load, tile: Tile, dtype: DType) -> list[str]:
    used = load.variables
    in_columns = not used.isdisjoint(tile.column_axes)
    if load.tensor in plan.constants:
        return ["panels", "none"]
    if all(axis in used for axis in op.axes if length(axis) > 1):
        # No element is reused, except within a sliding window, so a copy cannot pay for itself.
        return ["none"]
    plain = all(form and len(form.terms) <= 1 and form.step <= 1 for form in load.forms)
    styles = ["panels", "none"] if in_columns and (plain or len(tile.column_axes) > 1) else ["none", "panels"]
    if is_read_once_by_rows(op, load, tile):
        styles = ["none", "panels"]
    if dtype is not load.dtype:
        styles.insert(1 if in_columns else 0, "copy")
    if not in_columns and usual(load.tensor.shape[-1]) * dtype.bytes % _CONFLICT_BYTES == 0:
        styles.append("padded")
    return styles


def _working_dtype(op: Tensor, load: Load, tile: Tile) -> DType:
    """The dtype in which the tile consumes an operand, so that the copy can convert it once."""
    if tile.dot and (factors := sum_factors(op)):
        ordered = factors if tile.dot.takes(factors[0].dtype, factors[1].dtype) else factors[::-1]
        for factor, name in zip(ordered, tile.dot.operands, strict=True):
            if isinstance(factor, Load) and factor.tensor is load.tensor:
                return DType(name)
    widened = any(
        isinstance(node, Operation)
        and node.name == "cast"
        and node.operands[0] is load
        and node.dtype is DType.FLOAT32
        for node in nodes(op.expressions[0])
    )
    return DType.FLOAT32 if widened and load.dtype.is_float and load.dtype.bytes < 4 else load.dtype


def _panel_layout(op: Tensor, axes: list[Variable], tile: Tile) -> list[LayoutAxis]:
    """The layout of a packed panel: spatial axes, reduction axes, then the operand's side of one tile."""
    side, size = (
        (tile.column_axes, tile.panel) if set(axes) & set(tile.column_axes) else (tile.row_axes, tile.rows)
    )
    side = tuple(axis for axis in side if axis in axes and axis in op.axes)
    # A fused pair is stored whole, so that it is contiguous across its two axes.
    pair = side if len(side) == 2 else ()
    ordered = [axis for axis in op.axes + op.reduce_axes if axis in axes and axis not in pair] + list(pair)
    layout: list[LayoutAxis] = [axes.index(axis) for axis in ordered]
    if len(side) == 1:
        layout.append((axes.index(side[0]), size))
    if tile.dot and tile.depth in axes:
        layout.append((axes.index(tile.depth), tile.dot.group))
    return layout
