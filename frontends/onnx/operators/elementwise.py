"""Operators that work on each element alone."""

import functools
import operator
from collections.abc import Callable

from ....compiler import nn
from ....compiler.language import functions
from ....compiler.language.expression import Expression
from ....compiler.language.functions import cast, if_then_else
from ....compiler.language.tensor import Tensor
from ....runtime.dtypes import DType
from ..builder import size_of
from ..registry import NodeContext, lowering, refuse
from .common import chosen

_Formula = Callable[..., Expression]


def _sign(x: Expression) -> Expression:
    return if_then_else(x > 0, 1, if_then_else(x < 0, cast(-1, x.dtype), x))


def _expm1(x: Expression) -> Expression:
    # exp(x) - 1 cancels near 0, and this does not.
    return if_then_else(abs(x) < 1, functions.tanh(x / 2) * (functions.exp(x) + 1), functions.exp(x) - 1)


_UNARY: dict[str, _Formula] = {
    "Abs": functions.abs,
    "Acos": functions.acos,
    "Acosh": functions.acosh,
    "Asin": functions.asin,
    "Asinh": functions.asinh,
    "Atan": functions.atan,
    "Atanh": functions.atanh,
    "BitwiseNot": operator.invert,
    "Ceil": functions.ceil,
    "Cos": functions.cos,
    "Cosh": functions.cosh,
    "Erf": functions.erf,
    "Exp": functions.exp,
    "Expm1": _expm1,
    "Floor": functions.floor,
    "IsNaN": functions.isnan,
    "Log1p": functions.log1p,
    "Neg": operator.neg,
    "Not": functions.logical_not,
    "Reciprocal": lambda x: 1 / x,
    "Round": functions.round,
    "Sign": _sign,
    "Sin": functions.sin,
    "Sinh": functions.sinh,
    "Sqrt": functions.sqrt,
    "Tan": functions.tan,
}
_BINARY: dict[str, _Formula] = {
    "Add": operator.add,
    "And": operator.and_,
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "Div": lambda a, b: a / b if a.dtype.is_float else functions.truncdiv(a, b),
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Mul": operator.mul,
    "Or": operator.or_,
    "Sub": operator.sub,
    "Xor": operator.xor,
}
_VARIADIC: dict[str, _Formula] = {"Max": functions.maximum, "Min": functions.minimum, "Sum": operator.add}
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "HardSwish": nn.hard_swish,
    "Mish": nn.mish,
    "Relu": nn.relu,
    "Sigmoid": nn.sigmoid,
    "Softplus": nn.softplus,
    "Tanh": nn.tanh,
}


def _register(name: str) -> None:
    def unary(x: Tensor) -> Tensor:
        return nn.elementwise(_UNARY[name], x, name=name.lower())

    def binary(a: Tensor, b: Tensor) -> Tensor:
        return nn.elementwise(_BINARY[name], a, b, name=name.lower())

    def variadic(*operands: Tensor) -> Tensor:
        return functools.reduce(
            functools.partial(nn.elementwise, _VARIADIC[name], name=name.lower()), operands
        )

    def activation(x: Tensor) -> Tensor:
        return _ACTIVATIONS[name](x)

    if name in _UNARY:
        lowering(name)(unary)
    elif name in _BINARY:
        lowering(name)(binary)
    elif name in _VARIADIC:
        lowering(name)(variadic)
    else:
        lowering(name)(activation)


for _name in (*_UNARY, *_BINARY, *_VARIADIC, *_ACTIVATIONS):
    _register(_name)


@lowering("Mean")
def mean(*operands: Tensor) -> Tensor:
    return nn.divide(functools.reduce(nn.add, operands), len(operands), name="mean")


@lowering("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: bool = False) -> Tensor:
    return nn.elementwise(functions.truncmod if fmod else functions.floormod, a, b, name="mod")


@lowering("BitShift")
def bit_shift(a: Tensor, b: Tensor, *, direction: str) -> Tensor:
    shift = chosen("direction", direction, {"LEFT": operator.lshift, "RIGHT": operator.rshift})
    return nn.elementwise(shift, a, b, name="shift")


@lowering("Pow")
def power(node: NodeContext, base: Tensor, exponent: Tensor) -> Tensor:
    """A constant exponent is a literal, so that a square is one multiplication."""
    literal = node.known(exponent) if size_of(exponent) == 1 else None
    dtype = DType.FLOAT64 if exponent.dtype.is_float and not base.dtype.is_float else base.dtype

    def element(x: Expression, y: Expression) -> Expression:
        return cast(cast(x, dtype) ** cast(y if literal is None else literal.item(), dtype), base.dtype)

    return nn.elementwise(element, base, exponent, name="power")


@lowering("IsInf")
def is_inf(x: Tensor, *, detect_negative: bool = True, detect_positive: bool = True) -> Tensor:
    return nn.elementwise(
        lambda x: functions.isinf(x) & if_then_else(x < 0, detect_negative, detect_positive), x, name="isinf"
    )


@lowering("Where")
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return nn.where(condition, a, b)


@lowering("Dropout")
def dropout(
    node: NodeContext,
    x: Tensor,
    ratio: Tensor | float = 0.5,
    training_mode: Tensor | None = None,
    *,
    seed: int = 0,
) -> tuple[Tensor, Tensor]:
    """Outside training it drops nothing, whatever the ratio and the seed."""
    if training_mode and ((known := node.known(training_mode)) is None or known.item()):
        keeps_all = nn.elementwise(
            lambda on, ratio: ~on | (ratio == 0), training_mode, ratio, name="keeps_all"
        )
        fault = "dropping at random, in training mode, is not supported. Export the model for inference."
        if (is_kept := node.known(keeps_all)) is None:
            node.assertions[nn.reshape(keeps_all, ())] = fault
        elif not is_kept.item():
            refuse(fault)
    return x, nn.broadcast_to(node.constant(1, DType.BOOL if node.opset >= 10 else x.dtype), x.shape)


@lowering("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    bounds = (nn.reshape(each, ()) if isinstance(each, Tensor) else each for each in (min, max))
    return nn.clip(x, *bounds)


@lowering("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return nn.leaky_relu(x, slope=alpha)


@lowering("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return nn.prelu(x, slope)


@lowering("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return nn.elu(x, alpha=alpha)


@lowering("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Tensor:
    return nn.multiply(nn.elu(x, alpha=alpha), gamma, name="selu")


@lowering("Softsign")
def softsign(x: Tensor) -> Tensor:
    return nn.elementwise(lambda x: x / (1 + abs(x)), x, name="softsign")


@lowering("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return nn.hard_sigmoid(x, slope=alpha, offset=beta)


@lowering("Gelu", "com.microsoft.Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return chosen("approximate", approximate, {"none": nn.gelu, "tanh": nn.gelu_tanh})(x)
