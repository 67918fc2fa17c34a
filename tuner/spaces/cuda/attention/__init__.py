"""Attention in one launch that stores no scores: keys are taken in blocks, with a running softmax."""

from .....compiler.language.workload import Workload
from ...attention import find_attentions
from ..plan import GpuPlan
from .parts import Parts, find_parts
from .rows import fits_rows, schedule_by_rows
from .tiles import can_use_tensor_cores, fits_tiles, schedule_by_tiles

__all__ = ["Parts", "find_gpu_attentions", "schedule_attention"]


def find_gpu_attentions(workload: Workload) -> list[Parts]:
    return [parts for each in find_attentions(workload, needs_queries=False) if (parts := find_parts(each))]


def schedule_attention(plan: GpuPlan, parts: Parts) -> None:
    """With the decision "apart", its stages are left to the other rules, which store the scores."""
    tiles = [
        *["mma"] * (can_use_tensor_cores(plan, parts) and fits_tiles(plan, parts, tensor_cores=True)),
        *["tiles"] * fits_tiles(plan, parts, tensor_cores=False),
    ]
    # A block for each query reads all the keys again, so it is no way to serve many.
    others = ["rows"] * (not parts.attention.query and fits_rows(parts))
    rule = plan.choose(parts.scores, "attention", [*tiles, *others, "apart"], estimated=False)
    if rule == "rows":
        schedule_by_rows(plan, parts)
    elif rule != "apart":
        schedule_by_tiles(plan, parts, tensor_cores=rule == "mma")
