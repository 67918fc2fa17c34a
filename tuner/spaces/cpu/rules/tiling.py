"""Reductions: a register tile inside cache blocks, as in a BLAS, with any epilogue fused block by block.

The tile's two sides are its rows, which are unrolled, and its columns, which are vectorised. The depth is the
longest reduction axis. In a matmul these are i, j and k. Before, for `kf.ops.matmul(192, 512, 1024)`:

    for i in range(192):
        for j in range(512):
            for k in range(1024):
                C[i, j] = sum(A[i, k] * B[k, j], axis=[k])

After, on AVX2, with the first option of each decision. On the right are each loop's role, which names it as
an attach point, and the decision that shapes it.

    for j_outer in range(4):                                # columns_block   columns = 128
      for k_outer in range(4):                              # depth_block     depth = 256
        compute B_reindexed: float32[256, 128]              #                 operand1 = "panels"
        for i_outer in range(2):                            # rows_block      rows = 96
          for j_inner_outer in range(8):                    # columns_tile
            for i_inner_outer in range(16):                 # rows_tile
              for k_inner_outer in range(64):
                for k_inner_inner in unrolled(4):           #                 unroll = 4
                  for i_inner_inner in unrolled(6):         # the register    tile = (6, 2): 6 rows,
                    for j_inner_inner in vectorized(16):    # tile            by 2 vectors of 8
                      C[...] = sum(A[...] * B_reindexed[...], ...)

Three more decisions order the loops. `blocks` says which side's blocks are outermost ("columns"), `depth_at`
whether the depth's blocks lie "between" the two sides' or inside both, and `tiles` whether the loops over
tiles are in the same order as the blocks ("alike"). Batch axes, which belong to neither side, go outermost.
packing.py adds the copy of B, and attaching.py places it.
"""

import math
from dataclasses import dataclass, replace

from .....compiler import limits
from .....compiler.language.expression import Operation, nodes
from .....compiler.language.linear import Variable
from .....compiler.language.sizes import is_sized
from .....compiler.language.tensor import Tensor
from .....compiler.stages.joint import Joint
from .....compiler.stages.stage import Loop
from ...extents import bytes_of, iterations, length
from ...long_sums import LONGEST_RUN, find_cut, is_longer_sum
from .elementwise import finish_vectors, order, split_for_vectors
from .packing import (
    match_signs,
    pack_operands,
    prefetch_operands,
    prefetch_panels,
    settled_panel,
    single_use_constant,
)
from .plan import CpuPlan, OuterLoop
from .tiles import (
    Tile,
    axis_groups,
    axis_options,
    block_sizes,
    dot_axis,
    dot_product,
    group_size,
    is_read_once_by_rows,
    size_options,
)

_MOST_UNROLLED = 400  # multiply-adds
# The rows of a matrix that are read side by side: few enough for the hardware prefetcher to follow them all.
_STREAMED_ROWS = 8


@dataclass(frozen=True)
class _Side:
    """The rows or the columns of a tile. Axes are given by position."""

    role: str
    #: One axis, or a pair that is fused.
    axes: tuple[int, ...]
    #: The register tile's extent along them.
    size: int
    #: The axis that is split into cache blocks of `block`. Where the tile runs along an image's width, this
    #: is the height, so that a block is some whole lines.
    lead: int
    block: int


def schedule_reduction(plan: CpuPlan, tensor: Tensor, epilogue: Tensor | None) -> None:
    """Tile a reduction. `epilogue` is the elementwise stage that alone reads it, if there is one."""
    schedule = plan.schedule
    if epilogue:
        _inherit_pins(plan, epilogue, tensor)
    match_signs(plan, tensor)
    tile = _choose_tile(plan, tensor)
    sides = _choose_sides(plan, tensor, tile)
    # Vectors along any axis but the last, such as a convolution's channels, want a blocked (NCHWc) layout.
    last = [axis for axis in tensor.axes if plan.is_wide(axis)][-1:]
    blocked = any(axis in tensor.axes for axis in tile.column_axes) and tile.column_axes[-1] not in last
    if blocked and not epilogue and plan.choose(tensor, "staged", [False, True]):
        # Accumulate in a buffer with that layout. The copy out of it then serves as the epilogue.
        epilogue, tensor = tensor, schedule.cache_write(tensor)
        plan.add_stage(tensor, epilogue, "local")
        _inherit_pins(plan, epilogue, tensor)
        renamed = dict(zip(epilogue.axes, tensor.axes, strict=True))
        rows, columns = (tuple(renamed[axis] for axis in axes) for axes in (tile.row_axes, tile.column_axes))
        tile = replace(tile, row_axes=rows, column_axes=columns)
        # The reduction keeps its label, so that its decisions have the same names either way.
        plan.labels[tensor] = plan.labels[epilogue]
        plan.labels[epilogue] += ".copy"
    if epilogue:
        _schedule_epilogue(plan, epilogue, tensor, sides, tile.column_axes[-1] if blocked else None)
    steps = _schedule_tiles(plan, tensor, tile, sides, fused=epilogue is not None)
    pack_operands(plan, tensor, tile)
    if steps and (weights := single_use_constant(plan, plan.definition(tensor), tile)):
        prefetch_panels(plan, tensor, weights, steps)
    elif steps:
        prefetch_operands(plan, tensor, steps)


def _inherit_pins(plan: CpuPlan, epilogue: Tensor, tensor: Tensor) -> None:
    """A reduction that is computed inside its epilogue is pinned along the same axes."""
    plan.pinned.update(
        own for own, axis in zip(tensor.axes, epilogue.axes, strict=True) if axis in plan.pinned
    )


def _choose_tile(plan: CpuPlan, tensor: Tensor) -> Tile:
    op, lanes = plan.definition(tensor), plan.lanes(tensor.dtype)
    axes = op.axes + op.reduce_axes
    options = axis_options(op, plan.pinned, lanes)
    if tensor in plan.partials:
        # The last axis numbers rfactor's parts, which run in parallel, so it stays outside the tile.
        shares = len(op.axes) - 1 - isinstance(op.body, Joint)
        options = [
            (columns, rows * (shares not in rows)) for columns, rows in options if shares not in columns
        ]
    if any(_has_wide_weights(plan, op, [axes[at] for at in columns]) for columns, _ in options):
        # Vectors along a run-time size would be nearly empty in a short call. They would also leave the
        # weights in panels of a few rows, which no schedule for such a call could read in whole vectors.
        options = [each for each in options if not is_sized(*(axes[at].extent for at in each[0]))]
    if plan.is_tuned(tensor):
        # Weights that are already packed in panels are read along those.
        options = [
            each for each in options if settled_panel(plan, op, [axes[at] for at in each[0]])
        ] or options
    columns, rows = (
        tuple(axes[position] for position in each)
        for each in plan.choose(tensor, "axes", options or [((), ())], major=True)
    )
    depth = max(op.reduce_axes, key=length)
    dot = None
    if (
        columns
        and columns[-1] in op.axes
        and (dot := dot_product(op, plan.target, grouped := dot_axis(op, plan.constants)))
    ):
        depth = grouped
    height, width = iterations(rows), iterations(columns)
    height = group_size(op, rows) or height
    registers = plan.target.vector_registers - (0 if dot else _temporaries(op))
    sizes = size_options(height, width, lanes, max(registers, 8))
    panel = settled_panel(plan, op, columns) if plan.is_tuned(tensor) else None
    if columns and columns[-1] in op.reduce_axes:
        sizes = [size for size in sizes if size[1] * lanes <= limits.REDUCTION_LANES]
    if plan.target.architecture == "aarch64":
        # Arm has no broadcast from memory, and LLVM loads several rows' terms ahead of their use.
        ahead = 8 if dot else 4
        sizes = [
            size for size in sizes if (size[0] + 1) * size[1] + min(size[0], ahead) <= registers
        ] or sizes
    if panel:
        # A tile takes whole panels, or an equal part of one.
        sizes = [
            size for size in sizes if math.gcd(size[1] * lanes, panel) in (size[1] * lanes, panel)
        ] or sizes
        if height == 1 and single_use_constant(plan, op, Tile(rows, columns, 1, panel, depth, dot, panel)):
            # One row is bound by memory. Each whole panel is a stream, and a part of one would skip lines.
            counts = (
                count for count in (8, 4, 3, 2, 1) if count * panel <= min(width, registers * lanes // 2)
            )
            sizes = [(1, max(next(counts, 1) * panel // lanes, 1))]
    row_count, vectors = plan.choose(tensor, "tile", sizes)
    tile = Tile(rows, columns, row_count, vectors * lanes, depth, dot, panel or vectors * lanes)
    if not panel and single_use_constant(plan, op, tile) and columns[0] in op.axes:
        # A core reads memory faster along several streams than along one, so each vector gets a panel.
        tile = replace(tile, panel=plan.choose(tensor, "panel", [lanes, tile.columns]))
    return tile


def _has_wide_weights(plan: CpuPlan, op: Tensor, columns: list[Variable]) -> bool:
    """Whether a constant operand fills whole vectors along these axes of the result."""
    weighted = {axis for load in op.loads if load.tensor in plan.constants for axis in load.variables}
    is_fixed = not is_sized(*(axis.extent for axis in columns))
    return (
        is_fixed and set(columns) <= weighted & set(op.axes) and iterations(columns) >= plan.lanes(op.dtype)
    )


def _temporaries(op: Tensor) -> int:
    """The registers to reserve for the intermediate values of a term that has several operations."""
    if isinstance(op.body, Joint):
        return 24  # Each result is several values, and merging them takes many more.
    steps = sum(isinstance(node, Operation) and node.name != "cast" for node in nodes(op.expressions[0]))
    return min(2 * max(steps - 1, 0), 6)


def _choose_sides(plan: CpuPlan, tensor: Tensor, tile: Tile) -> list[_Side]:
    op, sides = plan.definition(tensor), []
    taken = [op.axes.index(axis) for axis in tile.row_axes + tile.column_axes if axis in op.axes]
    for role, axes, size in (("columns", tile.column_axes, tile.columns), ("rows", tile.row_axes, tile.rows)):
        if not axes or axes[-1] not in op.axes:
            continue
        positions = tuple(map(op.axes.index, axes))
        run = next(run for run in axis_groups(op, plan.pinned) if positions[-1] in run)
        lead = run[-2] if len(run) > 1 and run[-2] not in taken and positions[0] == run[-1] else positions[0]
        extent = length(op.axes[lead])
        if role == "rows" and (group := group_size(op, axes)):
            # A tile that reached into two groups would load its other operand again for each row.
            options = (group, *(() if group % size else block_sizes(extent, group, near=128)))
        elif role == "columns" and _streams_matrix(plan, op, tile):
            fitting = plan.target.l1_bytes // (2 * tile.rows * op.dtype.bytes)
            options = block_sizes(extent, size, near=max(1, min(fitting, extent // plan.threads)))
        elif lead == positions[-1]:
            options = block_sizes(extent, size, near=128)
        else:
            options = block_sizes(extent, 1, near=max(1, 256 // length(axes[-1])))
        sides.append(_Side(role, positions, size, lead, plan.choose(tensor, role, options)))
    outermost = ["rows", "columns"] if group_size(op, tile.row_axes) else ["columns", "rows"]
    if len(sides) == 2 and plan.choose(tensor, "blocks", outermost) == "rows":
        sides.reverse()
    return sides


def _streams_matrix(plan: CpuPlan, op: Tensor, tile: Tile) -> bool:
    """Whether to take a few whole rows of an operand at a time. A constant is packed to that effect."""
    return any(
        load.tensor not in plan.constants
        and bytes_of(load.tensor) > plan.target.l2_bytes // 2
        and is_read_once_by_rows(op, load, tile)
        for load in op.loads
    )


def _split_blocks(plan: CpuPlan, tensor: Tensor, sides: list[_Side], loops: list[Loop]) -> list[OuterLoop]:
    """Returns the batch loops and those over cache blocks, and leaves the blocks' own in `loops`."""
    axes, inside = tensor.axes, {position for side in sides for position in (side.lead, *side.axes)}
    outer = [
        (f"batch{position}", loops[position], axis)
        for position, axis in enumerate(axes)
        if position not in inside and plan.is_wide(axis)
    ]
    for side in sides:
        blocks, loops[side.lead] = plan.schedule.split(loops[side.lead], side.block)
        outer.append((f"{side.role}_block", blocks, axes[side.lead]))
    return outer


def _choose_parallel(plan: CpuPlan, tensor: Tensor, outer: list[OuterLoop], most: int) -> int:
    """How many outer loops to fuse and run in parallel: by default, the fewest that occupy the threads."""
    if not plan.needs_parallel_loop(tensor):
        return 0
    counts = range(1, most + 1)
    enough = [
        count
        for count in counts
        if math.prod(plan.length(loop) for _, loop, _ in outer[:count]) >= plan.threads
    ]
    return plan.choose(tensor, "parallel", [*enough, *reversed(counts), 0])


def _schedule_epilogue(
    plan: CpuPlan, epilogue: Tensor, tensor: Tensor, sides: list[_Side], along: Variable | None
) -> None:
    """Give the epilogue the loops over blocks, and compute the reduction at the innermost of them."""
    schedule = plan.schedule
    loops = list(schedule.loops(epilogue))
    outer = _split_blocks(plan, epilogue, sides, loops)
    inside = sorted({position for side in sides for position in (side.lead, *side.axes)})
    walk = [(loops[position], epilogue.axes[position]) for position in inside if loops[position].extent > 1]
    if along:
        # The reduction stores its vectorised axis last, and the epilogue transposes that in registers.
        column = tensor.axes.index(along)
        schedule.set_layout(tensor, [*(each for each in range(len(loops)) if each != column), column])
        along = epilogue.axes[column]
    order(plan, epilogue, [loop for _, loop, _ in outer] + [loop for loop, _ in walk])
    rest, inner = split_for_vectors(plan, epilogue, walk, along)
    order(plan, epilogue, [loop for _, loop, _ in outer] + [loop for loop, _ in rest] + inner)
    finish_vectors(plan, inner)
    plan.finish_outer_loops(epilogue, outer, _choose_parallel(plan, epilogue, outer, len(outer)))
    plan.attach_points[tensor] = list(plan.attach_points[epilogue])
    schedule.compute_at(tensor, schedule.stage(epilogue).loops[-len(rest) - len(inner) - 1])
    for axis, driver in zip(tensor.axes, epilogue.axes, strict=True):
        plan.indexed_by[axis] = plan.indexed_by.get(driver, frozenset()) | {driver}


def _schedule_tiles(
    plan: CpuPlan, tensor: Tensor, tile: Tile, sides: list[_Side], *, fused: bool
) -> Loop | None:
    """Make the nest that the module's docstring shows. If `fused`, the epilogue has the sides' blocks.

    Returns the innermost serial reduction loop, along which operands may be prefetched, if there is one.
    """
    schedule, op = plan.schedule, plan.definition(tensor)
    loops = list(schedule.loops(tensor))
    outer = [] if fused else _split_blocks(plan, tensor, sides, loops)

    # Split each side's block into register tiles.
    tiles: list[tuple[str, Loop, tuple[Variable, ...]]] = []
    inner: dict[str, Loop] = {}
    swapped = len(sides) == 2 and plan.choose(tensor, "tiles", ["alike", "swapped"]) == "swapped"
    for side in reversed(sides) if swapped else sides:
        loop, axes = loops[side.axes[-1]], tuple(op.axes[position] for position in side.axes)
        if len(side.axes) == 2:
            order(plan, tensor, [loops[side.lead], loop])
            loop = schedule.fuse(loops[side.lead], loop)
        elif side.lead != side.axes[0]:
            tiles.append((f"{side.role}_line", loops[side.lead], (op.axes[side.lead],)))
        steps, inner[side.role] = schedule.split(loop, side.size)
        tiles.append((f"{side.role}_tile", steps, axes))

    # Split off the terms that one instruction takes: a vector of them, or a dot product's group.
    reductions = dict(zip(op.reduce_axes, loops[len(op.axes) :], strict=True))
    if tile.column_axes and "columns" not in inner:
        along = tile.column_axes[0]
        reductions[along], inner["columns"] = schedule.split(reductions[along], tile.columns)
    group: list[Loop] = []
    if tile.dot:
        reductions[tile.depth], *group = schedule.split(reductions[tile.depth], tile.dot.group)

    # Block the depth, and unroll the innermost steps.
    depth_blocks = _split_depth(plan, tensor, tile, reductions) if sides else []
    between = False
    if depth_blocks and len(sides) == 2 and not fused:
        between = plan.choose(tensor, "depth_at", ["between", "inside"]) == "between"
    runs, terms = _split_runs(plan, tensor, [loop for loop in reductions.values() if loop.extent > 1])
    serial, unrolled = _unroll(plan, tensor, tile, terms)
    serial = runs + serial

    # Order the loops: blocks, tiles, the reduction's steps, and the register tile.
    position = len(outer) - between
    outer[position:position] = [("depth_block", loop, tile.depth) for loop in depth_blocks]
    unrolled += [inner["rows"]] if "rows" in inner else []
    if tile.panel < tile.columns:
        panels, inner["columns"] = schedule.split(inner["columns"], tile.panel)
        unrolled.append(panels)
    vector = [inner["columns"]] if "columns" in inner else []
    order(plan, tensor, [loop for _, loop, _ in (*outer, *tiles)] + serial + unrolled + group + vector)
    finish_vectors(plan, unrolled + vector if vector else [])
    if runs:
        schedule.accumulate_at(runs[-1])
    for loop in group:
        schedule.tensorize(loop)
    plan.finish_outer_loops(tensor, outer, _choose_parallel(plan, tensor, outer, position))
    for role, loop, axes in tiles:
        plan.add_attach_point(tensor, role, loop, axes)

    # Each block of the depth reloads the accumulators, and stalls if they have left the cache.
    distant = not fused and bytes_of(tensor) > plan.target.l2_bytes
    if depth_blocks and tiles and serial and plan.choose(tensor, "prefetch", [distant, not distant]):
        schedule.prefetch(
            tensor, schedule.stage(tensor).loops[-len(serial + unrolled + group + vector) - 1], 0
        )
    return serial[-1] if serial and vector else None


def _split_depth(plan: CpuPlan, tensor: Tensor, tile: Tile, reductions: dict[Variable, Loop]) -> list[Loop]:
    """Returns the loop over the depth's blocks, if any, and leaves the inner part in `reductions`."""
    loop = reductions[tile.depth]
    if (extent := plan.length(loop)) < 16 or tile.depth in tile.column_axes:
        return []
    # By default, a tile's operands over one block fill most of the first-level cache.
    window = math.prod(map(plan.length, reductions.values())) // extent
    steps = plan.target.l1_bytes * 3 // (4 * window * (tile.rows + tile.columns) * tensor.dtype.bytes)
    if _streams_matrix(plan, plan.definition(tensor), tile):
        steps = _STREAMED_ROWS
    elif single_use_constant(plan, plan.definition(tensor), tile):
        steps = extent  # Blocks would only cut the streams short.
    sizes = block_sizes(extent, 4, near=max(steps, 1))
    if is_longer_sum(plan.definition(tensor), LONGEST_RUN):
        # The blocks' totals are added up in a row too.
        sizes = tuple(size for size in sizes if size * LONGEST_RUN >= loop.extent) or (extent,)
    size = plan.choose(tensor, "depth", sizes)
    if size >= extent:
        return []
    blocks, reductions[tile.depth] = plan.schedule.split(loop, size)
    return [blocks]


def _split_runs(plan: CpuPlan, tensor: Tensor, loops: list[Loop]) -> tuple[list[Loop], list[Loop]]:
    """Cut a long sum into runs that each start from zero. Returns the loops over runs, and within one."""
    cut = find_cut([loop.extent for loop in loops], LONGEST_RUN)
    if cut is None or not is_longer_sum(plan.definition(tensor), LONGEST_RUN):
        return [], loops
    position, factor = cut
    runs, terms = plan.schedule.split(loops[position], factor)
    return [*loops[:position], runs], [terms, *loops[position + 1 :]]


def _unroll(plan: CpuPlan, tensor: Tensor, tile: Tile, loops: list[Loop]) -> tuple[list[Loop], list[Loop]]:
    """Unroll some steps of the innermost reduction loops. Returns the serial loops and the unrolled ones."""
    if not loops or not tile.column_axes:
        return loops, []
    most = _MOST_UNROLLED // (tile.rows * tile.columns // plan.lanes(tensor.dtype))
    whole = [math.prod(loop.extent for loop in loops[start:]) for start in range(len(loops))]
    partial = [factor for factor in (4, 2, 8) if loops[-1].extent > 8 and loops[-1].extent % factor == 0]
    if any(is_sized(axis.extent) for axis in plan.definition(tensor).reduce_axes):
        # Each unrolled step would have to test for the end of the sum, or need a copy of the tile for a tail.
        return loops, []
    windows = [steps for steps in whole if steps <= min(most, 49)] if loops[-1].extent <= 8 else []
    steps = plan.choose(tensor, "unroll", [*windows, *(factor for factor in partial if factor <= most), 1])
    if steps in windows:
        return loops[: whole.index(steps)], loops[whole.index(steps) :]
    if steps == 1:
        return loops, []
    outer, inner = plan.schedule.split(loops[-1], steps)
    return [*loops[:-1], outer], [inner]
