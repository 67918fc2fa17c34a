"""Primitives that trade an ordered loop for more work, which threads can share."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ....runtime.dtypes import DType
from ...language.expression import Constant, Expression, Index, load_at, non_negative, substitute
from ...language.linear import Linear, Variable, within
from ...language.operations import index, operate, select
from ...language.ordered.keys import sort_key
from ...language.ordered.nodes import Scan, Sort
from ...language.promotion import cast
from ...language.reductions import Reduction
from ...language.tensor import Tensor
from ...stages.refusal import checked_count, refuse
from ...stages.stage import StageLike
from ..instruction import instruction
from .adding import add_stage, conditionally, fresh, redefine, rewritable

if TYPE_CHECKING:
    from ..schedule import Schedule


@instruction
def scan_in_blocks(schedule: Schedule, stage: StageLike, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Scan each block of `size` terms by itself, and then add what came before it. Returns three new stages.

    C[i] = scan(A[i], i)    ->    C_totals[b] = sum(A[b * 8 + k], axis=k)
                                  C_before[b] = scan(C_totals[b], b, exclusive=True)
                                  C_within[b, i] = scan(A[b * 8 + i], i)
                                  C[i] = C_before[i // 8] + C_within[i // 8, i % 8]
    """
    old = rewritable(schedule, stage, "scan_in_blocks")
    scan, axes = old.op.body, old.op.axes
    if not isinstance(scan, Scan):
        refuse(f"cannot scan stage {old.name} in blocks: it is not a scan.")
    dimension = scan.dimension(axes)
    whole, kind = axes[dimension], scan.reduction
    checked_count(size, f"the size of a block of stage {old.name}", least=2, most=whole.high)

    def blocked() -> list[Variable]:
        """Fresh axes, with one for the blocks in place of the scan's own."""
        blocks = Variable("block", (whole.extent + size - 1) // size)
        return [*fresh(axes[:dimension]), blocks, *fresh(axes[dimension + 1 :])]

    def term(outer: list[Variable], inner: Variable) -> Expression:
        values = {axis: new.form for axis, new in zip(axes, outer, strict=True)}
        values[whole] = values[whole] * size + inner.form
        value = substitute(scan.value, values)
        for guard in within(values[whole], whole.extent):
            value = select(non_negative(guard), conditionally(value), kind.identity(value.dtype))
        return value

    def along(axis: Variable, value: Expression, exclusive: bool) -> Expression:
        direction = Index(-axis.form if scan.is_reversed else axis.form)
        return scan.with_operands((value, direction, Constant(exclusive, DType.BOOL)))

    def add(suffix: str, own: list[Variable], body: Expression, reduction: Reduction | None = None) -> Tensor:
        return add_stage(schedule, f"{old.name}_{suffix}", tuple(own), body, reduction, before=old, like=old)

    outer, inner = blocked(), Variable("k", size)
    totals = add("totals", outer, term(outer, inner), Reduction(kind.kind, (inner,)))
    outer = blocked()
    before = add(
        "before", outer, along(outer[dimension], load_at(totals, [each.form for each in outer]), True)
    )
    outer, inner = blocked(), Variable(whole.name, size)
    own = [*outer[: dimension + 1], inner, *outer[dimension + 1 :]]
    inside = add("within", own, along(inner, term(outer, inner), scan.is_exclusive))

    def at(*middle: Linear) -> list[Linear]:
        return [
            *(each.form for each in axes[:dimension]),
            *middle,
            *(each.form for each in axes[dimension + 1 :]),
        ]

    block, place = whole.form // size, whole.form % size
    redefine(
        schedule,
        old,
        operate(kind.combiner, load_at(before, at(block)), load_at(inside, at(block, place))),
        None,
    )
    return totals, before, inside


@instruction
def count_ranks(schedule: Schedule, stage: StageLike) -> tuple[Tensor, Tensor]:
    """Sort by counting the terms that come before each one. That takes n * n comparisons, in no order.

    C[j] = argsort(A[k], k, rank=j)    ->    C_keys[k] = an integer that is ordered as A[k] is
                                             C_ranks[i] = sum(k comes before i, axis=k)
                                             C[j] = the i whose rank is j
    """
    old = rewritable(schedule, stage, "count_ranks")
    sort = old.op.body
    if not isinstance(sort, Sort):
        refuse(f"cannot count the ranks of stage {old.name}: it is not a sort.")
    axes = old.op.term_axes
    own = fresh(axes)
    key = substitute(sort_key(sort), {axis: new.form for axis, new in zip(axes, own, strict=True)})
    keys = add_stage(schedule, f"{old.name}_keys", own, key, before=old, like=old)

    own, other = fresh(axes), Variable("other", axes[-1].extent)
    mine, theirs = (load_at(keys, [each.form for each in (*own[:-1], last)]) for last in (own[-1], other))
    is_earlier = non_negative(own[-1].form - other.form - 1)
    precedes = cast((theirs < mine) | ((theirs <= mine) & is_earlier), DType.INT32)
    ranks = add_stage(
        schedule, f"{old.name}_ranks", own, precedes, Reduction("sum", (other,)), before=old, like=old
    )

    has_rank = operate("equal", load_at(ranks, [axis.form for axis in axes]), index(sort.rank))
    found = select(has_rank, cast(index(sort.position), sort.dtype), 0)
    redefine(schedule, old, found, Reduction("sum", axes[-1:]))
    return keys, ranks
