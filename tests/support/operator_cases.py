"""Each kf.ops operator on small, awkward shapes, beside the same thing written directly in NumPy."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import kernelfarm as kf
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


@dataclass(frozen=True)
class OperatorCase:
    operator: str
    arguments: dict
    direct: Callable

    def __str__(self):
        return "-".join([self.operator, *(f"{name}={value}" for name, value in self.arguments.items())])

    def workload(self):
        return getattr(kf.ops, self.operator)(**self.arguments)

    def check(self, run):
        """`run(workload, inputs)` returns the one output."""
        workload = self.workload()
        inputs = random_inputs(workload)
        wide = [
            array.astype(np.float64 if tensor.dtype.is_float else np.int64)
            for tensor, array in zip(workload.inputs, inputs, strict=True)
        ]
        expected, actual = np.asarray(self.direct(*wide)), run(workload, inputs)
        (output,) = workload.outputs
        assert (actual.shape, actual.dtype) == (expected.shape, output.dtype.numpy)
        if output.dtype.is_float:
            tolerance = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 1e-5, "float64": 1e-13}[output.dtype]
            np.testing.assert_allclose(actual.astype(np.float64), expected, tolerance, tolerance)
        else:
            np.testing.assert_array_equal(actual, expected)


def random_inputs(workload):
    random = np.random.default_rng(0)
    return [
        (
            random.normal(size=tensor.shape)
            if tensor.dtype.is_float
            else random.integers(*tensor.dtype.limits, tensor.shape, endpoint=True)
        ).astype(tensor.dtype.numpy)
        for tensor in workload.inputs
    ]


def windows(data, kernel, stride, pad, dilation=1, fill=0):
    """An array (n, c, y, x, row in the window, column in the window)."""
    kernel, stride, pad, dilation = (np.broadcast_to(each, 2) for each in (kernel, stride, pad, dilation))
    padded = np.pad(data, [(0, 0), (0, 0), (pad[0],) * 2, (pad[1],) * 2], constant_values=fill)
    every = sliding_window_view(padded, tuple((kernel - 1) * dilation + 1), (2, 3))
    return every[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]


def convolution(stride=1, pad=1, dilation=1, groups=1):
    def direct(data, weight):
        patches = np.split(windows(data, weight.shape[2:], stride, pad, dilation), groups, axis=1)
        pairs = zip(patches, np.split(weight, groups), strict=True)
        return np.concatenate([np.einsum("ncyxij,fcij->nfyx", *pair) for pair in pairs], axis=1)

    return direct


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def attention(causal):
    def direct(query, key, value):
        logits = query @ key.swapaxes(2, 3) / math.sqrt(query.shape[3])
        visible = np.tri(*logits.shape[2:], dtype=bool) | (not causal)
        return softmax(np.where(visible, logits, -np.inf)) @ value

    return direct


def layer_norm(x, weight, bias):
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 0.01) * weight + bias


def rms_norm(x, weight):
    return x / np.sqrt((x * x).mean(1, keepdims=True) + 0.01) * weight


ACTIVATIONS = {
    "none": lambda x: x,
    "relu": lambda x: x.clip(0),
    "relu6": lambda x: x.clip(0, 6),
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
}
FLOATS = ["float32", "float16", "bfloat16", "float64"]
PRODUCT, ROWS, IMAGE = {"m": 5, "n": 19, "k": 13}, {"m": 5, "n": 37}, {"n": 2, "c": 6, "h": 11, "w": 13}
HEADS = {"batch": 2, "heads": 3, "length": 7, "depth": 5}


def _cases():
    def case(operator, direct, sizes, **options):
        return OperatorCase(operator, sizes | options, direct)

    for dtype in [*FLOATS, "int8", "uint8"]:
        yield case("matmul", np.matmul, PRODUCT, dtype=dtype)
    yield case("batch_matmul", np.matmul, PRODUCT, batch=3)
    for name, activate in ACTIVATIONS.items():
        yield case("dense", lambda x, w, b, f=activate: f(x @ w.T + b), PRODUCT, activation=name)
    yield case("dense", lambda x, w: x @ w.T, PRODUCT, bias=False, dtype="float16")
    yield case("dense", lambda x, w: (x @ w.T).clip(0), PRODUCT, bias=False, activation="ReLU", dtype="int8")
    for scale, zero in ((2**-8, 0), (0.0078125 * 0.75, -20), (1, 100)):
        yield case(
            "quantized_matmul",
            lambda a, b, scale=scale, zero=zero: (np.floor(a @ b * scale + 0.5) + zero).clip(-128, 127),
            PRODUCT,
            scale=scale,
            zero_point=zero,
        )
    for options in ({}, {"pad": 0, "stride": 2}, {"stride": (2, 3), "pad": (0, 2), "dilation": 2}):
        yield case("conv2d", convolution(**options), IMAGE, filters=5, **options)
        yield case("depthwise_conv2d", convolution(groups=6, **options), IMAGE, **options)
    yield case("conv2d", convolution(groups=3), IMAGE, filters=9, kernel=(1, 5), groups=3)
    yield case("conv2d", convolution(pad=3), IMAGE, filters=2, kernel=7, pad=3, dtype="int8")
    yield case("conv2d", convolution(pad=0), IMAGE, filters=3, kernel=1, pad=0, dtype="bfloat16")
    yield case("max_pool2d", lambda x: windows(x, 2, 2, 0).max((4, 5)), IMAGE)
    yield case("avg_pool2d", lambda x: windows(x, 2, 2, 0).mean((4, 5)), IMAGE, dtype="float16")
    overlapping = IMAGE | {"kernel": 3, "stride": 2, "pad": 2}
    for dtype in ("float32", "int8"):
        yield case(
            "max_pool2d", lambda x: windows(x, 3, 2, 2, fill=-999).max((4, 5)), overlapping, dtype=dtype
        )
    yield case("avg_pool2d", lambda x: windows(x, 3, 2, 2).mean((4, 5)), overlapping)
    yield case(
        "avg_pool2d",
        lambda x: np.nanmean(windows(x, 3, 2, 2, fill=np.nan), (4, 5)),
        overlapping,
        count_padding=False,
    )
    for dtype in FLOATS:
        yield case("softmax", softmax, ROWS, dtype=dtype)
        yield case("layer_norm", layer_norm, ROWS, epsilon=0.01, dtype=dtype)
        yield case("rms_norm", rms_norm, ROWS, epsilon=0.01, dtype=dtype)
    yield case("attention", attention(causal=False), HEADS, key_length=11)
    yield case("attention", attention(causal=True), HEADS, causal=True, dtype="float16")
    box = {"shape": (3, 5, 7)}
    yield case("transpose", np.transpose, box, dtype="bool")
    yield case("transpose", lambda x: x.transpose(1, 2, 0), box, axes=(1, -1, 0))
    for kind in ("sum", "mean", "prod", "min", "max", "argmin", "argmax"):
        yield case("reduce", lambda x, kind=kind: getattr(np, kind)(x, 1), box, axis=1, kind=kind)
    for kind in ("all", "any"):
        yield case(
            "reduce", lambda x, kind=kind: getattr(np, kind)(x, 0), box, axis=0, kind=kind, dtype="bool"
        )
    yield case("reduce", lambda x: x.sum((0, 2)), box, axis=(-1, 0), dtype="int8")
    yield case("reduce", np.argmax, box, axis=None, kind="argmax", dtype="uint8")
    yield case("reduce", np.mean, box, axis=None, kind="mean", dtype="bfloat16")


CASES = list(_cases())
