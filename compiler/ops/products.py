"""Matrix products, and the layers made of them."""

import math
from collections.abc import Callable
from typing import Any

from ...runtime.dtypes import DType
from ..language import functions, reductions
from ..language.expression import Expression
from ..language.functions import cast, erf, exp, if_then_else, maximum, minimum, q_multiply_shift, tanh
from ..language.reductions import reduce_axis
from ..language.tensor import compute, placeholder
from ..language.workload import Workload
from . import arguments
from .precision import accumulate, widened, working_dtype

_ACTIVATIONS: dict[str, Callable[[Expression], Expression]] = {
    "none": lambda x: x,
    "relu": lambda x: maximum(x, 0),
    "relu6": lambda x: minimum(maximum(x, 0), 6),
    "gelu": lambda x: 0.5 * x * (1 + erf(x * math.sqrt(0.5))),
    "gelu_tanh": lambda x: 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    "silu": lambda x: x * functions.sigmoid(x),
    "sigmoid": functions.sigmoid,
    "tanh": tanh,
}
_INTEGER_ACTIVATIONS = ("none", "relu", "relu6")


def matmul(m: int = 512, n: int = 512, k: int = 512, *, dtype: Any = "float32") -> Workload:
    """C = A @ B, with A (m, k) and B (k, n). Integers narrower than 32 bits give an int32 result."""
    m, n, k = arguments.sizes(m=m, n=n, k=k)
    dtype = arguments.number_dtype(dtype)
    a, b = placeholder((m, k), dtype, "A"), placeholder((k, n), dtype, "B")
    r = reduce_axis(k, "k")
    c = accumulate((m, n), lambda i, j: reductions.sum(widened(a[i, r]) * widened(b[r, j]), r), dtype, "C")
    return Workload([a, b], [c], "matmul")


def batch_matmul(
    batch: int = 12, m: int = 128, n: int = 128, k: int = 64, *, dtype: Any = "float32"
) -> Workload:
    """C = A @ B, with A (batch, m, k) and B (batch, k, n)."""
    batch, m, n, k = arguments.sizes(batch=batch, m=m, n=n, k=k)
    dtype = arguments.number_dtype(dtype)
    left, right = placeholder((batch, m, k), dtype, "A"), placeholder((batch, k, n), dtype, "B")
    r = reduce_axis(k, "k")

    def product(b: Expression, i: Expression, j: Expression) -> Expression:
        return reductions.sum(widened(left[b, i, r]) * widened(right[b, r, j]), r)

    return Workload([left, right], [accumulate((batch, m, n), product, dtype, "C")], "batch_matmul")


def dense(
    m: int = 128,
    n: int = 3072,
    k: int = 768,
    *,
    bias: bool = True,
    activation: str | None = "none",
    dtype: Any = "float32",
) -> Workload:
    """activation(data @ weight.T + bias), with data (m, k), a constant weight (n, k) and bias (n,).

    The activation is none, relu, relu6, gelu, gelu_tanh, silu, sigmoid or tanh.
    """
    m, n, k = arguments.sizes(m=m, n=n, k=k)
    dtype = arguments.number_dtype(dtype)
    activation = arguments.choice("activation", activation, _ACTIVATIONS)
    if dtype.is_integer and activation not in _INTEGER_ACTIVATIONS:
        arguments.refuse(f"activation {activation} needs a float dtype, not {dtype}.")
    result = dtype if dtype.is_float else working_dtype(dtype)
    data, weight = placeholder((m, k), dtype, "data"), placeholder((n, k), dtype, "weight", constant=True)
    offsets = [placeholder(n, result, "bias")] if arguments.flag("bias", bias) else []
    r = reduce_axis(k, "k")

    def multiply(i: Expression, j: Expression) -> Expression:
        return reductions.sum(widened(data[i, r]) * widened(weight[j, r]), r)

    if not offsets and activation == "none":
        return Workload([data, weight], [accumulate((m, n), multiply, dtype, "output")], "dense")
    product = compute((m, n), multiply, "product")

    def finish(i: Expression, j: Expression) -> Expression:
        value = product[i, j] + widened(offsets[0][j]) if offsets else product[i, j]
        return cast(_ACTIVATIONS[activation](value), result)

    return Workload([data, weight, *offsets], [compute((m, n), finish, "output")], "dense")


def quantized_matmul(
    m: int = 512, n: int = 512, k: int = 512, *, scale: float = 0.0005, zero_point: int = 0
) -> Workload:
    """int8 C = saturate(round(A @ B * scale) + zero_point), from int8 A (m, k) and B (k, n).

    The sum is in int32. The scale is applied in fixed point, with 31 significant bits; halves round up.
    """
    m, n, k = arguments.sizes(m=m, n=n, k=k)
    lowest, highest = map(int, DType.INT8.limits)
    zero_point = arguments.integer("zero_point", zero_point, lowest, highest)
    if not 2**-32 <= arguments.real("scale", scale) <= 1:
        arguments.refuse(f"scale must be from 2**-32 to 1, but is {scale}.")
    fraction, exponent = math.frexp(scale)
    multiplier = min(round(fraction * 2**31), 2**31 - 1)
    a, b = placeholder((m, k), DType.INT8, "A"), placeholder((k, n), DType.INT8, "B")
    r = reduce_axis(k, "k")
    product = compute((m, n), lambda i, j: reductions.sum(widened(a[i, r]) * widened(b[r, j]), r), "product")

    def requantize(i: Expression, j: Expression) -> Expression:
        scaled = q_multiply_shift(product[i, j], multiplier, 31, -exponent)
        # Saturating before the zero point is added keeps that addition from overflowing.
        saturated = minimum(maximum(scaled, lowest - zero_point), highest - zero_point)
        return cast(saturated + zero_point, DType.INT8)

    return Workload([a, b], [compute((m, n), requantize, "C")], "quantized_matmul")


def attention(
    batch: int = 1,
    heads: int = 12,
    length: int = 128,
    depth: int = 64,
    *,
    key_length: int | None = None,
    causal: bool = False,
    dtype: Any = "float32",
) -> Workload:
    """softmax(query @ key.T / sqrt(depth)) @ value, each of them (batch, heads, its length, depth).

    With `causal`, query i attends to keys 0 to i.
    """
    batch, heads, length, depth = arguments.sizes(batch=batch, heads=heads, length=length, depth=depth)
    keys = length if key_length is None else arguments.integer("key_length", key_length)
    causal, dtype = arguments.flag("causal", causal), arguments.float_dtype(dtype)
    query = placeholder((batch, heads, length, depth), dtype, "query")
    key, value = (placeholder((batch, heads, keys, depth), dtype, name) for name in ("key", "value"))
    rows, d, k = (batch, heads, length), reduce_axis(depth, "d"), reduce_axis(keys, "k")
    scores = compute(
        (*rows, keys),
        lambda b, h, i, j: reductions.sum(widened(query[b, h, i, d]) * widened(key[b, h, j, d]), d),
        "scores",
    )

    def logit(b: Expression, h: Expression, i: Expression, j: Expression) -> Expression:
        scaled = scores[b, h, i, j] * depth**-0.5
        return if_then_else(j <= i, scaled, -math.inf) if causal else scaled

    logits = compute(scores.shape, logit, "logits")
    peak = compute(rows, lambda b, h, i: reductions.max(logits[b, h, i, k], k), "peak")
    weights = compute(scores.shape, lambda b, h, i, j: exp(logits[b, h, i, j] - peak[b, h, i]), "weights")
    total = compute(rows, lambda b, h, i: reductions.sum(weights[b, h, i, k], k), "total")
    mixed = compute(
        query.shape,
        lambda b, h, i, j: reductions.sum(weights[b, h, i, k] * widened(value[b, h, k, j]), k),
        "mixed",
    )
    output = compute(
        query.shape, lambda b, h, i, j: cast(mixed[b, h, i, j] / total[b, h, i], dtype), "output"
    )
    return Workload([query, key, value], [output], "attention")
