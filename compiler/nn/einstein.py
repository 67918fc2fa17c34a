"""Einstein summation, as a chain of contractions of two operands each."""

import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ...runtime.dtypes import DType
from ..language.expression import Expression
from ..language.sizes import capacity
from ..language.tensor import Tensor
from . import arguments
from .arguments import operator
from .precision import sum_dtype, widened, working_dtype
from .products import contraction
from .stages import Indices, broadcast_load, stage

_SUBSCRIPTS = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


@dataclass(frozen=True, eq=False)
class _Factor:
    """An operand, with a label for each axis: a letter, or e1, e2, ... from the end of an ellipsis."""

    tensor: Tensor
    labels: list[str]


@operator
def einsum(equation: str, *operands: Tensor, name: str = "einsum") -> Tensor:
    """numpy.einsum, as in `einsum("...ik,...jk->...ij", a, b)`.

    Of three or more operands, the pair with the smallest result is contracted first, and so on.
    """
    tensors = arguments.tensors("operands", operands)
    factors, result = _parse(equation, tensors)
    extents, dtype = _extents(factors), sum_dtype(*tensors)

    def needed(pair: Sequence[_Factor]) -> list[str]:
        elsewhere = set(result).union(*(factor.labels for factor in factors if factor not in pair))
        return [label for label in _labels(pair) if label in elsewhere]

    while len(factors) > 2:
        pairs = itertools.combinations(factors, 2)
        pair = min(pairs, key=lambda pair: math.prod(capacity(extents[label]) for label in needed(pair)))
        labels = needed(pair)
        partial = _contract(pair, labels, extents, working_dtype(dtype), f"{name}_part")
        factors = [_Factor(partial, labels), *(factor for factor in factors if factor not in pair)]
    if len(factors) == 1 and set(factors[0].labels) == set(result):
        # Nothing is summed or multiplied, so this is a view: a transpose or a diagonal.
        (only,) = factors
        if only.labels == result:
            return only.tensor
        shape = [extents[label] for label in result]
        return stage(
            shape, lambda at: only.tensor[tuple(at[result.index(each)] for each in only.labels)], name
        )
    return _contract(factors, result, extents, dtype, name)


def _labels(factors: Sequence[_Factor]) -> list[str]:
    return list(dict.fromkeys(label for factor in factors for label in factor.labels))


def _contract(
    factors: Sequence[_Factor], result: list[str], extents: dict[str, int], dtype: DType, name: str
) -> Tensor:
    over = {label: extents[label] for label in _labels(factors) if label not in result}

    def term(index: Indices, position: Indices) -> Expression:
        at = dict(zip([*result, *over], index + position, strict=True))
        values = [
            widened(broadcast_load(each.tensor, [at[label] for label in each.labels])) for each in factors
        ]
        return functools.reduce(lambda a, b: a * b, values)

    return contraction([extents[label] for label in result], over, term, dtype, name, result)


def _parse(equation: str, tensors: list[Tensor]) -> tuple[list[_Factor], list[str]]:
    """The labelled operands, and the labels of the result."""
    if not isinstance(equation, str):
        arguments.refuse(f'equation must be text such as "ik,kj->ij", but is {equation!r:.80}.')
    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(parts := left.split(",")) != len(tensors):
        arguments.refuse(f"equation {equation!r:.80} is for {len(parts)} operands, not {len(tensors)}.")
    factors = [
        _Factor(each, _expand(part, len(each.shape))) for part, each in zip(parts, tensors, strict=True)
    ]
    for part, factor in zip(parts, factors, strict=True):
        if len(factor.labels) != len(factor.tensor.shape):
            arguments.refuse(f"subscripts {part!r:.80} of equation do not fit shape {factor.tensor.shape}.")
    uses = Counter(label for factor in factors for label in factor.labels)
    unnamed = sum(len(label) > 1 for label in uses)
    if not arrow:
        right = "..." + "".join(sorted(label for label in uses if len(label) == 1 and uses[label] == 1))
    result = _expand(right, len(right.replace(".", "")) + unnamed)
    if len(set(result)) < len(result) or not set(result) <= set(uses):
        arguments.refuse(
            f"the result of equation {equation!r:.80} must have different subscripts of its operands."
        )
    return factors, result


def _expand(subscripts: str, rank: int) -> list[str]:
    if not (match := _SUBSCRIPTS.fullmatch(subscripts)):
        arguments.refuse(
            f"subscripts {subscripts!r:.80} of equation must be letters and at most one ellipsis."
        )
    before, ellipsis, after = match.groups()
    count = rank - len(before) - len(after) if ellipsis else 0
    return [*before, *(f"e{number}" for number in range(count, 0, -1)), *after]


def _extents(factors: list[_Factor]) -> dict[str, int]:
    extents: dict[str, int] = {}
    for factor in factors:
        own: dict[str, int] = {}
        for label, extent in zip(factor.labels, factor.tensor.shape, strict=True):
            known = extents.get(label, 1)
            # An extent of 1 broadcasts between operands, but a diagonal must be square.
            if own.setdefault(label, extent) != extent or (known != extent and 1 not in (known, extent)):
                subscript = label if len(label) == 1 else "..."
                arguments.refuse(
                    f"subscript {subscript} of equation stands for extents {known} and {extent}."
                )
            extents[label] = extent if known == 1 else known
    return extents
