"""The definitions that operators had before they were corrected, to find the records stored under them.

A corrected operator keeps its stages and their order, so a schedule of its former definition still applies.
"""

import contextlib

from ...runtime.errors import Error
from ..language import reductions
from ..language.expression import Constant, nodes
from ..language.functions import cast, rsqrt
from ..language.tensor import compute
from ..language.workload import Workload
from ..nn.precision import widened
from .normalization import layer_norm


def former_hashes(workload: Workload) -> list[str]:
    """The structural hashes that this workload had in earlier releases, if they were not today's."""
    epsilon = _layer_norm_epsilon(workload)
    return [] if epsilon is None else [_unshifted_layer_norm(workload, epsilon).structural_hash]


def _layer_norm_epsilon(workload: Workload) -> float | None:
    """The epsilon for which `layer_norm` gives this workload, whatever its names, if there is one."""
    if [len(tensor.shape) for tensor in workload.tensors] != [2, 1, 1, 1, 1, 1, 1, 2]:
        return None
    data, scale = workload.tensors[0], workload.tensors[-2].body
    if scale is None or not data.dtype.is_float:
        return None
    constants = (float(node.value) for node in nodes(scale) if isinstance(node, Constant))
    for epsilon in (*constants, 0.0):
        with contextlib.suppress(Error):  # Not every constant can be an epsilon.
            if layer_norm(*data.shape, epsilon=epsilon, dtype=data.dtype) == workload:
                return epsilon
    return None


def _unshifted_layer_norm(corrected: Workload, epsilon: float) -> Workload:
    """In release 0.1 it summed the elements themselves, and lost accuracy where a row's mean was large."""
    data, weight, bias = corrected.inputs
    m, n = data.shape
    first, second = reductions.reduce_axis(n, "k"), reductions.reduce_axis(n, "k")
    total = compute((m,), lambda i: reductions.sum(widened(data[i, first]), first), "total")
    mean = compute((m,), lambda i: total[i] / n, "mean")
    squares = compute(
        (m,), lambda i: reductions.sum((widened(data[i, second]) - mean[i]) ** 2, second), "squares"
    )
    scale = compute((m,), lambda i: rsqrt(squares[i] / n + epsilon), "scale")
    output = compute(
        (m, n),
        lambda i, j: cast((widened(data[i, j]) - mean[i]) * scale[i] * weight[j] + bias[j], data.dtype),
        "_".join(tensor.name for tensor in corrected.inputs),  # Unlike any input's name.
    )
    return Workload(corrected.inputs, [output])
