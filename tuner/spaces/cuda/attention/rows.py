"""Attention for a few queries, as in a decoder's step. All its time goes to reading the keys and values once.

    block: one query of one head
        for keys in steps, for each row of threads:                            # height
            the scores of a few keys, summed over the lanes by shuffles        # keys
            their maximum, exponentials and product with the values
            rescale this row's running sums, and add those
        merge the rows' running sums, and divide by the total

A row's lanes share the depth and the features. No barrier lies in the loop over the keys.
"""

from .....compiler.language.expression import Expression, loads
from .....compiler.language.linear import Variable
from .....compiler.language.tensor import Tensor
from .....compiler.stages.stage import Loop
from .....runtime.cuda.target import WARP
from ...extents import length
from ..plan import GpuPlan, is_multiple, power_of_two_from, up_to
from .parts import Blocks, Parts, loop_of, place_innermost

# A lane keeps its share of the features in registers.
_MOST_FEATURES = 1024


def fits_rows(parts: Parts) -> bool:
    return max(parts.depth.capacity, parts.feature.capacity) <= _MOST_FEATURES


def schedule_by_rows(plan: GpuPlan, parts: Parts) -> None:
    schedule, scores, result = plan.schedule, parts.scores, parts.attention.result
    depth_run, feature_run = _run(scores.expressions[0], parts.depth), _run(parts.value, parts.feature)
    needed = max(-(-parts.depth.capacity // depth_run), -(-parts.feature.capacity // feature_run))
    lanes = min(power_of_two_from(needed), WARP)
    keys = plan.choose(scores, "keys", up_to((4, 2, 8, 1), length(parts.key)), estimated=False)
    heights = [threads // lanes for threads in (256, 512, 128, 64, 32)]
    height = plan.choose(
        scores, "height", up_to(heights, power_of_two_from(-(-parts.key.capacity // keys))), estimated=False
    )
    blocks = Blocks(plan, parts, keys)

    def spread(stage: Tensor, loop: Loop, run: int, outside: list[Loop], inside: list[Loop]) -> list[Loop]:
        """Share a loop among a row's lanes. Returns the loops that are left around the given ones."""
        rounds, rest = schedule.split(loop, lanes * run)
        lane, elements = schedule.split(rest, run)
        others = place_innermost(plan, stage, [*outside, lane, *inside, rounds, elements])
        schedule.bind(lane, "threadIdx.x")
        for each in (*inside, rounds):
            schedule.unroll(each)
        schedule.vectorize(elements)
        return others

    # The split leaves a loop to bind to the blocks even if the result has no other axis.
    _, features = schedule.split(loop_of(plan, result, parts.followed[parts.feature]), parts.feature.capacity)
    block = plan.bind(spread(result, features, feature_run, [], []), "blockIdx.x")
    steps, row = schedule.split(plan.loops(blocks.joint)[1][0], height)
    spread(blocks.joint, blocks.loop(blocks.joint, parts.feature), feature_run, [steps, row], [])
    schedule.bind(row, "threadIdx.y")
    schedule.compute_at(blocks.joint, block)
    schedule.compute_inline(blocks.values)
    for stage in (blocks.mixed, *reversed(blocks.softmax), scores):
        schedule.compute_at(stage, row)
    spread(
        blocks.mixed, blocks.loop(blocks.mixed, parts.feature), feature_run, [], plan.loops(blocks.mixed)[1]
    )
    for stage in blocks.softmax:
        schedule.unroll(schedule.loops(stage)[-1])
    spread(scores, plan.loops(scores)[1][0], depth_run, [], [loop_of(plan, scores, parts.key)])


def _run(term: Expression, axis: Variable) -> int:
    """How many neighbouring elements a lane loads at once."""
    size = max((load.dtype.bytes for load in loads(term)), default=term.dtype.bytes)
    return next(run for run in (8, 4, 2, 1) if run * size <= 16 and is_multiple(axis.extent, run))
