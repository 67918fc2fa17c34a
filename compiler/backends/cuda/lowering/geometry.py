"""Working out the grid and block dimensions of each launch, and refusing bindings that are not legal."""

from collections.abc import Mapping, Sequence

from .....runtime.cuda.target import BLOCK_LIMITS, GRID_LIMITS, THREADS_PER_BLOCK, WARP
from ....analysis.bounds import Placement
from ....language.linear import Variable
from ....language.tensor import Tensor
from ....stages.refusal import refuse
from ....stages.stage import BLOCKS, THREADS, Loop, LoopKind
from .statements import Geometry


def thread_loops(placement: Placement) -> dict[LoopKind, Loop]:
    """The stage's own loops that are bound to threads and have more than one iteration, by axis."""
    stage = placement.stage
    return {
        mark: loop for loop, mark in stage.marks.items() if mark in THREADS and placement.variables[loop].high
    }


def plan_geometries(placements: Mapping[Tensor, Placement]) -> dict[Tensor, Geometry]:
    """For each stage, the geometry of the launch that computes it: that of the stage at its root."""
    members: dict[Tensor, list[Placement]] = {}
    roots: dict[Tensor, Tensor] = {}
    for tensor, placement in reversed(list(placements.items())):
        at = placement.stage.location
        roots[tensor] = roots[at.tensor] if isinstance(at, Loop) else tensor
        members.setdefault(roots[tensor], []).append(placement)
    geometries = {root: _geometry(group) for root, group in members.items()}
    return {tensor: geometries[root] for tensor, root in roots.items()}


def _geometry(group: Sequence[Placement]) -> Geometry:
    root = group[0]
    extents = dict.fromkeys(BLOCKS + THREADS, 1)
    axes: dict[Variable, LoopKind] = {}
    shuffles = False
    for placement in group:
        _check_stage(placement, axes, is_root=placement is root)
        for loop, mark in placement.stage.marks.items():
            if mark in extents:
                axes[placement.variables[loop]] = mark
                extents[mark] = max(extents[mark], placement.variables[loop].extent)
        along_x = thread_loops(placement).get(LoopKind.THREAD_X)
        shuffles = shuffles or bool(along_x and along_x.is_reduction)
    if shuffles:
        # The threads of a shuffle reduction must be a power of two within one warp, or whole warps.
        x = extents[LoopKind.THREAD_X]
        extents[LoopKind.THREAD_X] = 1 << (x - 1).bit_length() if x < WARP else -(-x // WARP) * WARP
    for (mark, extent), limit in zip(extents.items(), GRID_LIMITS + BLOCK_LIMITS, strict=True):
        if extent > limit:
            refuse(
                f"the launch of stage {root.stage.name} has {extent} along {mark}, and the limit is {limit}.",
                "Split the loop, and bind a part of it.",
            )
    x, y, z = (extents[mark] for mark in BLOCKS)
    across, down, deep = (Variable(mark.value, extents[mark]) for mark in THREADS)
    geometry = Geometry((x, y, z), (across, down, deep))
    check_block_size(geometry, root.stage.name, THREADS_PER_BLOCK)
    return geometry


def check_block_size(geometry: Geometry, name: str, limit: int) -> None:
    if geometry.size > limit:
        refuse(
            f"the launch of stage {name} has blocks of {geometry.block}, which is {geometry.size} threads; "
            f"the limit is {limit}.",
            "Bind shorter loops to the threads.",
        )


def _check_stage(placement: Placement, axes: Mapping[Variable, LoopKind], *, is_root: bool) -> None:
    stage = placement.stage
    if is_root and stage.scope == "shared":
        refuse(
            f"stage {stage.name} is computed at the root, but shared memory lasts only as long as a block.",
            "Attach it to a loop of its reader with s.compute_at.",
        )
    for loop, mark in stage.marks.items():
        if mark is LoopKind.PARALLEL:
            refuse(f"{loop} is parallel, which is for a CPU's threads.", "On a GPU, use s.bind.")
        if mark in BLOCKS and not is_root:
            refuse(
                f"{loop} cannot be bound to {mark}: the stage is attached, so each block needs all of it.",
                "Only a stage at the root is spread over blocks.",
            )
    moving = {axes[variable] for start in placement.base for variable in start.variables if variable in axes}
    for mark, loop in thread_loops(placement).items():
        if mark in moving:
            refuse(
                f"{loop} cannot be bound to {mark}: each of those threads needs another part of the stage.",
                f'Attach it outside the loop that has {mark}, or use s.set_scope({stage.name}, "shared").',
            )
        if loop.is_reduction and stage.loops.index(loop) < stage.tile_start:
            refuse(
                f"{loop} is bound to {mark} outside the stage's accumulator, so its threads would race.",
                "Accumulate at a loop outside it, with s.accumulate_at.",
            )
