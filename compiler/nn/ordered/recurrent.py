"""Recurrent layers: one direction of one layer, on x of shape (length, batch, features).

The gates' weights are stacked in PyTorch's order. The product with x does not depend on the state, so it is
one matrix product ahead of the steps. All is computed in 32 bits or more, and rounded at the end.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...language import functions, reductions
from ...language.expression import Expression
from ...language.functions import cast, if_then_else
from ...language.reductions import reduce_axis
from ...language.tensor import Tensor, compute
from .. import arguments
from ..arguments import operator
from ..precision import working_dtype
from .recurrence import recurrence

Activation = Callable[[Expression], Expression]
#: One element of a state, given its batch index and its feature.
_Element = Callable[[Expression, Expression], Expression]


@operator
def rnn(
    x: Tensor,
    weight: Tensor,
    recurrent_weight: Tensor,
    bias: Tensor | None = None,
    recurrent_bias: Tensor | None = None,
    *,
    hidden: Tensor | None = None,
    lengths: Tensor | None = None,
    reverse: bool = False,
    clip: float | None = None,
    activation: Activation = functions.tanh,
    name: str = "rnn",
) -> tuple[Tensor, ...]:
    """An Elman layer: every step's output, and the last hidden state.

    A sequence stops at its entry in `lengths`, and its outputs past that are 0. `clip` bounds the argument of
    each activation.
    """
    layer = _Layer(1, x, weight, recurrent_weight, bias, recurrent_bias, lengths, reverse, name)
    (activate,) = _clipped([activation], 1, clip)
    inputs = layer.projection(bias, recurrent_bias)

    def step(t: Expression, hidden: Tensor) -> list[Tensor]:
        total = layer.product(hidden, lambda b, g: inputs[t, b, g])
        return [layer.next_state(t, hidden, lambda b, h: activate(total[b, h]))]

    return layer.run(step, hidden=hidden)


@operator
def gru(
    x: Tensor,
    weight: Tensor,
    recurrent_weight: Tensor,
    bias: Tensor | None = None,
    recurrent_bias: Tensor | None = None,
    *,
    hidden: Tensor | None = None,
    lengths: Tensor | None = None,
    reverse: bool = False,
    clip: float | None = None,
    activations: Sequence[Activation] = (functions.sigmoid, functions.tanh),
    linear_before_reset: bool = True,
    name: str = "gru",
) -> tuple[Tensor, ...]:
    """As `rnn`, with the gates reset, update and new. The reset gate scales the recurrent product, as in
    PyTorch, or without `linear_before_reset` the state that goes into it.
    """
    layer = _Layer(3, x, weight, recurrent_weight, bias, recurrent_bias, lengths, reverse, name)
    gate, activate = _clipped(activations, 2, clip)
    is_linear = arguments.flag("linear_before_reset", linear_before_reset)
    inputs, width = layer.projection(bias), layer.width

    def step(t: Expression, hidden: Tensor) -> list[Tensor]:
        total = layer.product(hidden, lambda b, g: layer.entry(recurrent_bias, g), range(2 + is_linear))

        def opening(b: Expression, g: Expression) -> Expression:
            return gate(inputs[t, b, g] + total[b, g])

        if not is_linear:
            reset = compute(hidden.shape, lambda b, h: opening(b, h) * hidden[b, h], f"{name}_reset")
            late = layer.product(reset, lambda b, g: layer.entry(recurrent_bias, g), range(2, 3))

        def element(b: Expression, h: Expression) -> Expression:
            recurrent = opening(b, h) * total[b, 2 * width + h] if is_linear else late[b, h]
            new, update = activate(inputs[t, b, 2 * width + h] + recurrent), opening(b, width + h)
            return (1 - update) * new + update * hidden[b, h]

        return [layer.next_state(t, hidden, element)]

    return layer.run(step, hidden=hidden)


@operator
def lstm(
    x: Tensor,
    weight: Tensor,
    recurrent_weight: Tensor,
    bias: Tensor | None = None,
    recurrent_bias: Tensor | None = None,
    *,
    hidden: Tensor | None = None,
    cell: Tensor | None = None,
    lengths: Tensor | None = None,
    reverse: bool = False,
    clip: float | None = None,
    activations: Sequence[Activation] = (functions.sigmoid, functions.tanh, functions.tanh),
    peepholes: Tensor | None = None,
    coupled: bool = False,
    name: str = "lstm",
) -> tuple[Tensor, ...]:
    """As `rnn`, with the gates input, forget, cell and output, and the last cell state as a third result.

    `peepholes` weigh the cell in the input, forget and output gates. If `coupled`, forget is 1 - input.
    """
    layer = _Layer(4, x, weight, recurrent_weight, bias, recurrent_bias, lengths, reverse, name)
    gate, activate, _ = _clipped(activations, 3, clip)
    inputs, width, coupled = (
        layer.projection(bias, recurrent_bias),
        layer.width,
        arguments.flag("coupled", coupled),
    )
    arguments.vectors(3 * width, peepholes=peepholes)

    def step(t: Expression, hidden: Tensor, cell: Tensor) -> list[Tensor]:
        total = layer.product(hidden, lambda b, g: inputs[t, b, g])

        def opening(number: int, seen: Tensor, b: Expression, h: Expression) -> Expression:
            value = total[b, number * width + h]
            if peepholes is not None:
                value += layer.entry(peepholes, min(number, 2) * width + h) * seen[b, h]
            return gate(value)

        def remembered(b: Expression, h: Expression) -> Expression:
            admitted = opening(0, cell, b, h)
            kept = 1 - admitted if coupled else opening(1, cell, b, h)
            return kept * cell[b, h] + admitted * activate(total[b, 2 * width + h])

        new = layer.next_state(t, cell, remembered)
        return [
            layer.next_state(t, hidden, lambda b, h: opening(3, new, b, h) * activations[2](new[b, h])),
            new,
        ]

    return layer.run(step, hidden=hidden, cell=cell)


def _clipped(activations: Sequence[Activation], count: int, clip: float | None) -> list[Activation]:
    if (
        not isinstance(activations, Sequence)
        or len(activations) != count
        or not all(map(callable, activations))
    ):
        arguments.refuse(f"expected {count} activations such as kf.tanh, but got {activations!r:.80}.")
    if clip is None:
        return list(activations)
    bound = arguments.real("clip", clip)

    def clipped(activation: Activation) -> Activation:
        return lambda value: activation(functions.clip(value, -bound, bound))

    return list(map(clipped, activations))


@dataclass
class _Layer:
    """What the kinds of layer share."""

    gates: int
    x: Tensor
    weight: Tensor
    recurrent_weight: Tensor
    bias: Tensor | None
    recurrent_bias: Tensor | None
    lengths: Tensor | None
    reverse: bool
    name: str

    def __post_init__(self) -> None:
        arguments.floats(x=self.x, weight=self.weight, recurrent_weight=self.recurrent_weight)
        if len(self.x.shape) != 3:
            arguments.refuse(f"x must have shape (length, batch, features), but has {self.x.shape}.")
        arguments.least_rank(2, recurrent_weight=self.recurrent_weight)
        self.length, self.batch, features = self.x.shape
        self.width, self.dtype = self.recurrent_weight.shape[-1], working_dtype(self.x.dtype)
        rows = self.gates * self.width
        _check_shapes((rows, self.width), recurrent_weight=self.recurrent_weight)
        _check_shapes((rows, features), weight=self.weight)
        _check_shapes((rows,), bias=self.bias, recurrent_bias=self.recurrent_bias)
        _check_shapes((self.batch,), lengths=self.lengths)
        if self.lengths is not None and not self.lengths.dtype.is_integer:
            arguments.refuse(f"lengths must have an integer dtype, but is {self.lengths.dtype}.")

    def entry(self, tensor: Tensor | None, *index: Expression) -> Expression:
        """An element in the working dtype. A tensor that was left out holds zeros."""
        return cast(0 if tensor is None else tensor[index], self.dtype)

    def projection(self, *biases: Tensor | None) -> Tensor:
        k = reduce_axis(self.x.shape[2])

        def element(t: Expression, b: Expression, g: Expression) -> Expression:
            given = [self.entry(each, g) for each in biases if each is not None]
            init = sum(given[1:], given[0]) if given else None
            return reductions.sum(self.entry(self.x, t, b, k) * self.entry(self.weight, g, k), k, init=init)

        return compute((self.length, self.batch, self.weight.shape[0]), element, f"{self.name}_inputs")

    def product(self, state: Tensor, init: _Element, gates: range | None = None) -> Tensor:
        """`init` plus the state times the recurrent weights of some gates; by default, of all."""
        gates, k = gates or range(self.gates), reduce_axis(self.width)

        def element(b: Expression, g: Expression) -> Expression:
            row = gates.start * self.width + g
            return reductions.sum(
                state[b, k] * self.entry(self.recurrent_weight, row, k), k, init=init(b, row)
            )

        return compute((self.batch, len(gates) * self.width), element, f"{self.name}_gates")

    def next_state(self, t: Expression, old: Tensor, new: _Element) -> Tensor:
        return compute(
            old.shape, lambda b, h: self._while_running(t, b, new(b, h), old[b, h]), f"new_{old.name}"
        )

    def run(self, step: Callable[..., Sequence[Tensor]], **initial: Tensor | None) -> tuple[Tensor, ...]:
        """The outputs, and the last value of each state."""
        shape, dtype, reverse = (
            (self.batch, self.width),
            self.x.dtype,
            arguments.flag("reverse", self.reverse),
        )
        _check_shapes(shape, **initial)

        def first(label: str) -> Tensor:
            return compute(shape, lambda b, h: self.entry(initial[label], b, h), label)

        def last(label: str, states: Tensor) -> Tensor:
            end = 0 if reverse else self.length - 1
            return compute(shape, lambda b, h: cast(states[end, b, h], dtype), f"{self.name}_{label}")

        def output(t: Expression, b: Expression, h: Expression) -> Expression:
            return self._while_running(t, b, cast(histories[0][t, b, h], dtype), cast(0, dtype))

        histories = recurrence(
            self.length, list(map(first, initial)), step, reverse=reverse, name=f"{self.name}_steps"
        )
        return compute((self.length, *shape), output, self.name), *map(last, initial, histories)

    def _while_running(
        self, t: Expression, b: Expression, value: Expression, after: Expression
    ) -> Expression:
        return value if self.lengths is None else if_then_else(t < self.lengths[b], value, after)


def _check_shapes(shape: tuple[int, ...], **given: Tensor | None) -> None:
    for name, tensor in given.items():
        if tensor is not None and tensor.shape != shape:
            arguments.refuse(f"{name} must have shape {shape}, but has {tensor.shape}.")
