"""Taking a joint softmax's terms in blocks, as flash attention does."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ...analysis.followers import is_alike, widened_half
from ...analysis.masks import unmasked_somewhere
from ...language.expression import Expression, Load, load_at, loads, non_negative, substitute, variables
from ...language.linear import Variable, within
from ...language.operations import select
from ...language.promotion import cast, constant
from ...language.reductions import Reduction
from ...language.tensor import Tensor
from ...stages.joint import Guarded, Joint, decay
from ...stages.refusal import checked_count, refuse
from ...stages.stage import Stage, StageLike
from ..instruction import instruction
from .adding import add_stage, conditionally, fresh, redefine, rewritable

if TYPE_CHECKING:
    from ..schedule import Schedule


@instruction
def block_softmax(
    schedule: Schedule, stage: StageLike, size: int, *, padded: bool = False, narrow: bool = False
) -> tuple[Tensor, ...]:
    """Make a joint softmax take blocks of terms, each reduced by plain stages, as flash attention does.

    It returns the new stages: each block's maximum, its exponentials, and a sum for each of the joint's. The
    joint stage then keeps the running softmax of the blocks. It skips those in which a condition on indices
    makes every term -inf, so an infinite or NaN factor there no longer reaches the result.

        joint[i, d] = softmax(x[i, k], v[k, d])   ->   peak[i, b] = max(x[i, b * 64 + k])
                                                       powers[i, b, k] = exp(x[i, b * 64 + k] - peak[i, b])
                                                       sum[i, d, b] = sum(powers[i, b, k] * v[b * 64 + k, d])
                                                       joint[i, d] = softmax(peak[i, b], sum[i, d, b])

    With `padded`, x and each v get a stage too, whose last block is filled up with -inf or with 0, so that no
    sum has a tail. With `narrow`, one more stage rounds the exponentials to the half floats that they meet.
    """
    old = rewritable(schedule, stage, "block_softmax")
    term = old.op.body
    if not (isinstance(term, Joint) and term.name == "softmax" and len(old.op.reduce_axes) == 1):
        refuse(
            f"cannot block stage {old.name}: it is not a joint softmax over one axis.",
            "Name a stage that s.reduce_together returned.",
        )
    if not (isinstance(padded, bool) and isinstance(narrow, bool)):
        refuse(f"cannot block stage {old.name}: padded and narrow must each be True or False.")
    x, *factors = term.values
    if narrow and all(widened_half(each) is None for each in factors):
        refuse(f"cannot narrow the exponentials of stage {old.name}: none multiplies a half float.")
    blocks = _Blocks(schedule, old, checked_count(size, "the size of a block"), padded)
    terms = blocks.filled_up("terms", x, -math.inf)
    peak = blocks.add("peak", terms, "max")
    powers = blocks.add("powers", decay(terms, peak), None)

    def weighted(factor: Expression) -> Expression:
        if is_alike(factor, constant(1, factor.dtype)):
            return powers
        if (half := widened_half(factor)) is None:
            return powers * blocks.filled_up("factors", factor, 0)
        weights = blocks.add("weights", cast(powers, half.dtype), None) if narrow else powers
        return cast(weights, x.dtype) * cast(blocks.filled_up("factors", half, 0), x.dtype)

    sums = [blocks.add("sum", weighted(each), "sum") for each in factors]
    unmasked = unmasked_somewhere(blocks.split(x), blocks.member, lambda each: schedule.stage(each).op)
    body = Joint.of("softmax", [peak, *sums], unmasked)
    redefine(schedule, schedule.stage(old), body, Reduction("sum", (blocks.number,)))
    return tuple(blocks.added)


class _Blocks:
    """Adds stages over the blocks of a joint stage's reduction axis."""

    def __init__(self, schedule: Schedule, joint: Stage, size: int, padded: bool) -> None:
        self._schedule, self._joint, (self._whole,) = schedule, joint, joint.op.reduce_axes
        self._padded, size = padded, size if padded else min(size, self._whole.high + 1)
        self.number = Variable(f"{self._whole.name}_block", (self._whole.extent + (size - 1)) // size)
        self.member = Variable(self._whole.name, size)
        self._position = self.number.form * size + self.member.form
        self._ends = within(self._position, self._whole.extent)
        self.added: list[Tensor] = []

    def split(self, expression: Expression) -> Expression:
        return substitute(expression, {self._whole: self._position})

    def filled_up(self, name: str, given: Expression, filler: float) -> Expression:
        """If blocks are padded, the element of a stage that has this value, and the filler past the end."""
        if not self._padded:
            return given
        term = self.split(given)
        for guard in self._ends:
            term = select(non_negative(guard), conditionally(term), constant(filler, term.dtype))
        return self.add(name, term, None)

    def add(self, name: str, given: Expression, kind: str | None) -> Load:
        """A stage of this term, or of its reduction over each block. Returns its element."""
        term = self.split(given)
        for guard in () if self._padded else self._ends:
            # Past the end, a power is never read, so any value will do.
            filler = Reduction(kind or "sum", ()).identity(term.dtype)
            operands = (non_negative(guard), conditionally(term), filler)
            is_plain = not any(load.conditional for load in loads(term))
            term = Guarded("select", operands, term.dtype) if kind and is_plain else select(*operands)
        used = [axis for axis in self._joint.op.axes if axis in variables(term)]
        outer = [*used, self.number, *[self.member] * (kind is None)]
        own = dict(zip((*outer, self.member), fresh([*outer, self.member]), strict=True))
        body = substitute(term, {old: new.form for old, new in own.items()})
        reduction = Reduction(kind, (own[self.member],)) if kind else None
        axes, joint = tuple(own[axis] for axis in outer), self._schedule.stage(self._joint)
        added = add_stage(self._schedule, f"block_{name}", axes, body, reduction, before=joint, like=joint)
        self.added.append(added)
        return load_at(added, [axis.form for axis in outer])
