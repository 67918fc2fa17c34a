"""Operators that rescale each row of a matrix by a statistic of that row."""

from typing import Any

from .. import nn
from ..language.tensor import placeholder
from ..language.workload import Workload
from ..nn import arguments
from ..nn.summation import single_stage_sums


@single_stage_sums()
def softmax(m: int = 1024, n: int = 1024, *, dtype: Any = "float32") -> Workload:
    """exp(data) / sum(exp(data)) along each row of data (m, n), with no overflow on the way."""
    data = placeholder(arguments.sizes(m=m, n=n), arguments.float_dtype(dtype), "data")
    return Workload([data], [nn.softmax(data, name="output")], "softmax")


@single_stage_sums()
def layer_norm(m: int = 1024, n: int = 1024, *, epsilon: float = 1e-5, dtype: Any = "float32") -> Workload:
    """(data - mean) / sqrt(variance + epsilon) * weight + bias along each row of data (m, n)."""
    m, n = arguments.sizes(m=m, n=n)
    epsilon, dtype = arguments.real("epsilon", epsilon), arguments.float_dtype(dtype)
    data, weight = placeholder((m, n), dtype, "data"), placeholder(n, dtype, "weight", constant=True)
    bias = placeholder(n, dtype, "bias")
    output = nn.layer_norm(data, weight, bias, epsilon=epsilon, name="output")
    return Workload([data, weight, bias], [output], "layer_norm")


@single_stage_sums()
def rms_norm(m: int = 1024, n: int = 1024, *, epsilon: float = 1e-5, dtype: Any = "float32") -> Workload:
    """data / sqrt(mean(data ** 2) + epsilon) * weight along each row of data (m, n)."""
    m, n = arguments.sizes(m=m, n=n)
    epsilon, dtype = arguments.real("epsilon", epsilon), arguments.float_dtype(dtype)
    data, weight = placeholder((m, n), dtype, "data"), placeholder(n, dtype, "weight", constant=True)
    return Workload([data, weight], [nn.rms_norm(data, weight, epsilon=epsilon, name="output")], "rms_norm")
