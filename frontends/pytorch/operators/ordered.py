"""Scans, sorts and recurrent layers."""

import functools
from collections.abc import Callable, Sequence

from ....compiler import nn
from ....compiler.language import functions
from ....compiler.language.expression import Expression
from ....compiler.language.tensor import Tensor
from ....compiler.nn.stages import Indices, stage
from ..registry import Call, lowering, refuse
from .common import with_an_axis


def _scan(scan: Callable[..., Tensor], call: Call, x: Tensor, dim: int) -> Tensor:
    return scan(nn.cast(x, call.dtype), axis=dim) if x.shape else x


def _running_extreme(scan: Callable[..., Tensor], call: Call, x: Tensor, dim: int) -> list[Tensor]:
    """The positions are those of the last element that reached the extreme, or that was NaN."""
    x = with_an_axis(x)
    extremes = scan(x, axis=dim)

    def position(at: Indices) -> Expression:
        return functions.if_then_else((x[at] == extremes[at]) | functions.isnan(x[at]), at[dim], 0)

    positions = nn.cummax(stage(x.shape, position, "reached"), axis=dim)
    return [nn.reshape(each, call.shape) for each in (extremes, positions)]


lowering("cumsum")(functools.partial(_scan, nn.cumsum))
lowering("cumprod")(functools.partial(_scan, nn.cumprod))
lowering("cummax")(functools.partial(_running_extreme, nn.cummax))
lowering("cummin")(functools.partial(_running_extreme, nn.cummin))


@lowering("sort", "sort.stable")
def sort(
    call: Call, x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> list[Tensor]:
    return [
        nn.reshape(each, call.shape) for each in nn.sort(with_an_axis(x), axis=dim, descending=descending)
    ]


@lowering("topk")
def top_k(call: Call, x: Tensor, k: int, dim: int, largest: bool, must_be_sorted: bool) -> list[Tensor]:
    return [nn.reshape(each, call.shape) for each in nn.top_k(with_an_axis(x), k, axis=dim, largest=largest)]


def _recurrent(
    direction: Callable[..., Sequence[Tensor]],
    call: Call,
    x: Tensor,
    initial: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    """The outputs of the last layer, and each state's last value in every layer and direction."""
    if train and dropout:
        refuse("dropout is random in training mode. Call the module's eval() first.")
    directions, count = 1 + bidirectional, 4 if has_biases else 2
    if len(parameters) != layers * directions * count:
        refuse("proj_size is not supported.")
    states = dict(
        zip(("hidden", "cell"), [initial] if isinstance(initial, Tensor) else initial, strict=False)
    )
    firsts = {name: nn.split(state, layers * directions) for name, state in states.items()}
    x, lasts = nn.transpose(x, (1, 0, 2)) if batch_first else x, []
    for layer in range(layers):
        outputs = []
        for number in range(layer * directions, (layer + 1) * directions):
            own = {name: nn.squeeze(each[number], 0) for name, each in firsts.items()}
            weights = parameters[number * count : (number + 1) * count]
            output, *last = direction(x, *weights, reverse=number % directions == 1, **own)
            outputs.append(output)
            lasts.append([nn.unsqueeze(each, 0) for each in last])
        x = nn.concat(outputs, axis=-1)
    return [nn.transpose(x, (1, 0, 2)) if batch_first else x, *map(nn.concat, zip(*lasts, strict=True))]


_DIRECTIONS: dict[str, Callable[..., Sequence[Tensor]]] = {
    "gru": nn.gru,
    "lstm": nn.lstm,
    "rnn_relu": functools.partial(nn.rnn, activation=lambda x: functions.maximum(x, 0)),
    "rnn_tanh": nn.rnn,
}
for _name, _direction in _DIRECTIONS.items():
    lowering(f"{_name}.input")(functools.partial(_recurrent, _direction))
