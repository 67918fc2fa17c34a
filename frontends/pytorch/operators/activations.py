"""Activation functions that kf.nn has, or that PyTorch would decompose into something slower."""

from collections.abc import Callable

from ....compiler import nn
from ....compiler.language.expression import Expression
from ....compiler.language.functions import exp, if_then_else, log1p
from ....compiler.language.tensor import Tensor
from ..registry import Call, lowering, refuse
from .common import expm1, pointwise

_PLAIN: dict[str, Callable[[Tensor], Tensor]] = {
    "hardsigmoid": nn.hard_sigmoid,
    "hardswish": nn.hard_swish,
    "mish": nn.mish,
    "relu": nn.relu,
    "silu": nn.silu,
}


def _register(name: str) -> None:
    lowering(name)(lambda call, x: _PLAIN[name](x))


for _name in _PLAIN:
    _register(_name)


@lowering("gelu")
def gelu(call: Call, x: Tensor, *, approximate: str) -> Tensor:
    return {"none": nn.gelu, "tanh": nn.gelu_tanh}[approximate](x)


@lowering("leaky_relu")
def leaky_relu(call: Call, x: Tensor, slope: float) -> Tensor:
    return nn.leaky_relu(x, slope=slope)


@lowering("_prelu_kernel")
def prelu(call: Call, x: Tensor, slope: Tensor) -> Tensor:
    return nn.prelu(x, slope)


@lowering("elu")
def elu(call: Call, x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    def formula(x: Expression) -> Expression:
        return if_then_else(x < 0, expm1(x * input_scale) * (alpha * scale), x * scale)

    return pointwise(call, formula, x, name="elu")


@lowering("softplus")
def softplus(call: Call, x: Tensor, beta: float, threshold: float) -> Tensor:
    def formula(x: Expression) -> Expression:
        return if_then_else(x * beta > threshold, x, log1p(exp(x * beta)) / beta)

    return pointwise(call, formula, x, name="softplus")


@lowering("native_dropout", first_result_only=True)
def dropout(call: Call, x: Tensor, probability: float, train: bool | None) -> Tensor:
    if train is not False and probability:
        refuse("dropout is random in training mode. Call the module's eval() first.")
    return x
