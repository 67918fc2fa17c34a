"""Softmax and the norms."""

from collections.abc import Callable, Sequence

from ....compiler import nn
from ....compiler.language import reductions
from ....compiler.language.expression import Expression
from ....compiler.language.functions import cast, if_then_else
from ....compiler.language.tensor import Tensor
from ....compiler.nn.precision import widened, working_dtype
from ....compiler.nn.stages import Indices, replaced, stage
from ....runtime.dtypes import DType
from ..registry import NodeContext, UseFunctionBody, lowering, refuse
from .common import along, axis_of
from .reductions import p_norm


def _from_axis(x: Tensor, axis: int) -> range:
    return range(axis_of(x, axis), len(x.shape))


def row_axes(opset: int, x: Tensor, axis: int | None) -> Sequence[int]:
    """Before opset 13, a row of Softmax and its kin ran over all the axes from the given one on."""
    if opset < 13:
        return _from_axis(x, 1 if axis is None else axis)
    return [axis_of(x, -1 if axis is None else axis)]


@lowering("Softmax")
def softmax(node: NodeContext, x: Tensor, *, axis: int | None = None) -> Tensor:
    return nn.softmax(x, axis=row_axes(node.opset, x, axis))


@lowering("LogSoftmax")
def log_softmax(node: NodeContext, x: Tensor, *, axis: int | None = None) -> Tensor:
    return nn.log_softmax(x, axis=row_axes(node.opset, x, axis))


@lowering("Hardmax")
def hardmax(node: NodeContext, x: Tensor, *, axis: int | None = None) -> Tensor:
    axes = row_axes(node.opset, x, axis)
    rows = nn.flatten(x, start=axes[0], end=axes[-1])
    best = nn.argmax(rows, axis=axes[0], keepdims=True)
    hot = stage(
        rows.shape, lambda at: cast(best[replaced(at, axes[0], 0)] == at[axes[0]], x.dtype), "hardmax"
    )
    return nn.reshape(hot, x.shape)


def _epsilon(node: NodeContext, x: Tensor, value: float) -> Tensor:
    return node.constant(value, working_dtype(x.dtype))


def _stashed(x: Tensor, stash_type: DType, normalize: Callable[[Tensor], Tensor]) -> Tensor:
    """The statistics are computed in at least float32 anyway, so only a wider stash type changes anything."""
    return nn.cast(normalize(nn.cast(x, stash_type) if stash_type.bits > 32 else x), x.dtype)


@lowering("BatchNormalization")
def batch_normalization(
    node: NodeContext,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: bool = True,
    training_mode: bool = False,
) -> tuple[Tensor, ...]:
    """In training it uses the batch's own statistics, and also gives the updated running ones."""
    if not training_mode and any(node.wanted[1:]):
        refuse("training mode is not supported before opset 14. Export the model for inference.")
    rows = x if spatial and len(x.shape) > 1 else nn.reshape(x, (x.shape[0], -1))
    statistics, running = [nn.flatten(mean), nn.flatten(variance)], []
    if training_mode:
        others, wide = [0, *range(2, len(rows.shape))], nn.cast(rows, working_dtype(x.dtype))
        centre = nn.mean(wide, axis=others, keepdims=True)
        squares = nn.elementwise(lambda x, centre: (x - centre) ** 2, wide, centre, name="squares")
        statistics = [nn.flatten(centre), nn.mean(squares, axis=others)]
        running = [
            nn.elementwise(lambda old, new: cast(old * momentum + new * (1 - momentum), old.dtype), *pair)
            for pair in zip((mean, variance), statistics, strict=True)
        ]
    vectors = [*statistics, nn.flatten(scale), nn.flatten(bias)]
    return nn.reshape(nn.batch_norm(rows, *vectors, epsilon=_epsilon(node, x, epsilon)), x.shape), *running


@lowering("InstanceNormalization")
def instance_normalization(
    node: NodeContext, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    return nn.instance_norm(x, scale, bias, epsilon=_epsilon(node, x, epsilon))


@lowering("GroupNormalization")
def group_normalization(
    node: NodeContext,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: DType = DType.FLOAT32,
) -> Tensor:
    if node.opset < 21:
        # There was a scale and a bias for each group, and not for each channel.
        grid = (num_groups, x.shape[1] // num_groups)
        scale, bias = (nn.flatten(nn.broadcast_to(along(each, 0, 2), grid)) for each in (scale, bias))
    small = _epsilon(node, x, epsilon)
    return _stashed(x, stash_type, lambda x: nn.group_norm(x, scale, bias, groups=num_groups, epsilon=small))


# onnxruntime's optimiser writes it in opsets that do not have it yet.
@lowering("LayerNormalization", any_opset=True)
def layer_normalization(
    node: NodeContext,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: DType = DType.FLOAT32,
) -> Tensor:
    if any(node.wanted[1:]):
        raise UseFunctionBody
    axes, small = _from_axis(x, axis), _epsilon(node, x, epsilon)
    return _stashed(x, stash_type, lambda x: nn.layer_norm(x, scale, bias, axis=axes, epsilon=small))


@lowering("RMSNormalization")
def rms_normalization(
    node: NodeContext,
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: DType = DType.FLOAT32,
) -> Tensor:
    axes, small = _from_axis(x, axis), _epsilon(node, x, epsilon)
    return nn.cast(
        _stashed(x, stash_type, lambda x: nn.rms_norm(x, scale, axis=axes, epsilon=small)), scale.dtype
    )


@lowering("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = p_norm(x, p, [axis])
    return nn.elementwise(lambda x, norm: if_then_else(norm == 0, 0, x / norm), x, norm, name="normalized")


@lowering("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    k = reductions.reduce_axis(size)

    def window(index: Indices) -> Expression:
        channel = index[1] + k - (size - 1) // 2
        inside = (channel >= 0) & (channel < x.shape[1])
        return reductions.sum(if_then_else(inside, widened(x[replaced(index, 1, channel)]) ** 2, 0), k)

    squares = stage(x.shape, window, "squares")
    return stage(
        x.shape, lambda at: cast(x[at] / (bias + alpha / size * squares[at]) ** beta, x.dtype), "lrn"
    )
