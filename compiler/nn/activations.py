"""Activation functions. Half floats are computed in float32, and rounded once."""

import math
from collections.abc import Callable

from ..language import functions
from ..language.expression import Expression, Operand
from ..language.functions import cast, erf, exp, if_then_else, log1p, maximum, minimum
from ..language.tensor import Tensor
from . import arguments
from .arguments import operator
from .arithmetic import TensorOrNumber, elementwise
from .precision import widened
from .stages import check_broadcasts

#: The activations that `dense` takes by name.
ACTIVATIONS: dict[str, Callable[[Expression], Expression]] = {
    "none": lambda x: x,
    "relu": lambda x: maximum(x, 0),
    "relu6": lambda x: minimum(maximum(x, 0), 6),
    "gelu": lambda x: 0.5 * x * (1 + erf(x * math.sqrt(0.5))),
    "gelu_tanh": lambda x: (
        0.5 * x * (1 + functions.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    ),
    "silu": lambda x: x * functions.sigmoid(x),
    "sigmoid": functions.sigmoid,
    "tanh": functions.tanh,
}
INTEGER_ACTIVATIONS = ("none", "relu", "relu6")


def _on_floats(function: Callable[[Expression], Expression], x: Tensor, name: str) -> Tensor:
    arguments.floats(x=x)
    return elementwise(lambda value: cast(function(widened(value)), x.dtype), x, name=name)


def _unit_interval(x: Expression) -> Expression:
    return minimum(maximum(x, 0), 1)


def _softplus(x: Expression) -> Expression:
    # log(1 + exp(x)) would overflow for large x.
    return maximum(x, 0) + log1p(exp(-abs(x)))


@operator
def relu(x: Tensor, *, name: str = "relu") -> Tensor:
    """max(x, 0)."""
    return elementwise(ACTIVATIONS["relu"], x, name=name)


@operator
def relu6(x: Tensor, *, name: str = "relu6") -> Tensor:
    """min(max(x, 0), 6)."""
    return elementwise(ACTIVATIONS["relu6"], x, name=name)


@operator
def clip(
    x: Tensor, low: TensorOrNumber | None = None, high: TensorOrNumber | None = None, *, name: str = "clip"
) -> Tensor:
    """min(max(x, low), high). A bound that is None is left out."""
    bounds = {limit: bound for limit, bound in ((maximum, low), (minimum, high)) if bound is not None}

    def element(value: Operand, *values: Operand) -> Operand:
        for limit, bound in zip(bounds, values, strict=True):
            value = limit(value, bound)
        return value

    return elementwise(element, x, *bounds.values(), name=name) if bounds else x


@operator
def leaky_relu(x: Tensor, *, slope: float = 0.01, name: str = "leaky_relu") -> Tensor:
    """slope * x where x is negative, and x elsewhere."""
    slope = arguments.finite("slope", slope)
    return _on_floats(lambda x: if_then_else(x < 0, x * slope, x), x, name)


@operator
def prelu(x: Tensor, slope: Tensor, *, name: str = "prelu") -> Tensor:
    """leaky_relu with a tensor of slopes, which broadcasts to x: (channels, 1, 1) for images."""
    check_broadcasts("slope", slope, x.shape)
    return elementwise(lambda x, slope: if_then_else(x < 0, x * slope, x), x, slope, name=name)


@operator
def elu(x: Tensor, *, alpha: float = 1.0, name: str = "elu") -> Tensor:
    """alpha * (exp(x) - 1) where x is negative, and x elsewhere."""
    alpha = arguments.finite("alpha", alpha)
    return _on_floats(lambda x: if_then_else(x < 0, alpha * (exp(x) - 1), x), x, name)


@operator
def gelu(x: Tensor, *, name: str = "gelu") -> Tensor:
    """x * (1 + erf(x / sqrt(2))) / 2."""
    return _on_floats(ACTIVATIONS["gelu"], x, name)


@operator
def gelu_tanh(x: Tensor, *, name: str = "gelu_tanh") -> Tensor:
    """The approximation of gelu as x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2."""
    return _on_floats(ACTIVATIONS["gelu_tanh"], x, name)


@operator
def silu(x: Tensor, *, name: str = "silu") -> Tensor:
    """x * sigmoid(x), also known as swish."""
    return _on_floats(ACTIVATIONS["silu"], x, name)


@operator
def sigmoid(x: Tensor, *, name: str = "sigmoid") -> Tensor:
    """1 / (1 + exp(-x))."""
    return _on_floats(functions.sigmoid, x, name)


@operator
def tanh(x: Tensor, *, name: str = "tanh") -> Tensor:
    """The hyperbolic tangent."""
    return _on_floats(functions.tanh, x, name)


@operator
def hard_sigmoid(
    x: Tensor, *, slope: float = 1 / 6, offset: float = 0.5, name: str = "hard_sigmoid"
) -> Tensor:
    """clip(slope * x + offset, 0, 1). The default slope is PyTorch's; ONNX's is 0.2."""
    slope, offset = arguments.finite("slope", slope), arguments.finite("offset", offset)
    return _on_floats(lambda x: _unit_interval(x * slope + offset), x, name)


@operator
def hard_swish(x: Tensor, *, name: str = "hard_swish") -> Tensor:
    """x * clip(x / 6 + 1 / 2, 0, 1)."""
    return _on_floats(lambda x: x * _unit_interval(x * (1 / 6) + 0.5), x, name)


@operator
def softplus(x: Tensor, *, name: str = "softplus") -> Tensor:
    """log(1 + exp(x)), with no overflow on the way."""
    return _on_floats(_softplus, x, name)


@operator
def mish(x: Tensor, *, name: str = "mish") -> Tensor:
    """x * tanh(softplus(x))."""
    return _on_floats(lambda x: x * functions.tanh(_softplus(x)), x, name)
