"""Products of half floats, TF32 or 8-bit integers: as a matrix product, on the tensor cores or with dp4a.

Whatever the shapes and layouts, the main loop is the same. It copies 16 bytes at a time into shared memory
with cp.async, and reads them with ldmatrix. An operand that does not lie so is packed by an earlier launch,
and a constant only once.
"""

import math

from ....compiler.analysis.constants import constant_tensors
from ....compiler.analysis.matrices import MatrixProduct, find_matrix_product, without_padding
from ....compiler.backends.cuda.codegen.operands import AMPERE, ROW_BYTES, has_tensor_cores
from ....compiler.language.expression import Expression, Load, loads, substitute
from ....compiler.language.linear import Linear, Variable, row_major
from ....compiler.language.sizes import is_sized
from ....compiler.language.tensor import Tensor
from ....compiler.schedule.internals import stages_of
from ....compiler.stages.stage import Loop
from ..extents import iterations, length
from .elements import schedule_elements
from .plan import GpuPlan, is_multiple, power_of_two_from, up_to
from .tiles import Tile, bind_tiles, fills_gpu, unroll_and_vectorize

# A warp's lanes cover 8 rows and 8 columns of each mma.
_FEWEST = 8
# Under 32 x 32, a warp's tile keeps shared memory busier with ldmatrix than the tensor cores with mma.
_WARP_SIDES = (64, 32)
_MOST_WARPS = 8
# The most sums of a thread that warps combine in straight-line code, and so in registers.
_MOST_COMBINED = 32


def find_matrices(plan: GpuPlan, tensor: Tensor) -> MatrixProduct | None:
    """The stage as a matrix product, if this GPU has instructions for it and it has the size for them."""
    found = find_matrix_product(plan.definition(tensor))
    if found is None or not has_tensor_cores(plan.target, found.left.dtype):
        return None
    fewest = min(iterations(found.rows), iterations(found.columns))
    return found if fewest >= _FEWEST or (found.left.dtype.is_integer and fewest >= _FEWEST // 2) else None


def schedule_matrices(plan: GpuPlan, root: Tensor, source: Tensor, found: MatrixProduct) -> bool:
    """`source` is the reduction, and the root may be its epilogue. False if it is to use plain arithmetic."""
    schedule, dtype, op = plan.schedule, found.left.dtype, plan.definition(source)
    is_large = min(iterations(found.rows), iterations(found.columns)) >= _FEWEST
    mma = is_large and plan.choose(source, "mma", (True, False), major=True)
    if not mma and dtype.is_float:
        return False
    rows, columns = (_fragment_tiles if mma else _dot_product_tiles)(plan, source, found)
    run, axes = ROW_BYTES // dtype.bytes, _inner_axes(found)
    position = plan.choose(source, "inner", [op.reduce_axes.index(axis) for axis in axes])
    step, terms = (2 * run if mma else run), _padded_terms(found, op.reduce_axes[position])
    depths = (8 * run, 4 * run, 16 * run, 2 * run) if mma else (2 * run, 4 * run, run)
    depth = plan.choose(source, "depth", up_to(depths, max(power_of_two_from(terms), step)))
    # Warps may also share the terms. That fills a multiprocessor from a small tile, with no second launch.
    most = min(_MOST_WARPS // (rows.warps * columns.warps), terms // (2 * depth))
    most *= mma and rows.elements * columns.elements <= _MOST_COMBINED
    slices = plan.choose(
        source, "slices", up_to((1, 2, 4) if fills_gpu(plan, source, 64) else (2, 1, 4), most)
    )

    loop = plan.loops(source)[1][position]
    product, *operands = schedule.flatten_product(loop, (rows.size, columns.size, slices * depth))
    if source is not root:
        schedule.compute_inline(source)
        plan.done.add(source)
    if is_fused := _tiles_divide_groups(found, rows, columns):
        batch, row, column = _flatten_loops(plan, root, op, found)
        blocks, elements = bind_tiles(plan, [*batch, row, column], {row: rows, column: columns}, [])
        unroll_and_vectorize(plan, elements)
        plan.attach(product, plan.bind(blocks, "blockIdx.x"))
    else:
        schedule_elements(plan, root, None)
        plan.done.add(product)

    *batch, row, column, k = schedule.loops(product)
    outer, inner = schedule.split(k, slices * depth)
    share, inner = schedule.split(inner, depth)
    steps, inner = schedule.split(inner, step)
    tiles = {row: rows, column: columns}
    blocks, elements = bind_tiles(plan, [*batch, row, column], tiles, [share, outer, steps, inner])
    if not is_fused:
        plan.bind(blocks, "blockIdx.x")
    schedule.bind(share, "threadIdx.z")
    schedule.unroll(steps)
    unroll_and_vectorize(plan, elements)
    schedule.tensorize(inner)

    counts = (3, 2, 4, 1) if plan.target.capability >= AMPERE else (1, 2)
    fitting = plan.target.shared_bytes // ((rows.size + columns.size) * (slices * depth + run) * dtype.bytes)
    buffers = plan.choose(source, "buffers", sorted(counts, key=lambda count: count > fitting))
    for number, (matrix, copy) in enumerate(zip(operands[:2], operands[2:], strict=True)):
        plan.add_stage(copy, source, f"packed{number}")
        _fetch(plan, matrix, copy, outer, may_transpose=mma and dtype.bytes == 2)
        if buffers > 1:
            schedule.double_buffer(matrix, buffers=buffers)
    return True


def _tiles_divide_groups(found: MatrixProduct, rows: Tile, columns: Tile) -> bool:
    """If not, a tile's tail has the indices of the next group, and the epilogue needs a launch of its own."""
    members = {member for _, member in found.groups.values()}
    sides = (found.rows, rows), (found.columns, columns)
    return all(members.isdisjoint(axes) or iterations(axes) % tile.size == 0 for axes, tile in sides)


def _fragment_tiles(plan: GpuPlan, source: Tensor, found: MatrixProduct) -> tuple[Tile, Tile]:
    def choose(what: str, extent: int, lanes: int, run: int, most_warps: int) -> Tile:
        room = power_of_two_from(extent)
        sides = sorted((side for side in _WARP_SIDES if side <= room), reverse=is_large) or [room]
        elements = plan.choose(source, f"{what}_elements", [side // lanes for side in sides])
        warps = up_to(counts, min(room // (lanes * elements), most_warps))
        return Tile(plan.choose(source, f"{what}_warps", warps), lanes, elements, run)

    is_large, counts = fills_gpu(plan, source, 128), (2, 1, 4) if fills_gpu(plan, source, 64) else (1, 2, 4)
    rows = choose("row", iterations(found.rows), 8, 1, _MOST_WARPS)
    return rows, choose("column", iterations(found.columns), 4, 2, _MOST_WARPS // rows.warps)


def _dot_product_tiles(plan: GpuPlan, source: Tensor, found: MatrixProduct) -> tuple[Tile, Tile]:
    """Neighbouring lanes take neighbouring rows of a shared tile, which start in different banks."""

    def choose(what: str, extent: int, lanes: int, warps: tuple[int, ...]) -> Tile:
        room = power_of_two_from(extent) // lanes
        elements = plan.choose(source, f"{what}_elements", up_to((8, 4, 2, 1), room))
        return Tile(plan.choose(source, f"{what}_warps", up_to(warps, room // elements)), lanes, elements, 1)

    rows = choose("row", iterations(found.rows), 4, (4, 2, 1))
    return rows, choose("column", iterations(found.columns), 8, (2, 1, 4))


def _padded_terms(found: MatrixProduct, inner: Variable) -> int:
    run = ROW_BYTES // found.left.dtype.bytes
    return iterations(found.terms) // length(inner) * -(-length(inner) // run) * run


def _inner_axes(found: MatrixProduct) -> list[Variable]:
    """The reduction axes along which the terms may run first, best first.

    The best needs few zeros to fill its vectors, is not a window's, and is contiguous in the operands.
    """
    reads = list(loads(found.left, found.right))

    def cost(axis: Variable) -> tuple[int, ...]:
        windows = sum(
            len(form.terms) > 1 for load in reads for form in load.forms if form and axis in form.terms
        )
        return _padded_terms(found, axis), windows, -sum(load.forms[-1] == axis.form for load in reads)

    # An axis with a run-time extent stays outermost.
    axes = found.terms[len(found.terms) > 1 and is_sized(found.terms[0].extent) :]
    ranked = sorted(axes, key=cost)
    return [axis for axis in ranked if _padded_terms(found, axis) <= 3 * _padded_terms(found, ranked[0]) // 2]


def _flatten_loops(
    plan: GpuPlan, root: Tensor, op: Tensor, found: MatrixProduct
) -> tuple[list[Loop], Loop, Loop]:
    """Give the root the product's loops: those of its batch, one for its rows, and one for its columns."""
    schedule = plan.schedule
    loops = dict(zip(op.axes, schedule.loops(root), strict=True))
    for axis, parts in found.groups.items():
        loops |= zip(parts, schedule.split(loops.pop(axis), parts[1].extent), strict=True)
    rows, columns = ([loops.pop(axis) for axis in axes] for axes in (found.rows, found.columns))
    schedule.reorder(*loops.values(), *rows, *columns)
    return list(loops.values()), plan.fuse(rows), plan.fuse(columns)


def _fetch(plan: GpuPlan, matrix: Tensor, copy: Tensor, loop: Loop, *, may_transpose: bool) -> None:
    """Stage a matrix in shared memory: straight from its operand if that lies in vectors, or else packed."""
    schedule, op, run = plan.schedule, plan.definition(matrix), ROW_BYTES // matrix.dtype.bytes
    *batch, row, k = schedule.loops(matrix)
    element, conditions = _through_copies(plan, op.expressions[0], copy)
    is_along, is_across = (_lies_in_vectors(element, conditions, axis, run) for axis in op.axes[:-3:-1])
    if is_along or (is_across and may_transpose):
        schedule.compute_inline(copy)
        plan.done.add(copy)
        # cp.async only copies, so a stage that computes the operand, such as by rounding it, is not inlined.
        plan.stored |= {load.tensor for load in loads(element)}
        if not is_along:
            schedule.reorder(k, row)
            schedule.set_layout(matrix, (*range(len(batch)), len(batch) + 1, len(batch)))
    else:
        plan.stored.add(copy)
        plan.prepared |= {copy} & constant_tensors(schedule.workload, stages_of(schedule))
    plan.attach(matrix, loop)
    schedule.cooperate(matrix)
    # Rows that lie an odd number of 16-byte units apart start in different banks.
    schedule.pad_storage(matrix, -1, multiple=2 * run, extra=run)


def _through_copies(plan: GpuPlan, value: Expression, copy: Tensor) -> tuple[Expression, list[Linear]]:
    """What a matrix reads once its copy is inlined, and any stage that only moves or pads with zeros."""
    element, conditions = without_padding(value)
    while isinstance(element, Load) and None not in element.forms:
        stage = plan.schedule.stage(element.tensor)
        if stage.kind == "placeholder" or stage.op.reduction or stage.op.is_ordered:
            break
        values = {axis: form for axis, form in zip(stage.op.axes, element.forms, strict=True) if form}
        inner, more = without_padding(substitute(stage.op.expressions[0], values))
        is_free = isinstance(inner, Load) and stage.tensor not in plan.stored
        if not (is_free or stage.tensor is copy or stage.location == "inlined"):
            break
        element, conditions = inner, conditions + more
    return element, conditions


def _lies_in_vectors(element: Expression, conditions: list[Linear], axis: Variable, run: int) -> bool:
    """Whether each `run` elements along an axis are one aligned vector in memory, or else all zeros."""
    if not isinstance(element, Load) or not is_multiple(axis.capacity, run):
        return False
    tensor, forms = element.tensor, [form for form in element.forms if form]
    if len(forms) < len(tensor.shape) or (tensor.body is None and is_sized(*tensor.shape[-1:])):
        return False
    lane = Variable("lane", run)
    values = {axis: Variable("vector", axis.capacity // run).form * run + lane.form}
    offset = row_major(forms, tensor.capacity).substitute(values)
    start = offset - lane.form
    if offset.stride(lane) != 1 or math.gcd(start.step, start.constant) % run:
        return False
    tests = (form.substitute(values) for form in conditions)
    return all(lane not in test.variables or lane not in (test // run).variables for test in tests)
