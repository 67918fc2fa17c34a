"""The search space for GPUs: which rule schedules each stage. A stage left at the root becomes a launch."""

from ....compiler.analysis.dataflow import indices_allow_inlining
from ....compiler.language.expression import nodes
from ....compiler.language.sizes import is_sized
from ....compiler.language.tensor import Tensor
from ....compiler.language.workload import Workload
from ....compiler.schedule.schedule import Schedule
from ....runtime.cuda.target import WARP, GpuTarget
from ..backend import Declarations
from ..extents import elements
from ..fusion import find_fusion
from ..long_sums import LONGEST_RUN, LONGEST_STAGE, factor_into_blocks, is_longer_sum
from ..one_pass import find_long_followers, join_followers
from .attention import find_gpu_attentions, schedule_attention
from .elements import schedule_elements, schedule_transposition
from .matrices import find_matrices, schedule_matrices
from .ordered import remove_order, schedule_ordered
from .plan import GpuPlan, terms_of, up_to
from .products import find_product, schedule_product
from .rows import find_rows, schedule_rows

# A reduction is cut into parts only if each keeps this many terms: for one thread, and for a whole block.
_SHORTEST_PART, _SHORTEST_ROW = 128, 4096
_LARGEST_INLINED = 40
# A row of up to this size stays in the registers of a block, so a second pass over it is free.
_KEPT_ROW_BYTES = 2**14
# Cutting a product's sum stores its whole result once for each block, so its runs may be longer than others'.
_LONGEST_PRODUCT = 4 * LONGEST_RUN


class GpuSpace:
    """A search space like any that a user writes: call it on a fresh schedule."""

    def __init__(self, workload: Workload, target: GpuTarget) -> None:
        self._fusion, self._target = find_fusion(workload), target
        self._followers = find_long_followers(workload, self._fusion, _KEPT_ROW_BYTES)
        self._attentions = find_gpu_attentions(workload)

    def __call__(self, schedule: Schedule) -> Declarations:
        plan = GpuPlan(schedule, self._target)
        for attention in self._attentions:
            schedule_attention(plan, attention)
        followers = [each for each in self._followers if each.stage not in plan.done]
        free = [
            each
            for each in (*self._fusion.inlined, *join_followers(plan, followers))
            if each not in plan.done
        ]
        for tensor in free:
            schedule.compute_inline(tensor)
        plan.done.update(free, schedule.workload.inputs)
        plan.stored |= self._fusion.constants
        inlined = 0  # The operations inlined since the last launch.
        for tensor in plan.consumers_first():
            if tensor in plan.done:
                continue
            size = len(nodes(*tensor.expressions))
            fits = inlined + size <= _LARGEST_INLINED and self._may_inline(plan, tensor)
            if fits and plan.choose(tensor, "at", ["inlined", "root"]) == "inlined":
                schedule.compute_inline(tensor)
                inlined += size
            else:
                self._launch(plan, tensor)
                inlined = 0
        return plan.declarations

    def _may_inline(self, plan: GpuPlan, tensor: Tensor) -> bool:
        """Computing an element again usually costs a GPU less than a launch and a trip through memory."""
        stays = tensor.reduction or tensor in plan.stored
        return not (stays or tensor.is_ordered) and indices_allow_inlining(
            tensor, self._fusion.uses.of(tensor)
        )

    def _launch(self, plan: GpuPlan, root: Tensor) -> None:
        if root.is_ordered:
            if remove_order(plan, root):
                schedule_elements(plan, root, root if root.reduction else None)
            else:
                schedule_ordered(plan, root, self._fusion.step_of(root))
            return
        source = root if root.reduction else self._fusion.epilogues.get(root)
        if source and not plan.definition(source).reduction:
            source = None  # It has become part of a joint reduction.
        is_split = bool(source and _split_reduction(plan, source))
        if source:
            is_product = find_product(plan, source) or find_matrices(plan, source)
            is_split |= _shorten(plan, source, _LONGEST_PRODUCT if is_product else LONGEST_STAGE)
        matrices = source and find_matrices(plan, source)
        if source and matrices and schedule_matrices(plan, root, source, matrices):
            return
        if source and (product := find_product(plan, source)):
            schedule_product(plan, root, source, product)
        elif rows := find_rows(plan, root, None if is_split else self._fusion.uses):
            schedule_rows(plan, rows)
        elif source or not schedule_transposition(plan, root):
            if source:
                _shorten(plan, source, LONGEST_RUN)
            schedule_elements(plan, root, source)


def _shorten(plan: GpuPlan, tensor: Tensor, most: int) -> bool:
    """Leave a sum at most this many terms, by summing blocks in earlier launches. False if it had no more."""
    is_long = is_longer_sum(plan.definition(tensor), most)
    while is_longer_sum(plan.definition(tensor), most):
        factor_into_blocks(plan, tensor, min(most, _LONGEST_PRODUCT))
    return is_long


def _split_reduction(plan: GpuPlan, tensor: Tensor) -> bool:
    """Split-K: where a reduction has too few results to fill the GPU, rfactor it into two launches."""
    if tensor in plan.partials:
        return False
    schedule, results, terms = plan.schedule, elements(tensor), terms_of(tensor)
    loop = max(plan.loops(tensor)[1], key=plan.length)
    if product := find_product(plan, tensor) or find_matrices(plan, tensor):
        # A tail would put a select into the term, which is then no longer a plain product.
        options = [parts for parts in (1, 2, 4, 8, 16, 32) if loop.extent % parts == 0]
        if any(is_sized(axis.extent) for axis in tensor.reduce_axes):
            options = [1]
        options = up_to(options, min(terms // _SHORTEST_PART, plan.target.cores * 128**2 // results))
    else:
        by_rows = plan.reduces_contiguous_axis(tensor)
        wanted = plan.target.cores * (4 if by_rows else 1024) // results
        most = min(wanted, plan.length(loop), terms // (_SHORTEST_ROW if by_rows else _SHORTEST_PART))
        options = up_to((1024, 512, 256, 128, 64, 32, 16, 8, 4, 2, 1), most)
    if (parts := plan.choose(tensor, "parts", options)) == 1:
        return False
    length = -(-loop.extent // parts)
    partial = schedule.rfactor(schedule.split(loop, length if product else -(-length // 8) * 8)[0])
    plan.add_partial(partial, tensor)
    if results >= WARP:
        # The writes of the partial results, and their reads, are then coalesced.
        rank = len(tensor.shape)
        schedule.set_layout(partial, (rank, *range(rank)))
    return True
