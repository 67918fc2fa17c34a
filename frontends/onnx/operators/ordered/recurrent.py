"""RNN, GRU and LSTM. Each direction is a layer of kf.nn, whose gates are in another order."""

from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack

from .....compiler import nn
from .....compiler.language import functions
from .....compiler.language.expression import Expression
from .....compiler.language.functions import if_then_else
from .....compiler.language.tensor import Tensor
from .....compiler.nn.ordered.recurrent import Activation
from ...registry import NodeContext, lowering, refuse
from ..common import chosen
from ..indexing import check_range

#: Each activation, with the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Expression], tuple[float, ...]]] = {
    "relu": (lambda x: functions.maximum(x, 0), ()),
    "tanh": (functions.tanh, ()),
    "sigmoid": (functions.sigmoid, ()),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "leakyrelu": (lambda x, alpha: if_then_else(x >= 0, x, alpha * x), (0.01,)),
    "thresholdedrelu": (lambda x, alpha: if_then_else(x >= alpha, x, 0), (1.0,)),
    "scaledtanh": (lambda x, alpha, beta: alpha * functions.tanh(beta * x), (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: functions.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
    "elu": (lambda x, alpha: if_then_else(x >= 0, x, alpha * (functions.exp(x) - 1)), (1.0,)),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "softplus": (lambda x: functions.maximum(x, 0) + functions.log1p(functions.exp(-abs(x))), ()),
}
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


class LayerAttributes(TypedDict, total=False):
    activation_alpha: list[float] | None
    activation_beta: list[float] | None
    activations: list[str] | None
    clip: float | None
    direction: str | None
    hidden_size: int | None
    layout: bool | None
    #: Before opset 7, this said whether the first output is wanted.
    output_sequence: bool | None


@lowering("RNN")
def rnn(
    node: NodeContext,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    **attributes: Unpack[LayerAttributes],
) -> tuple[Tensor, ...]:
    def layer(*tensors: Tensor, activations: list[Activation], **options: Any) -> tuple[Tensor, ...]:
        return nn.rnn(*tensors, activation=activations[0], **options)

    return _layers(node, layer, [0], ["tanh"], x, w, r, b, lengths, {"hidden": initial_h}, attributes)


@lowering("GRU")
def gru(
    node: NodeContext,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Unpack[LayerAttributes],
) -> tuple[Tensor, ...]:
    def layer(*tensors: Tensor, **options: Any) -> tuple[Tensor, ...]:
        return nn.gru(*tensors, linear_before_reset=bool(linear_before_reset), **options)

    return _layers(
        node, layer, [1, 0, 2], ["sigmoid", "tanh"], x, w, r, b, lengths, {"hidden": initial_h}, attributes
    )


@lowering("LSTM")
def lstm(
    node: NodeContext,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    p: Tensor | None = None,
    *,
    input_forget: bool = False,
    **attributes: Unpack[LayerAttributes],
) -> tuple[Tensor, ...]:
    peepholes = iter(_each_direction(p, "P", len(_directions(attributes))))

    def layer(*tensors: Tensor, **options: Any) -> tuple[Tensor, ...]:
        own = next(peepholes)
        return nn.lstm(*tensors, peepholes=own and _in_order(own, [0, 2, 1]), coupled=input_forget, **options)

    states, activations = {"hidden": initial_h, "cell": initial_c}, ["sigmoid", "tanh", "tanh"]
    return _layers(node, layer, [0, 2, 3, 1], activations, x, w, r, b, lengths, states, attributes)


def _layers(
    node: NodeContext,
    layer: Callable[..., tuple[Tensor, ...]],
    gates: Sequence[int],
    default_activations: list[str],
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    lengths: Tensor | None,
    states: dict[str, Tensor | None],
    attributes: LayerAttributes,
) -> tuple[Tensor, ...]:
    """`gates` has, for each of the layer's gates, its place among ONNX's."""
    directions, count = _directions(attributes), len(default_activations)
    activations = _activations(
        attributes.get("activations") or default_activations * len(directions), attributes
    )
    if len(activations) < count * len(directions):
        refuse(f"it needs {count * len(directions)} activations, but has {len(activations)}.")
    if attributes.get("hidden_size") not in (None, *r.shape[-1:]):
        refuse(f"its hidden_size is {attributes['hidden_size']}, but R has shape {r.shape}.")

    def laid_out(tensor: Tensor, order: Sequence[int] = (1, 0, 2)) -> Tensor:
        """With `layout`, the batch is the first axis."""
        return nn.transpose(tensor, order) if attributes.get("layout") else tensor

    x = laid_out(x)
    if lengths is not None:
        check_range(node, lengths, 0, x.shape[0], "a sequence's length")
    given = {"W": w, "R": r, "B": b} | {name: state and laid_out(state) for name, state in states.items()}
    parts = {name: _each_direction(tensor, name, len(directions)) for name, tensor in given.items()}
    results = []
    for number, reverse in enumerate(directions):
        weight, recurrent_weight, bias = (parts[name][number] for name in "WRB")
        stacked = filter(None, [weight, recurrent_weight, *(nn.split(bias, 2) if bias else ())])
        results.append(
            layer(
                x,
                *(_in_order(each, gates) for each in stacked),
                **{name: parts[name][number] for name in states},
                lengths=lengths,
                reverse=reverse,
                clip=attributes.get("clip"),
                activations=activations[number * count : (number + 1) * count],
            )
        )
    outputs, *last = zip(*results, strict=True)
    finals = [_joined(each, 0) for each in last]
    if lengths is not None and any(state is not None for state in states.values()):
        # The standard leaves open the last state of a sequence with no steps. onnxruntime gives zeros.
        has_steps = nn.elementwise(lambda length: length > 0, nn.unsqueeze(lengths, 1), name="has_steps")
        finals = [nn.where(has_steps, each, 0) for each in finals]
    return laid_out(_joined(outputs, 1), (2, 0, 1, 3)), *map(laid_out, finals)


def _directions(attributes: LayerAttributes) -> list[bool]:
    """For each direction, whether it is reversed."""
    return chosen("direction", attributes.get("direction") or "forward", _DIRECTIONS)


def _each_direction(tensor: Tensor | None, name: str, count: int) -> Sequence[Tensor | None]:
    if tensor is not None and tensor.shape[:1] != (count,):
        refuse(
            f"its input {name} must have a first axis of {count} directions, but has shape {tensor.shape}."
        )
    return [None] * count if tensor is None else [nn.squeeze(each, 0) for each in nn.split(tensor, count)]


def _in_order(stacked: Tensor, gates: Sequence[int]) -> Tensor:
    pieces = nn.split(stacked, len(gates))
    return nn.concat([pieces[gate] for gate in gates], name="gates")


def _joined(directions: Sequence[Tensor], axis: int) -> Tensor:
    return nn.concat([nn.unsqueeze(each, axis) for each in directions], axis=axis, name="directions")


def _activations(names: Sequence[str], attributes: LayerAttributes) -> list[Activation]:
    """Each activation that takes an alpha or a beta takes the next in its list."""
    supplies = iter(attributes.get("activation_alpha") or ()), iter(attributes.get("activation_beta") or ())

    def activation(name: str) -> Activation:
        function, defaults = chosen("activations", name.lower(), _ACTIVATIONS)
        numbers = [next(supply, default) for supply, default in zip(supplies, defaults, strict=False)]
        return lambda x: function(x, *numbers)

    return list(map(activation, names))
