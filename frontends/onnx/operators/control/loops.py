"""Loop and Scan. A long one is a recurrence if it can be. Otherwise its body is copied for each step."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from .....compiler import nn
from .....compiler.language.expression import Expression, Operand
from .....compiler.language.functions import cast
from .....compiler.language.linear import Extent
from .....compiler.language.sizes import is_sized
from .....compiler.language.tensor import Tensor
from .....compiler.nn.stages import stage
from .....runtime.dtypes import DType
from .....runtime.errors import DefinitionError
from .....runtime.module.arguments import Array
from ... import limits
from ...builder import size_of
from ...registry import NodeContext, lowering, refuse
from ...values import Subgraph, Value, kind_of
from ..common import axis_of


def _tensor(value: Value, what: str) -> Tensor:
    return (
        value if isinstance(value, Tensor) else refuse(f"{what} is {kind_of(value)}, but must be a tensor.")
    )


def _stacked(steps: Sequence[Value]) -> Tensor | Array:
    tensors = [_tensor(each, "a scan output") for each in steps]
    if not size_of(tensors[0]):
        return np.empty((len(tensors), *tensors[0].shape), tensors[0].dtype.numpy)
    return nn.concat([nn.unsqueeze(each, 0) for each in tensors], name="stacked")


def _check_steps(count: int) -> None:
    if count > limits.UNROLLED_STEPS:
        refuse(f"it must be unrolled, and is past the limit of {limits.UNROLLED_STEPS:,} steps for that.")


def _as_recurrence(
    node: NodeContext, count: Extent, initial: Sequence[Value], body: Callable[..., Sequence[Value]]
) -> list[Tensor] | None:
    """The last states and the scan outputs of `body(t, *states)`, or None if the steps must be unrolled.

    They must be if they differ in their shapes, or hold what a recurrence cannot.
    """
    if (not is_sized(count) and count <= limits.PREFERRED_STEPS) or not all(
        isinstance(each, Tensor) and size_of(each) for each in initial
    ):
        return None
    faults: list[str] = []

    def step(t: Expression, *states: Tensor) -> list[Tensor]:
        with node.assertions_inside() as assertions:
            results = [_tensor(each, "an output of its body") for each in body(t, *states)]
        faults.extend(assertions.values())
        return [*results, *assertions]

    try:
        results = nn.recurrence(count, [_tensor(each, "a state") for each in initial], step, name="steps")
    except DefinitionError:
        return None
    for fault in reversed(faults):
        node.assertions[nn.all(results.pop())] = fault
    return [_row(each, count - 1) for each in results[: len(initial)]] + results[len(initial) :]


def _row(x: Tensor, position: Operand) -> Tensor:
    return stage(x.shape[1:], lambda index: x[position, *index], "row")


@lowering("Loop", takes_empty=True, folds=False)
def loop(
    node: NodeContext, count: int | None, condition: Tensor | None, *initial: Value, body: Subgraph
) -> tuple[Value, ...]:
    """The body's condition counts only if the node has one too."""
    if count is None and condition is None:
        refuse("it has neither a count nor a condition, so it never ends.")
    true, states = node.constant(True, DType.BOOL), list(initial)

    def always(t: Expression, *states: Tensor) -> Sequence[Value]:
        goes_on, *results = body(stage((), lambda _: cast(t, DType.INT64), "step"), true, *states)
        if condition is not None and not all(
            np.all(node.known(_tensor(each, "a condition"))) for each in (condition, goes_on)
        ):
            refuse("its condition may end it early.")
        return results

    if count is not None and (whole := _as_recurrence(node, count, initial, always)):
        return tuple(whole)
    steps: list[Sequence[Value]] = []
    for step in itertools.count() if count is None else range(count):
        if condition is not None and not node.needed(condition, "its condition").item():
            break
        _check_steps(step + 1)
        goes_on, *results = body(node.constant(step, DType.INT64), true, *states)
        if len(results) < len(states):
            refuse(f"its body must have at least {1 + len(states)} outputs, but has {1 + len(results)}.")
        if condition is None or goes_on is true:
            # Only the count can end it, so one that is too large is refused after one step.
            _check_steps(refuse("its body's condition never changes.") if count is None else count)
        else:
            condition = _tensor(goes_on, "its body's condition")
        states = results[: len(states)]
        steps.append(results[len(states) :])
    if steps or len(node.wanted) <= len(states):
        return *states, *map(_stacked, zip(*steps, strict=True))
    # Only the body can tell the shapes of scan outputs with no rows.
    with node.assertions_inside():
        kept = body(node.constant(0, DType.INT64), true, *states)[1 + len(states) :]
    rows = [_tensor(each, "a scan output") for each in kept]
    return *states, *(np.empty((0, *each.shape), each.dtype.numpy) for each in rows)


@lowering("Scan")
def scan(
    node: NodeContext,
    *inputs: Tensor | None,
    body: Subgraph,
    num_scan_inputs: int,
    directions: list[int] | None = None,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
) -> tuple[Value, ...]:
    if node.opset < 9:
        # The first input was the sequences' lengths, and all others had a batch axis first.
        lengths, *batches = inputs
        if lengths is not None:
            refuse("its input sequence_lens is not supported.")
        rows = zip(*(_unstacked(each) for each in batches if each), strict=True)
        given = {"body": body, "num_scan_inputs": num_scan_inputs, "scan_input_directions": directions}
        each_row = [scan(replace(node, opset=9), *row, **given) for row in rows]  # type: ignore[arg-type]
        return tuple(map(_stacked, zip(*each_row, strict=True)))
    tensors = [each or refuse("none of its inputs may be omitted.") for each in inputs]
    initial, sequences = tensors[:-num_scan_inputs], tensors[-num_scan_inputs:]
    for number, (x, axis, backwards) in enumerate(_with(sequences, scan_input_axes, scan_input_directions)):
        sequences[number] = _oriented(_moved(x, axis_of(x, axis), 0), backwards)
    if len({each.shape[0] for each in sequences}) != 1:
        refuse(f"its scan inputs must have one length, but have {[each.shape[0] for each in sequences]}.")
    results = _scanned(node, body, initial, sequences)
    kept = _with(results[len(initial) :], scan_output_axes, scan_output_directions)
    return *results[: len(initial)], *(
        _moved(_oriented(x, back), 0, axis_of(x, axis)) for x, axis, back in kept
    )


def _scanned(
    node: NodeContext, body: Subgraph, initial: list[Tensor], sequences: list[Tensor]
) -> list[Tensor]:
    """The last states, and then the scan outputs."""

    def step(t: Expression, *states: Tensor) -> Sequence[Value]:
        return body(*states, *(_row(each, t) for each in sequences))

    if whole := _as_recurrence(node, sequences[0].shape[0], initial, step):
        return whole
    _check_steps(sequences[0].shape[0])
    states, steps = initial, []
    for rows in zip(*map(_unstacked, sequences), strict=True):
        results = [_tensor(each, "an output of its body") for each in body(*states, *rows)]
        states = results[: len(states)]
        steps.append(results[len(states) :])
    return [*states, *(_tensor(_stacked(each), "a scan output") for each in zip(*steps, strict=True))]


def _unstacked(x: Tensor) -> list[Tensor]:
    return [nn.squeeze(each, 0) for each in nn.split(x, x.shape[0])]


def _with(
    tensors: Sequence[Tensor], axes: list[int] | None, directions: list[int] | None
) -> list[tuple[Tensor, int, int]]:
    return list(zip(tensors, axes or [0] * len(tensors), directions or [0] * len(tensors), strict=True))


def _moved(x: Tensor, source: int, destination: int) -> Tensor:
    order = [axis for axis in range(len(x.shape)) if axis != source]
    return nn.transpose(x, [*order[:destination], source, *order[destination:]])


def _oriented(x: Tensor, backwards: int) -> Tensor:
    return nn.slice(x, step=-1, axis=0) if backwards else x
