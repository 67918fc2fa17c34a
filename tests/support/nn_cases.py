"""Each kf.nn operator on small, awkward shapes, beside its documented formula in NumPy."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import kernelfarm as kf
import numpy as np
from kernelfarm import nn

from support.operator_cases import ACTIVATIONS, OperatorCase


@dataclass(frozen=True)
class TensorCase:
    """`define` takes a placeholder for each input, which is a float32 shape or a pair (shape, dtype)."""

    label: str
    define: Callable
    direct: Callable
    inputs: tuple

    def __str__(self):
        return self.label

    def workload(self):
        typed = [each if each and isinstance(each[-1], str) else (each, "float32") for each in self.inputs]
        inputs = [kf.placeholder(*each, name=f"x{number}") for number, each in enumerate(typed)]
        return kf.Workload(inputs, [self.define(*inputs)])

    check = OperatorCase.check


def case(operator, direct, *inputs, arguments=(), **options):
    def define(*tensors):
        return getattr(nn, operator)(*tensors, *arguments, **options)

    label = "-".join(map(str, [operator, *inputs, *arguments, *options.items()])).replace(" ", "")
    return TensorCase(label, define, direct, inputs)


def per_axis(value, rank):
    return list(value) if isinstance(value, tuple | list) else [value] * rank


def sides(pad, rank):
    return [per_axis(each, 2) for each in per_axis(pad, rank)]


def along_channels(vector, rank):
    return np.reshape(vector, (-1,) + (1,) * (rank - 2))


def strided(tap, dilation, stride, counts):
    steps = zip(tap, per_axis(dilation, len(tap)), per_axis(stride, len(tap)), counts, strict=True)
    return (..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in steps))


def conv(x, w, bias=0, stride=1, pad=0, dilation=1, groups=1):
    rank = x.ndim - 2
    x = np.pad(x, [(0, 0), (0, 0), *sides(pad, rank)])
    spans = (np.array(w.shape[2:]) - 1) * dilation + 1
    counts = (x.shape[2:] - spans) // stride + 1
    parts = [
        sum(
            np.einsum("nc...,fc->nf...", xs[strided(tap, dilation, stride, counts)], ws[..., *tap])
            for tap in np.ndindex(w.shape[2:])
        )
        for xs, ws in zip(np.split(x, groups, 1), np.split(w, groups), strict=True)
    ]
    return np.concatenate(parts, 1) + along_channels(bias, x.ndim)


def conv_transpose(x, w, bias=0, stride=1, pad=0, output_pad=0, dilation=1, groups=1):
    full = (np.array(x.shape[2:]) - 1) * stride + (np.array(w.shape[2:]) - 1) * dilation + 1 + output_pad
    y = np.zeros((len(x), w.shape[1] * groups, *full))
    for ys, xs, ws in zip(np.split(y, groups, 1), np.split(x, groups, 1), np.split(w, groups), strict=True):
        for tap in np.ndindex(w.shape[2:]):
            ys[strided(tap, dilation, stride, x.shape[2:])] += np.einsum("nc...,cf->nf...", xs, ws[..., *tap])
    kept = (slice(before, n - after) for n, (before, after) in zip(full, sides(pad, len(full)), strict=True))
    return y[..., *kept] + along_channels(bias, x.ndim)


def pool(x, combine, kernel, stride=None, pad=0, dilation=1, ceil_mode=False, count_padding=True):
    """Both kinds of pooling are separable, so this takes one axis at a time."""
    rank = x.ndim - 2
    columns = [per_axis(each, rank) for each in (kernel, stride or kernel, dilation)]
    for axis, k, s, d, (before, after) in zip(itertools.count(2), *columns, sides(pad, rank)):
        n, results = x.shape[axis], []
        count = (math.ceil if ceil_mode else math.floor)((n + before + after - d * (k - 1) - 1) / s) + 1
        for start in range(-before, min(count * s - before, n), s):
            taps = [at for at in range(start, start + k * d, d) if at < n + after]
            window = x.take([at for at in taps if 0 <= at < n], axis)
            weight = window.shape[axis] / len(taps) if combine is np.mean and count_padding else 1
            results.append(combine(window, axis) * weight)
        x = np.stack(results, axis)
    return x


def adaptive_pool(x, combine, size):
    for axis, count in enumerate(size, 2):
        n = x.shape[axis]
        bins = [range(i * n // count, math.ceil((i + 1) * n / count)) for i in range(count)]
        x = np.stack([combine(x.take(each, axis), axis) for each in bins], axis)
    return x


def resize(
    x, size, scale=None, mode="nearest", coordinates="half_pixel", rounding="round_prefer_floor", **more
):
    a = more.get("cubic_coefficient", -0.75)
    for axis, m in enumerate(size, 2):
        n, i = x.shape[axis], np.arange(m)
        ratio = scale or m / n
        centred = (i + 0.5) / ratio - 0.5
        source = {
            "half_pixel": centred,
            "pytorch_half_pixel": centred * (m > 1),
            "half_pixel_symmetric": centred + n / 2 * (1 - m / (n * ratio)),
            "align_corners": i * (n - 1) / max(m - 1, 1),
            "asymmetric": i / ratio,
        }[coordinates].round(9)
        if mode == "nearest":
            rounded = {
                "round_prefer_floor": np.ceil(source - 0.5),
                "round_prefer_ceil": np.floor(source + 0.5),
                "floor": np.floor(source),
                "ceil": np.ceil(source),
            }
            x = x.take(rounded[rounding].astype(int), axis, mode="clip")
            continue
        at = np.arange(-3 * n, 4 * n)
        d = abs(at - source[:, None]) * (min(ratio, 1) if more.get("antialias") else 1)
        cubic = np.select([d < 1, d < 2], [(a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d - 1) * (d - 2) ** 2])
        weights = cubic if mode == "cubic" else (1 - d).clip(0)
        if more.get("exclude_outside"):
            weights *= (at >= 0) & (at < n)
        weights /= weights.sum(1, keepdims=True)
        x = np.moveaxis(np.tensordot(weights, x.take(at, axis, mode="clip"), (1, axis)), 0, axis)
    return x


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def standardized(x, axis):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


def attention(q, k, v, mask=0.0, causal=False, offset=0, scale=None):
    if q.ndim > 2:
        k, v = (each.repeat(q.shape[-3] // each.shape[-3], -3) for each in (k, v))
    logits = q @ k.swapaxes(-1, -2) * (scale or q.shape[-1] ** -0.5)
    powers = np.exp(logits) * mask if np.asarray(mask).dtype.kind == "i" else np.exp(logits + mask)
    powers *= np.tri(*logits.shape[-2:], offset) if causal else 1
    return powers / powers.sum(-1, keepdims=True).clip(1e-300) @ v


def _alike(operator, direct, *inputs, arguments=(), **options):
    """A case whose formula takes the operator's own arguments."""
    return case(
        operator, lambda *x: direct(*x, *arguments, **options), *inputs, arguments=arguments, **options
    )


def _elements():
    for name in ACTIVATIONS.keys() - {"none"}:
        yield case(name, ACTIVATIONS[name], (3, 7))
    yield case("gelu", ACTIVATIONS["gelu"], ((19,), "float16"))
    yield case("relu", ACTIVATIONS["relu"], ((), "int8"))
    yield case("leaky_relu", lambda x: np.where(x < 0, 0.2 * x, x), (19,), slope=0.2)
    yield case("prelu", lambda x, a: np.where(x < 0, a * x, x), (2, 3, 5), (3, 1))
    yield case("elu", lambda x: np.where(x < 0, 2 * np.expm1(x), x), (19,), alpha=2)
    yield case("hard_sigmoid", lambda x: (0.9 * x + 0.4).clip(0, 1), (19,), slope=0.9, offset=0.4)
    yield case("hard_swish", lambda x: x * (x + 3).clip(0, 6) / 6, (999,))
    yield case("softplus", lambda x: np.logaddexp(0, x), (19,))
    yield case("mish", lambda x: x * np.tanh(np.logaddexp(0, x)), (19,))
    yield case("clip", lambda x, low: x.clip(low, 0.5), (3, 7), (), high=0.5)
    yield case("clip", lambda x: x.clip(None, 0.5), (3, 7), high=0.5)
    for name in ("add", "subtract", "multiply", "divide", "minimum", "maximum"):
        yield case(name, getattr(np, name), (3, 1, 5), (4, 1))
    yield _alike("power", np.power, (), arguments=[3])
    yield case("where", np.where, ((3, 1), "bool"), (5,), ())
    yield case("cast", np.trunc, (19,), arguments=["int16"])
    yield case("copy", np.copy, ())
    yield case("bias_add", lambda x, b: x + b[:, None], (2, 3, 5), (3,))
    yield TensorCase(
        "elementwise",
        lambda x, y: nn.elementwise(lambda a, b, c: kf.exp(a) * b + c, x, 2, y),
        lambda x, y: np.exp(x) * 2 + y,
        ((3, 1), (5,)),
    )


def _movement():
    for old, new in [
        ((2, 3, 4), (4, -1)),
        ((6, 1, 5), (2, 3, 5, 1)),
        ((), (1, 1)),
        ((1,), ()),
        ((4, 6), (3, 8)),
    ]:
        yield _alike("reshape", np.reshape, old, arguments=[new])
    yield case("flatten", lambda x: x.reshape(2, 12, 5), (2, 3, 4, 5), start=1, end=-2)
    yield case("flatten", np.ravel, ())
    yield case("squeeze", np.squeeze, (1, 3, 1))
    yield _alike("squeeze", np.squeeze, (1, 3, 1), axis=-1)
    yield _alike("unsqueeze", np.expand_dims, (2, 3), axis=(-1, 1))
    yield _alike("transpose", np.transpose, (2, 3, 4), axes=(1, -1, 0))
    yield _alike("broadcast_to", np.broadcast_to, (3, 1), shape=(2, 3, 5))
    yield case("slice", lambda x: x[1:, 5:0:-2], (3, 7), start=(1, 5), stop=(2**63, 0), step=(1, -2))
    yield case("slice", lambda x: x[:, ::-1], (3, 7), step=-1, axis=-1)
    for name, direct in (
        ("max_and_argmax", lambda x: x.max(1) + x.argmax(1).astype(x.dtype)),
        ("moments", lambda x: x.mean(1) + x.var(1)),
        ("softmax_statistics", lambda x: x.max(1) + np.exp(x - x.max(1, keepdims=True)).sum(1)),
    ):
        yield TensorCase(
            name, lambda x, name=name: nn.add(*getattr(nn, name)(x, axis=1)), direct, ((3, 7, 2),)
        )
    yield TensorCase("split", lambda x: nn.split(x, [2, 1, 4], axis=1)[2], lambda x: x[:, 3:], ((3, 7),))
    yield TensorCase("split-evenly", lambda x: nn.split(x, 3)[1], lambda x: x[2:4], ((6, 2),))
    pieces = ((2, 3, 5), (2, 1, 5), (2, 7, 5))
    yield TensorCase("concat", lambda *x: nn.concat(x, axis=-2), lambda *x: np.concatenate(x, 1), pieces)
    widths = [(1, 0), (0, 0), (7, 9)]
    yield case("pad", lambda x: np.pad(x, widths, constant_values=2), (1, 2, 4), widths=widths, value=2)
    for mode in ("constant", "reflect", "edge", "wrap"):
        yield case("pad", lambda x, mode=mode: np.pad(x, widths, mode), (1, 2, 4), widths=widths, mode=mode)
        yield case("pad", lambda x, mode=mode: np.pad(x[2:], (0, 4), mode), (5,), widths=[(-2, 4)], mode=mode)
    yield case("gather", lambda x, i: x.take(i, 1), (2, 200, 3), ((4, 5), "int8"), axis=1)
    yield case("gather", lambda x, i: x.take(i, 0), (256, 3), ((), "uint8"))
    yield case(
        "gather_elements", lambda x, i: np.take_along_axis(x, i, 1), (3, 130), ((3, 5), "int8"), axis=1
    )


def _sums():
    for name in ("sum", "mean", "prod", "min", "max", "all", "any"):
        shape = ((2, 3, 2), "bool") if name in ("all", "any") else (3, 5, 2)
        yield _alike(name, getattr(np, name), shape, axis=(0, -1), keepdims=True)
        yield _alike(name, getattr(np, name), ())
    for name in ("argmin", "argmax"):
        yield _alike(name, getattr(np, name), (3, 5, 7), axis=1, keepdims=True)
    yield _alike("mean", np.mean, (131, 2, 137), axis=(0, 2))
    yield _alike("mean", np.mean, ((20011,), "float16"))
    for a, b in [((5,), (5,)), ((5,), (2, 5, 3)), ((2, 3, 5), (5,)), ((2, 1, 3, 5), (4, 5, 7))]:
        yield case("matmul", np.matmul, a, b)
    yield case("matmul", np.matmul, ((3, 5), "uint8"), ((5, 7), "int8"))
    yield case("dense", lambda x, w: x @ w.T, (5,), (7, 5))
    yield case("dense", lambda x, w, b: np.tanh(x @ w.T + b), (2, 3, 5), (7, 5), (7,), activation="tanh")
    yield case(
        "quantized_matmul",
        lambda a, b: (np.floor(a @ b / 256 + 0.5) + 3).clip(-128, 127),
        ((2, 3, 5), "uint8"),
        ((5, 7), "int8"),
        scale=2**-8,
        zero_point=3,
    )
    for equation, *shapes in [
        ("...ik, ...jk -> ...ij", (2, 1, 3, 5), (4, 7, 5)),
        ("ii", (4, 4)),
        ("iji->ji", (4, 3, 4)),
        ("ba", (2, 3)),
        ("i,j", (3,), (5,)),
        ("ij,kl,jk,l", (2, 3), (4, 5), (3, 4), (5,)),
        (",i...j->j...", (), (2, 3, 4)),
        ("ij,ij->i", (3, 1), (3, 5)),
    ]:
        yield TensorCase(
            f"einsum-{equation}",
            lambda *x, equation=equation: nn.einsum(equation, *x),
            lambda *x, equation=equation: np.einsum(equation, *x),
            tuple(shapes),
        )


def _norms():
    box, channels = (2, 6, 5), (6,)
    for axis in (-1, 0, (0, 2)):
        yield _alike("softmax", softmax, box, axis=axis)
    yield case("softmax", np.ones_like, (), axis=None)
    yield case("log_softmax", lambda x: np.log(softmax(x, 1)), box, axis=1)
    yield case("layer_norm", lambda x: standardized(x, -1), ((37,), "float16"))
    yield case("layer_norm", lambda x, w, b: standardized(x, (1, 2)) * w + b, box, (6, 5), (5,), axis=(1, 2))
    yield case("layer_norm", lambda x, w: standardized(x, 1) * w[:, None], box, channels, axis=1)
    yield case("rms_norm", lambda x, w: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w, box, (5,))
    yield case("instance_norm", lambda x, w: standardized(x, 2) * w[:, None], box, channels)
    yield case(
        "group_norm",
        lambda x, w, b: standardized(x.reshape(2, 3, -1), 2).reshape(box) * w[:, None] + b[:, None],
        *(box, channels, channels),
        groups=3,
    )
    yield TensorCase(
        "batch_norm",
        lambda x, m, v, w, b: nn.batch_norm(x, m, nn.multiply(v, v), w, b, epsilon=0.1),
        lambda x, m, v, w, b: ((x.swapaxes(1, 2) - m) / np.sqrt(v * v + 0.1) * w + b).swapaxes(1, 2),
        (box, *[channels] * 4),
    )
    heads = ((2, 6, 3, 5), (2, 2, 7, 5), (1, 2, 7, 4))
    yield _alike("attention", attention, (3, 5), (7, 5), (7, 4), scale=0.3)
    yield _alike("attention", attention, *heads, causal=True, offset=4)
    yield _alike("attention", attention, *heads, causal=True, offset=-1)
    yield _alike("attention", attention, *heads, (2, 1, 1, 7))
    yield _alike("attention", attention, *heads, ((6, 3, 7), "bool"), causal=True)


def _windows():
    for name, direct in (("conv", conv), ("conv_transpose", conv_transpose)):
        yield _alike(f"{name}1d", direct, (2, 3, 11), (3, 3, 4), (3,), stride=3, pad=[(2, 1)])
        yield _alike(
            f"{name}2d", direct, (1, 4, 7, 9), (4, 2, 3, 2), stride=(2, 1), dilation=2, pad=1, groups=2
        )
        yield _alike(f"{name}3d", direct, (1, 2, 3, 4, 5), (2, 2, 2, 1, 3), pad=[(0, 1), 0, 1])
    yield _alike("conv", conv, ((1, 2, 5), "int8"), ((6, 1, 3), "int8"), ((6,), "int16"), groups=2)
    yield _alike("conv_transpose", conv_transpose, (1, 2, 4), (2, 3, 2), stride=3, output_pad=2, pad=[(4, 0)])
    yield _alike("conv_transpose", conv_transpose, (1, 2, 4), (2, 3, 3), stride=2, dilation=3, output_pad=1)
    for rank, suffix in ((1, ""), (1, "1d"), (2, "2d"), (3, "3d")):
        image, filters = (1, 3, *(7, 6, 5)[:rank]), (3, 1, *[2] * rank)
        yield case(
            f"depthwise_conv{suffix}", lambda *x: conv(*x, pad=1, groups=3), image, filters, (3,), pad=1
        )
        for name, combine, more in (
            ("max_pool", np.max, {}),
            ("avg_pool", np.mean, {"count_padding": rank > 1}),
        ):
            for options in (
                {"kernel": 3, "stride": 2, "pad": 1, "ceil_mode": True},
                {"kernel": 2, "stride": 3, "dilation": 2, "pad": [(1, 2)] * rank, "ceil_mode": bool(suffix)},
            ):
                options |= more
                yield case(name + suffix, lambda x, f=combine, o=options: pool(x, f, **o), image, **options)
    for kind, combine in (("max", np.max), ("avg", np.mean)):
        yield case(f"global_{kind}_pool", lambda x, f=combine: f(x, (2, 3), keepdims=True), (2, 3, 5, 7))
        for size in ((4, 3), (1, 11), (5, 7)):
            yield case(
                f"adaptive_{kind}_pool",
                lambda x, f=combine, s=size: adaptive_pool(x, f, s),
                (1, 2, 10, 7),
                size=size,
            )


def _resizing():
    image = (1, 2, 5, 8)
    for rounding in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"):
        yield _alike("resize", resize, image, size=(12, 4), rounding=rounding)
    yield _alike(
        "resize", resize, ((1, 2, 5), "int8"), size=(10,), coordinates="asymmetric", rounding="floor"
    )
    for coordinates in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"):
        for mode, size in (("linear", (1, 13)), ("cubic", (9, 3))):
            yield _alike("resize", resize, image, size=size, mode=mode, coordinates=coordinates)
    symmetric = {"scale": 0.6, "mode": "linear", "coordinates": "half_pixel_symmetric"}
    yield case("resize", lambda x: resize(x, (3, 4), **symmetric), image, **symmetric)
    yield _alike("resize", resize, (image, "float16"), size=(2, 3), mode="linear", antialias=True)
    pillow = {"mode": "cubic", "antialias": True, "exclude_outside": True, "cubic_coefficient": -0.5}
    yield _alike("resize", resize, image, size=(7, 3), **pillow)


CASES = sorted([*_elements(), *_movement(), *_sums(), *_norms(), *_windows(), *_resizing()], key=str)
