"""Recognising attention: a product, a softmax along one of its axes, and a product that sums over that."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...compiler.analysis.followers import Definitions, find_follower
from ...compiler.analysis.masks import unmasking_conditions
from ...compiler.language.expression import Operation, loads, variables
from ...compiler.language.linear import Variable
from ...compiler.language.ordered.recurrences import steps_among
from ...compiler.language.sizes import usual
from ...compiler.language.tensor import Tensor
from ...compiler.language.workload import Workload

#: Fewer queries than this, as when a decoder takes one step, are not worth taking in blocks.
FEWEST_QUERIES = 8
_MOST_STAGES = 16


@dataclass(frozen=True)
class Attention:
    #: From the scores to the result, producers first. Only the result is read by any other stage.
    stages: tuple[Tensor, ...]
    mixed: Tensor
    #: The result's axis that counts the queries. Every stage has it. None if there are only a few.
    query: Variable | None
    #: The sums of exponentials, if they are all that needs the maximum. A running softmax can then keep them.
    sums: tuple[Tensor, ...]
    #: Whether a condition on indices masks some keys for some queries.
    is_masked: bool

    @property
    def scores(self) -> Tensor:
        return self.stages[0]

    @property
    def result(self) -> Tensor:
        return self.stages[-1]


def find_attentions(workload: Workload, *, needs_queries: bool = True) -> list[Attention]:
    if sum(map(is_product, workload.tensors)) < 2:
        return []
    readers: dict[Tensor, list[Tensor]] = defaultdict(list)
    for tensor in workload.tensors:
        for source in tensor.sources:
            readers[source].append(tensor)
    found, taken = [], set(steps_among(workload.tensors))
    for scores in filter(is_product, workload.tensors):
        attention = None if scores in taken else _from_scores(scores, workload, readers)
        if attention and (attention.query or not needs_queries) and taken.isdisjoint(attention.stages):
            found.append(attention)
            taken.update(attention.stages)
    return found


def is_product(op: Tensor) -> bool:
    is_sum = op.reduction is not None and op.reduction.kind == "sum" and len(op.reduce_axes) == 1
    return is_sum and op.dtype.is_float and isinstance(op.body, Operation) and op.body.name == "multiply"


def _from_scores(
    scores: Tensor, workload: Workload, readers: Mapping[Tensor, list[Tensor]]
) -> Attention | None:
    after, mixed = [scores], None
    for stage in after:
        if stage is not scores and is_product(stage):
            mixed = mixed or stage
        elif len(after) <= _MOST_STAGES and (mixed is None or mixed not in stage.sources):
            after += [reader for reader in readers[stage] if reader not in after]
    if mixed is None:
        return None
    result = mixed
    while (
        result not in workload.outputs and len(readers[result]) == 1 and _renames(readers[result][0], result)
    ):
        after.append(result := readers[result][0])
    stages = tuple(tensor for tensor in workload.tensors if tensor in after)
    peaks = [stage for stage in stages if stage.reduction and stage.reduction.kind == "max"]
    if (
        stages[-1] is not result
        or len(peaks) != 1
        or any(stage.is_ordered or len(stage.reduce_axes) > 1 for stage in stages)
        or any(stage in workload.outputs or not set(readers[stage]) <= set(stages) for stage in stages[:-1])
        or any(None in load.forms for stage in stages for load in stage.loads if load.tensor in stages)
    ):
        return None
    sums = [stage for stage in stages[1:] if stage.reduction and stage is not peaks[0]]
    followers = [each for each in map(find_follower, sums) if each and each.kind == "softmax"]
    # The maximum is known only after the last key, so nothing may need it for one key alone, but the sums.
    may_run = len(followers) == len(sums) and all(
        set(stages).isdisjoint(load.tensor for load in loads(each.payload)) for each in followers
    )
    is_masked = bool(unmasking_conditions(peaks[0].expressions[0]))
    return Attention(stages, mixed, _query_axis(stages, mixed), tuple(sums) if may_run else (), is_masked)


def _renames(stage: Tensor, source: Tensor) -> bool:
    """Whether an elementwise stage takes each element of the source once, with its axes in any order."""
    own = {axis.form for axis in stage.axes if axis.form.terms}
    reads = [load for load in stage.loads if load.tensor is source]
    is_plain = all({form for form in load.forms if form is None or form.terms} == own for load in reads)
    is_whole = math.prod(stage.capacity) == math.prod(source.capacity)
    return is_plain and is_whole and not (stage.reduction or stage.is_ordered)


def _query_axis(stages: Sequence[Tensor], mixed: Tensor) -> Variable | None:
    """The longest axis that every stage has, and on which only one factor of each product depends."""
    followed = followed_axes(stages)

    def counts_queries(axis: Variable) -> bool:
        own = [[each for each in stage.axes if followed.get(each) is axis] for stage in stages]
        return all(len(axes) == 1 for axes in own) and all(
            sum(
                own[stages.index(product)][0] in variables(factor)
                for factor in product.expressions[0].operands
            )
            == 1
            for product in (stages[0], mixed)
        )

    candidates = [
        axis for axis in stages[-1].axes if usual(axis.extent) >= FEWEST_QUERIES and counts_queries(axis)
    ]
    return max(reversed(candidates), key=lambda axis: usual(axis.extent), default=None)


def followed_axes(
    stages: Sequence[Tensor], definitions: Definitions = lambda tensor: tensor
) -> dict[Variable, Variable]:
    """For an axis of any of these stages, the axis of the last by which all its readers index it, if any."""
    *others, last = map(definitions, stages)
    followed, later = {axis: axis for axis in last.axes}, [last]
    for stage, op in zip(reversed(stages[:-1]), reversed(others), strict=True):
        reads = [(reader, load) for reader in later for load in reader.loads if load.tensor is stage]
        for dimension, axis in enumerate(op.axes):
            indices = {
                next((followed.get(own) for own in reader.axes if own.form == load.forms[dimension]), None)
                for reader, load in reads
            }
            if axis.form.terms and len(indices) == 1 and (source := indices.pop()):
                followed[axis] = source
        later += [op] * bool(reads)
    return followed
