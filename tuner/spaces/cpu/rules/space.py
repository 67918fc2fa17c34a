"""The search space for CPUs: which rule schedules each stage."""

from .....compiler.analysis.packing import Packing
from .....compiler.graph.windows import FedWindow
from .....compiler.language.tensor import Tensor
from .....compiler.language.workload import Workload
from .....compiler.schedule.schedule import Schedule
from .....runtime.targets.target import Target
from ...attention import find_attentions
from ...backend import Declarations
from ...extents import elements, length
from ...fusion import find_fusion
from ...groups import find_roots
from ...long_sums import LONGEST_STAGE, factor_into_blocks, is_longer_sum
from ...one_pass import find_long_followers, join_followers
from ...variants import MatrixProduct, find_variant
from .attaching import place
from .attention import schedule_attention
from .block_sums import find_block_sums, schedule_block_sums
from .elementwise import schedule_elementwise
from .matrices import schedule_matrix_product
from .ordered import schedule_ordered
from .plan import CpuPlan
from .tiling import schedule_reduction
from .windows import schedule_fed_window
from .winograd import schedule_transformed_product

# A reduction is parallelised with rfactor only if each thread gets at least this many terms.
_SHORTEST_PART = 1024
# The terms in each block of a sum that is too long for one stage. That leaves enough blocks for any threads.
_BLOCK = 2**16


class CpuSpace:
    """A search space like any that a user writes: call it on a fresh schedule."""

    def __init__(
        self, workload: Workload, target: Target, threads: int, packing: Packing | None = None
    ) -> None:
        self._packing = packing
        self._fusion, self._target, self._threads = find_fusion(workload), target, threads
        self._attentions = find_attentions(workload)
        self._in_attention = frozenset(stage for each in self._attentions for stage in each.stages)
        self._roots = frozenset(
            find_roots(workload, self._fusion, [each.stages for each in self._attentions])
        )
        self._variant = find_variant(workload, self._fusion)
        self._followers = find_long_followers(
            workload, self._fusion, target.l1_bytes // 2, self._in_attention
        )

    def __call__(self, schedule: Schedule) -> Declarations:
        plan = CpuPlan(schedule, self._fusion, self._roots, self._target, self._threads, self._packing)
        for tensor in (*self._fusion.inlined, *join_followers(plan, self._followers)):
            if all(tensor is not each.result for each in self._attentions):
                schedule.compute_inline(tensor)
        for attention in self._attentions:
            schedule_attention(plan, attention)
        if isinstance(self._variant, MatrixProduct):
            schedule_matrix_product(plan, self._variant)
        elif isinstance(self._variant, FedWindow):
            schedule_fed_window(plan, self._variant)
        elif self._variant:
            schedule_transformed_product(plan, self._variant)
        for tensor in plan.consumers_first():
            # A reduction that was scheduled along with its epilogue already has its attach points.
            done = schedule.stage(tensor).location == "inlined" or tensor in plan.attach_points
            if not done and place(plan, tensor):
                self._schedule(plan, tensor)
            stage = schedule.stage(tensor)
            (plan.uses.add_inlined if stage.location == "inlined" else plan.uses.add_stored)(tensor, stage.op)
        return plan.declarations

    def _schedule(self, plan: CpuPlan, tensor: Tensor) -> None:
        total = tensor if tensor.reduction else self._fusion.epilogues.get(tensor)
        if total and not plan.definition(total).reduction:
            total = None  # It has become part of a joint reduction.
        is_root = plan.schedule.stage(tensor).location == "root"
        if tensor.is_ordered:
            schedule_ordered(plan, tensor)
        elif is_root and total and (partial := find_block_sums(plan, total)):
            schedule_block_sums(plan, partial, total, None if total is tensor else tensor)
        elif total is tensor:
            _split_long_reduction(plan, tensor)
            schedule_reduction(plan, tensor, None)
        elif total and _can_fuse_epilogue(plan, tensor, total):
            schedule_reduction(plan, total, tensor)
        else:
            schedule_elementwise(plan, tensor)


def _can_fuse_epilogue(plan: CpuPlan, epilogue: Tensor, reduction: Tensor) -> bool:
    if is_longer_sum(reduction, LONGEST_STAGE):
        return False
    return any(map(plan.is_wide, epilogue.axes)) and not (
        plan.needs_parallel_loop(epilogue) and _is_long_and_narrow(plan, reduction)
    )


def _is_long_and_narrow(plan: CpuPlan, tensor: Tensor) -> bool:
    """Whether a reduction has too few results to keep the threads busy, and enough terms to divide."""
    terms = max(map(length, plan.definition(tensor).reduce_axes))
    few = elements(tensor) <= 4 * plan.threads * plan.lanes(tensor.dtype)
    return plan.threads > 1 and few and terms >= plan.threads * _SHORTEST_PART


def _split_long_reduction(plan: CpuPlan, tensor: Tensor) -> None:
    schedule = plan.schedule
    if is_longer_sum(plan.definition(tensor), LONGEST_STAGE):
        while is_longer_sum(plan.definition(tensor), LONGEST_STAGE):
            factor_into_blocks(plan, tensor, _BLOCK)
        return
    if (
        not (plan.needs_parallel_loop(tensor) and _is_long_and_narrow(plan, tensor))
        or tensor in plan.partials
    ):
        return
    if (parts := plan.choose(tensor, "parts", [plan.threads, 1, 4 * plan.threads])) > 1:
        loop = max((loop for loop in schedule.loops(tensor) if loop.is_reduction), key=plan.length)
        outer, _ = schedule.split(loop, -(-plan.length(loop) // (parts * 64)) * 64)
        plan.add_partial(schedule.rfactor(outer), tensor)
