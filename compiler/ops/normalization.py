"""Operators that rescale each row of a matrix by a statistic of that row."""

from typing import Any

from ..language import reductions
from ..language.functions import cast, exp, rsqrt
from ..language.reductions import reduce_axis
from ..language.tensor import compute, placeholder
from ..language.workload import Workload
from . import arguments
from .precision import widened


def softmax(m: int = 1024, n: int = 1024, *, dtype: Any = "float32") -> Workload:
    """exp(data) / sum(exp(data)) along each row of data (m, n), with no overflow on the way."""
    m, n = arguments.sizes(m=m, n=n)
    dtype = arguments.float_dtype(dtype)
    data, k = placeholder((m, n), dtype, "data"), reduce_axis(n, "k")
    peak = compute(m, lambda i: reductions.max(widened(data[i, k]), k), "peak")
    powers = compute((m, n), lambda i, j: exp(widened(data[i, j]) - peak[i]), "powers")
    total = compute(m, lambda i: reductions.sum(powers[i, k], k), "total")
    scale = compute(m, lambda i: 1 / total[i], "scale")
    output = compute((m, n), lambda i, j: cast(powers[i, j] * scale[i], dtype), "output")
    return Workload([data], [output], "softmax")


def layer_norm(m: int = 1024, n: int = 1024, *, epsilon: float = 1e-5, dtype: Any = "float32") -> Workload:
    """(data - mean) / sqrt(variance + epsilon) * weight + bias along each row of data (m, n)."""
    m, n = arguments.sizes(m=m, n=n)
    epsilon, dtype = arguments.real("epsilon", epsilon), arguments.float_dtype(dtype)
    data, k = placeholder((m, n), dtype, "data"), reduce_axis(n, "k")
    weight, bias = placeholder(n, dtype, "weight", constant=True), placeholder(n, dtype, "bias")
    total = compute(m, lambda i: reductions.sum(widened(data[i, k]), k), "total")
    mean = compute(m, lambda i: total[i] / n, "mean")
    # The mean of squares less the squared mean would save a pass, but cancels when the mean is large.
    squares = compute(m, lambda i: reductions.sum((widened(data[i, k]) - mean[i]) ** 2, k), "squares")
    scale = compute(m, lambda i: rsqrt(squares[i] / n + epsilon), "scale")
    output = compute(
        (m, n),
        lambda i, j: cast((widened(data[i, j]) - mean[i]) * scale[i] * weight[j] + bias[j], dtype),
        "output",
    )
    return Workload([data, weight, bias], [output], "layer_norm")


def rms_norm(m: int = 1024, n: int = 1024, *, epsilon: float = 1e-5, dtype: Any = "float32") -> Workload:
    """data / sqrt(mean(data ** 2) + epsilon) * weight along each row of data (m, n)."""
    m, n = arguments.sizes(m=m, n=n)
    epsilon, dtype = arguments.real("epsilon", epsilon), arguments.float_dtype(dtype)
    data, k = placeholder((m, n), dtype, "data"), reduce_axis(n, "k")
    weight = placeholder(n, dtype, "weight", constant=True)
    squares = compute(m, lambda i: reductions.sum(widened(data[i, k]) ** 2, k), "squares")
    scale = compute(m, lambda i: rsqrt(squares[i] / n + epsilon), "scale")
    output = compute((m, n), lambda i, j: cast(widened(data[i, j]) * scale[i] * weight[j], dtype), "output")
    return Workload([data, weight], [output], "rms_norm")
