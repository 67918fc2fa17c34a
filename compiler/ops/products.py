"""Matrix products, and the layers made of them."""

from typing import Any

from .. import nn
from ..language.tensor import placeholder
from ..language.workload import Workload
from ..nn import arguments
from ..nn.precision import sum_dtype
from ..nn.summation import single_stage_sums


@single_stage_sums()
def matmul(m: int = 512, n: int = 512, k: int = 512, *, dtype: Any = "float32") -> Workload:
    """C = A @ B, with A (m, k) and B (k, n). Integers narrower than 32 bits give an int32 result."""
    m, n, k = arguments.sizes(m=m, n=n, k=k)
    dtype = arguments.number_dtype(dtype)
    a, b = placeholder((m, k), dtype, "A"), placeholder((k, n), dtype, "B")
    return Workload([a, b], [nn.matmul(a, b, name="C")], "matmul")


@single_stage_sums()
def batch_matmul(
    batch: int = 12, m: int = 128, n: int = 128, k: int = 64, *, dtype: Any = "float32"
) -> Workload:
    """C = A @ B, with A (batch, m, k) and B (batch, k, n)."""
    batch, m, n, k = arguments.sizes(batch=batch, m=m, n=n, k=k)
    dtype = arguments.number_dtype(dtype)
    a, b = placeholder((batch, m, k), dtype, "A"), placeholder((batch, k, n), dtype, "B")
    return Workload([a, b], [nn.matmul(a, b, name="C")], "batch_matmul")


@single_stage_sums()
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
    inputs = [placeholder((m, k), dtype, "data"), placeholder((n, k), dtype, "weight", constant=True)]
    if arguments.flag("bias", bias):
        inputs.append(placeholder(n, sum_dtype(*inputs), "bias"))
    return Workload(inputs, [nn.dense(*inputs, activation=activation, name="output")], "dense")


def quantized_matmul(
    m: int = 512, n: int = 512, k: int = 512, *, scale: float = 0.0005, zero_point: int = 0
) -> Workload:
    """int8 C = saturate(round(A @ B * scale) + zero_point), from int8 A (m, k) and B (k, n).

    The sum is in int32. The scale is applied in fixed point, with 31 significant bits; halves round up.
    """
    m, n, k = arguments.sizes(m=m, n=n, k=k)
    a, b = placeholder((m, k), "int8", "A"), placeholder((k, n), "int8", "B")
    c = nn.quantized_matmul(a, b, scale=scale, zero_point=zero_point, name="C")
    return Workload([a, b], [c], "quantized_matmul")


@single_stage_sums()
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
    dtype = arguments.float_dtype(dtype)
    query = placeholder((batch, heads, length, depth), dtype, "query")
    key, value = (placeholder((batch, heads, keys, depth), dtype, name) for name in ("key", "value"))
    output = nn.attention(query, key, value, causal=causal, name="output")
    return Workload([query, key, value], [output], "attention")
