"""Checking a whole model against its reference evaluation.

Each kernel is checked by itself, within rigorous bounds. This check is for what lies between the kernels: the
rewrites, the packed weights and the memory plan. Faults there are gross, so its tolerances are simple.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...compiler.graph.graph import Graph, Precision
from ...compiler.language.expression import Operation, nodes
from ...compiler.language.tensor import Tensor
from ...rpc.case import Case
from ...rpc.compare import Tolerance, compare
from ...rpc.measurement import Cause, Failure
from ...runtime.dtypes import DType
from ...runtime.errors import ArgumentError
from ...runtime.module.arguments import Array
from ...runtime.module.manifest import Parameter
from .inputs import index_extents

# How far an element may be off, as a share of its output's largest value, by the model's coarsest float.
_SHARES = {DType.BFLOAT16: 0.1, DType.FLOAT16: 0.02}
_SHARE = 1e-3
# TF32 has the fraction bits of float16.
_ROUNDED_AS = {
    Precision.BFLOAT16: DType.BFLOAT16,
    Precision.FLOAT16: DType.FLOAT16,
    Precision.TF32: DType.FLOAT16,
}
# Behind a step, the root mean square of the error may be this share of the output's. Rounding gives a few
# per cent in a quantised network, and unrelated values give more than 1.
_ROOT_MEAN_SQUARE_SHARE = 0.25
# An output of indices or truth values needs this many elements before most of them differing proves a fault.
_MANY = 16
_ROUNDINGS = {"floor", "ceil", "trunc", "nearbyint"}


@dataclass(frozen=True)
class Verdict:
    failure: Failure | None = None
    #: The largest error of any float output, as a share of that output's largest value.
    error: float | None = None
    #: What could not be checked element by element, in words.
    unchecked: str | None = None


class ModelCheck:
    """The outputs that a model must give on one set of inputs.

    An output is behind a *step* if a rounded float on its way is quantised, compared or searched for its
    maximum. A right program may land on the other side of that step, so no bound holds for one element.
    """

    def __init__(self, graph: Graph, inputs: Sequence[Array], sizes: Mapping[str, int] = {}) -> None:
        """The graph's shapes are fixed. `sizes` are the run-time sizes that it has been given."""
        self.inputs, self.sizes = tuple(inputs), sizes
        dtypes = {
            _ROUNDED_AS.get(graph.precision, DType.FLOAT32),
            *(tensor.dtype for tensor in graph.tensors),
        }
        self.share = max(_SHARES.get(dtype, _SHARE) for dtype in dtypes)
        behind_steps = _behind_steps(graph)
        self._outputs = [
            _Output(output.name, np.array(expected, order="C"), self.share, tensor in behind_steps)
            for (output, tensor), expected in zip(graph.outputs.items(), graph.evaluate(inputs), strict=True)
        ]

    def judge(self, outputs: Sequence[Array]) -> Verdict:
        verdicts = [output.judge(actual) for output, actual in zip(self._outputs, outputs, strict=True)]
        return Verdict(
            next(filter(None, (each.failure for each in verdicts)), None),
            max((each.error for each in verdicts if each.error is not None), default=None),
            _joined([each.unchecked for each in verdicts if each.unchecked]),
        )

    def as_case(self) -> tuple[Case, str | None]:
        """The check for a user's own runner, and what it leaves out. A case bounds single elements."""
        outputs = self._outputs
        tolerances = [math.inf if each.is_behind_step else each.tolerance for each in outputs]
        case = Case(
            self.inputs,
            [each.expected for each in outputs],
            tolerances,
            [each.name for each in outputs],
            self.sizes,
        )
        left_out = [
            f"{each.name} was not checked, as rounding can flip a step before it"
            for each in outputs
            if each.is_behind_step
        ]
        return case, _joined(left_out)


@dataclass(frozen=True)
class _Output:
    name: str
    expected: Array
    share: float
    is_behind_step: bool

    @property
    def _is_float(self) -> bool:
        return DType(self.expected.dtype.name).is_float

    @property
    def _largest(self) -> float:
        sizes = np.abs(self.expected.astype(np.float64))
        return float(sizes.max(initial=0.0, where=np.isfinite(sizes)))

    @property
    def tolerance(self) -> float:
        return self.share * self._largest if self._is_float else 0.0

    def judge(self, actual: Array) -> Verdict:
        finite = np.isfinite(self.expected.astype(np.float64))
        wanted = self.expected[finite].astype(np.float64)
        errors = np.abs(actual[finite].astype(np.float64) - wanted)
        error = float(errors.max(initial=0.0)) / (self._largest or 1.0) if self._is_float else None
        wrong = compare(self.name, actual, self.expected, Tolerance(absolute=self.tolerance))
        if not wrong:
            is_vacuous = 2 * wanted.size < self.expected.size
            return Verdict(
                None, error, f"most of {self.name} is not finite on these inputs" if is_vacuous else None
            )
        if self.is_behind_step and (unchecked := self._excuse(wanted, errors)):
            return Verdict(None, error, unchecked)
        return Verdict(Failure(Cause.WRONG_OUTPUT, wrong.message))

    def _excuse(self, wanted: Array, errors: Array) -> str | None:
        """How the output differs, if flipped steps can explain that."""
        if not wanted.size:
            return None
        is_quantised = self.expected.dtype.kind in "iu" and self.expected.itemsize <= 2
        if self._is_float or is_quantised:
            # Quantised values lie around their zero point, and may always be one off.
            size = (
                max(float(wanted.std()), 1 / _ROOT_MEAN_SQUARE_SHARE)
                if is_quantised
                else _root_mean_square(wanted)
            )
            share = _root_mean_square(errors) / size if size else math.inf
            return (
                f"{self.name} was checked only as a whole, as rounding can flip a step before it: its root "
                f"mean square error is {share:.2%}, and {_ROOT_MEAN_SQUARE_SHARE:.0%} is allowed"
                if share <= _ROOT_MEAN_SQUARE_SHARE
                else None
            )
        differing = int(np.count_nonzero(errors))
        if errors.size >= _MANY and 2 * differing > errors.size:
            return None
        return (
            f"{differing:,} of the {errors.size:,} elements of {self.name} differ, as they may at a near tie"
        )


def _root_mean_square(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def _joined(notes: Sequence[str], most: int = 3) -> str | None:
    others = [f"and likewise {len(notes) - most} more outputs"] if len(notes) > most else []
    return "; ".join([*notes[:most], *others]) or None


def _behind_steps(graph: Graph) -> set[Tensor]:
    # A float that comes from integers alone, such as an attention mask, is the same in every program.
    rounded = {tensor for tensor in graph.inputs if tensor.dtype.is_float}
    varying, behind = set(graph.inputs), set[Tensor]()
    for stage in graph.stages:
        if varying.isdisjoint(stage.sources):
            continue
        varying.add(stage)
        reads_rounded = not rounded.isdisjoint(stage.sources)
        if stage.dtype.is_float and (reads_rounded or stage.reduction or stage.is_ordered):
            rounded.add(stage)
        if not behind.isdisjoint(stage.sources) or (reads_rounded and _has_step(stage)):
            behind.add(stage)
    return behind


def _has_step(stage: Tensor) -> bool:
    return not stage.dtype.is_float or any(
        node.name in _ROUNDINGS
        or (node.name == "cast" and node.operands[0].dtype.is_float > node.dtype.is_float)
        for node in nodes(*stage.expressions)
        if isinstance(node, Operation)
    )


def model_inputs(graph: Graph, given: Mapping[Tensor, Array]) -> list[Array]:
    """The given inputs, and random ones for the rest, such that the model's assertions hold."""
    broken = None
    for drawn in _random_inputs(graph):
        inputs = [given[tensor] if tensor in given else drawn[tensor] for tensor in graph.inputs]
        if not (broken := _broken_assertion(graph, inputs)):
            return inputs
        if len(given) == len(graph.inputs):
            raise ArgumentError(f"{graph.name} refuses these inputs: {broken}")
    raise ArgumentError(
        f"{graph.name} refuses random inputs: {broken}\nGive real ones, with inputs= or --inputs."
    )


def _random_inputs(graph: Graph) -> Iterator[dict[Tensor, Array]]:
    """Integers first cover what they index, and are otherwise 0 or 1, as in a mask. Then they get plainer."""
    random, extents = np.random.default_rng(0), index_extents(graph.tensors)

    def draw(tensor: Tensor, low: int, high: float) -> Array:
        values: Any
        if tensor.dtype.is_float:
            values = random.random(tensor.shape)
        else:
            values = random.integers(low, int(min(high, tensor.dtype.limits[1])), tensor.shape, endpoint=True)
        return np.asarray(values).astype(tensor.dtype.numpy)

    yield {tensor: draw(tensor, 0, extents.get(tensor, 2) - 1) for tensor in graph.inputs}
    for low, high in ((0, 1), (1, 1), (0, 0)):
        yield {tensor: draw(tensor, low, high) for tensor in graph.inputs}


def _broken_assertion(graph: Graph, inputs: Sequence[Array]) -> str | None:
    outputs = {
        Parameter(str(number), each.shape, each.dtype): each for number, each in enumerate(graph.assertions)
    }
    truths = replace(graph, outputs=outputs).evaluate(inputs)
    return next(
        (text for text, holds in zip(graph.assertions.values(), truths, strict=True) if not holds), None
    )
