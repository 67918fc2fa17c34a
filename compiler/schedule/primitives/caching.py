"""Primitives that add a stage."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ....runtime.dtypes import DType
from ....runtime.errors import suggest
from ...analysis.fixed_elements import is_fixed_in_row
from ...intrinsics import OTHER_SIGN, sum_factors
from ...language.expression import (
    Expression,
    Index,
    Load,
    Operation,
    load_at,
    non_negative,
    rewrite,
    substitute,
    variables,
)
from ...language.linear import Variable, within
from ...language.operations import fold_all, select
from ...language.ordered.nodes import LAST, SORT, Previous, Recur, Scatter
from ...language.promotion import cast
from ...language.proofs import implies
from ...language.reductions import Reduction
from ...language.sizes import is_sized
from ...language.tensor import Tensor
from ...stages.joint import Joint
from ...stages.refusal import checked_count, refuse
from ...stages.stage import Loop, Stage, StageLike
from ..instruction import instruction
from .adding import add_stage, conditionally, fresh, redefine, rewritable
from .joining import factor_joint

if TYPE_CHECKING:
    from ..schedule import Schedule


@instruction(stages=("stage", "readers"))
def cache_read(
    schedule: Schedule,
    stage: StageLike,
    readers: StageLike | Sequence[StageLike],
    *,
    dtype: str | None = None,
    scope: str = "local",
) -> Tensor:
    """Make the readers read a copy of a stage. To pack an operand, attach the copy or give it a layout.

    `dtype` stores the copy in a wider type, so that it is converted once. `scope` is as for set_scope.
    A reader that runs along a row of an input still takes a fixed element of that row from the input itself.
    """
    source = schedule.stage(stage)
    given = readers if isinstance(readers, tuple) else (readers,)
    chosen = {_reader(schedule, source, reader).tensor for reader in given}
    if not chosen:
        refuse(f"cache_read of {source.name} needs at least one reader.")
    first = next(each for each in schedule.stages if each.tensor in chosen)
    axes = _axes_of_copy(source, first)
    copy = cast(load_at(source.tensor, [axis.form for axis in axes]), _widened(source, dtype))
    cache = add_stage(schedule, f"{source.name}_cache", axes, copy, before=first, like=source)

    def through_cache(loads: Sequence[Load], load: Load) -> Load:
        return load if is_fixed_in_row(load, loads) else replace(load, tensor=cache)

    for reader in chosen:
        _redirect(schedule, reader, source, partial(through_cache, schedule.stage(reader).op.loads))
    if scope != "local":
        schedule.set_scope(cache, scope)
    return cache


@instruction(stages=("stage", "reader"))
def reindex(
    schedule: Schedule,
    stage: StageLike,
    reader: StageLike,
    *,
    dtype: str | None = None,
    which: int | None = None,
) -> Tensor:
    """Give a reader a copy of a stage that is indexed by the reader's own axes, reduction axes first.

    `data[c, 2 * y + r, 2 * x + s]` becomes `copy[c, r, s, y, x]`: this is im2col, which makes a convolution
    a matrix product. `dtype` is as for cache_read. If the reader reads the stage at several indices, `which`
    picks one of those reads, counting from 0.
    """
    source = schedule.stage(stage)
    user = _reader(schedule, source, reader)
    reads = [load for load in user.op.loads if load.tensor is source.tensor]
    if which is not None:
        picked = reads[checked_count(which, f"the read of {source.name}", least=0, most=len(reads) - 1)]
        reads = [load for load in reads if load.forms == picked.forms]
    first, *others = reads
    if any(load.conditional or None in load.forms or load.forms != first.forms for load in (first, *others)):
        refuse(
            f"cannot reindex {source.name}: {user.name} must read it unconditionally, at one linear index.",
            "Use s.cache_read.",
        )
    used = [axis for axis in user.op.reduce_axes + user.op.axes if axis in first.variables]
    axes = fresh(used)
    copy = substitute(first, {old: new.form for old, new in zip(used, axes, strict=True)})
    copy = cast(copy, _widened(source, dtype))
    cache = add_stage(schedule, f"{source.name}_reindexed", axes, copy, before=user, like=source)
    element = load_at(cache, [axis.form for axis in used])
    _redirect(schedule, user.tensor, source, lambda load: element if load.forms == first.forms else load)
    return cache


@instruction(stages=("stage", "reader"))
def rebias(schedule: Schedule, stage: StageLike, reader: StageLike) -> tuple[Tensor, Tensor]:
    """Give a sum of products a copy of an 8-bit factor with the other signedness, as some dot products need.

    The copy is shifted by 128, and a second new stage sums the other factor to undo that exactly.

        C[i, j] = sum(A[i, k] * B[k, j])    ->    A_rebiased[i, k] = uint8(A[i, k] + 128)
                                                  C_bias[j] = sum(B[k, j])
                                                  C[i, j] = sum(A_rebiased[i, k] * B[k, j]) - 128 * C_bias[j]
    """
    source = schedule.stage(stage)
    user = _reader(schedule, source, reader)
    factors = sum_factors(user.op)
    own = next((each for each in factors if isinstance(each, Load) and each.tensor is source.tensor), None)
    if user.op.reduction is None or own is None or own.dtype not in OTHER_SIGN:
        refuse(f"cannot rebias {source.name}: it is not an 8-bit factor of an int32 sum in {user.name}.")
    reduction, other = user.op.reduction, cast(factors[own is factors[0]], DType.INT32)
    shift = 128 if own.dtype.is_signed else -128

    axes = _axes_of_copy(source, user)
    shifted = cast(load_at(source.tensor, [axis.form for axis in axes]), DType.INT16) + shift
    copy = add_stage(
        schedule,
        f"{source.name}_rebiased",
        axes,
        cast(shifted, OTHER_SIGN[own.dtype]),
        before=user,
        like=source,
    )
    used = [axis for axis in user.op.axes if axis in variables(other)]
    kept = fresh(used)
    summed = substitute(other, {old: new.form for old, new in zip(used, kept, strict=True)})
    total = Reduction("sum", reduction.axes)
    bias = add_stage(schedule, f"{user.name}_bias", kept, summed, total, before=user, like=user)
    init = load_at(bias, [axis.form for axis in used]) * -shift
    reduction = replace(reduction, init=init if reduction.init is None else reduction.init + init)
    changed = cast(replace(own, tensor=copy), DType.INT32)
    body = changed * other if own is factors[0] else other * changed
    schedule._update(user, op=replace(user.op, body=body, reduction=reduction))
    return copy, bias


@instruction
def cache_write(schedule: Schedule, stage: StageLike) -> Tensor:
    """Move a stage's computation into a new stage. The old one keeps its spatial loops, and copies back."""
    old = rewritable(schedule, stage, "cache_write")
    if isinstance(old.op.body, Joint):
        refuse(f"cannot cache_write stage {old.name}: it is a joint reduction.", "Attach it to its reader.")
    if isinstance(old.op.body, Previous | Recur):
        refuse(f"cannot cache_write stage {old.name}: it holds the state of a recurrence.")
    axes = fresh(old.op.axes)
    renamed = {axis: new.form for axis, new in zip(old.op.axes, axes, strict=True)}
    body, *init = (substitute(part, renamed) for part in old.op.expressions)
    reduction = old.op.reduction and Reduction(old.op.reduction.kind, old.op.reduction.axes, *init)
    local = add_stage(schedule, f"{old.name}_local", axes, body, reduction, before=old, like=old)
    redefine(schedule, old, load_at(local, [axis.form for axis in old.op.axes]), None)
    return local


@instruction
def rfactor(schedule: Schedule, loop: Loop) -> Tensor:
    """Keep a partial result for each iteration of a reduction loop, in a new stage that the old one reduces.

    The loop becomes the last spatial axis of the new stage, so it can run in parallel.

        C[i] = sum(A[i, ko * 8 + ki])    ->    C_partial[i, ko] = sum(A[i, ko * 8 + ki], axis=ki)
                                               C[i] = sum(C_partial[i, ko], axis=ko)
    """
    old = rewritable(schedule, schedule._owner(loop), "rfactor")
    reduction, term = old.op.reduction, old.op.body
    if not loop.is_reduction or reduction is None or term is None:
        refuse(f"cannot rfactor {loop}: it is not a reduction loop.")
    if reduction.kind in (LAST, SORT):
        refuse(f"cannot rfactor {loop}: the stage sorts or assigns, so partial results do not combine.")
    live = old.live_extents
    leaves = {each: Variable(each.name, live[each]) for each in old.loops}
    forms, guards = old.indices(leaves, old.extents(old.tensor.capacity))
    ends = [guard for guarded, guard in guards if guarded.is_reduction]
    for form, axis in zip(forms[len(old.op.axes) :], reduction.axes, strict=True):
        if is_sized(axis.extent):
            ends += [guard for guard in within(form, axis.extent) if not implies([], guard)]
    axes = fresh(old.op.axes)
    values = [axis.form for axis in axes] + forms[len(axes) :]
    term = substitute(term, dict(zip(old.op.axes + reduction.axes, values, strict=True)))
    tails = list(map(non_negative, ends))
    rest = tuple(leaves[each] for each in old.loops if each.is_reduction and each is not loop)
    if isinstance(term, Joint):
        return factor_joint(schedule, old, term, tails, (*axes, leaves[loop]), rest)
    identity, scatter = reduction.identity(term.dtype), term if isinstance(term, Scatter) else None
    term = term if scatter is None else scatter.value
    if tails:
        term = select(fold_all("and", tails), conditionally(term), identity)
    inner = Reduction(reduction.kind, rest) if rest else None
    if scatter is not None:
        # Each part scatters into a copy of its own. Past a tail, it adds nothing, wherever that goes.
        place = map(conditionally, scatter.place) if tails else scatter.place
        term = scatter.with_operands((term, *place, Index(leaves[loop].form)))
        inner = Reduction(reduction.kind, rest or (Variable("only", 1),), identity)
    partial = add_stage(
        schedule, f"{old.name}_partial", (*axes, leaves[loop]), term, inner, before=old, like=old
    )
    across = Variable(loop.name, live[loop])
    body = load_at(partial, [axis.form for axis in (*old.op.axes, across)])
    redefine(schedule, old, body, replace(reduction, axes=(across,)))
    return partial


def _redirect(
    schedule: Schedule, reader: Tensor, source: Stage, change: Callable[[Load], Expression]
) -> None:
    stage = schedule.stage(reader)
    narrowed: dict[int, Expression] = {}

    def redirect(node: Expression) -> Expression:
        if isinstance(node, Load) and node.tensor is source.tensor:
            result = cast(change(node), node.dtype)
            if isinstance(result, Operation):
                narrowed[id(result)] = result
            return result
        if isinstance(node, Operation) and node.name == "cast" and id(node.operands[0]) in narrowed:
            # The wide copy holds the same value, so there is no need to go through the narrow dtype.
            return cast(node.operands[0].operands[0], node.dtype)
        return node

    body, *init = (rewrite(part, redirect) for part in stage.op.expressions)
    reduction = stage.op.reduction and Reduction(stage.op.reduction.kind, stage.op.reduction.axes, *init)
    schedule._update(stage, op=replace(stage.op, body=body, reduction=reduction))


def _reader(schedule: Schedule, source: Stage, reader: StageLike) -> Stage:
    found = schedule.stage(reader)
    if source.tensor not in found.op.sources:
        actual = ", ".join(each.name for each in schedule.stages if source.tensor in each.op.sources)
        refuse(f"stage {found.name} does not read {source.name}.", f"Its readers are: {actual or 'none'}.")
    return found


def _widened(source: Stage, dtype: str | None) -> DType:
    own = source.tensor.dtype
    alike = [each for each in DType if each.is_float == own.is_float and each.bytes >= own.bytes]
    wider = [each for each in alike if np.can_cast(own.numpy, each.numpy)]
    if dtype is not None and dtype not in wider:
        refuse(f"a copy of {source.name} in {dtype} could not hold every {own}.", suggest(str(dtype), wider))
    return DType(dtype or own)


def _axes_of_copy(source: Stage, reader: Stage) -> tuple[Variable, ...]:
    """An input's dimensions have no names, so its copy borrows them from the way it is read."""
    load = next(load for load in reader.op.loads if load.tensor is source.tensor)
    names = [axis.name for axis in source.op.axes] or [
        text if (text := str(index)).isidentifier() else f"i{number}"
        for number, index in enumerate(load.operands)
    ]
    return tuple(map(Variable, names, source.tensor.shape))
