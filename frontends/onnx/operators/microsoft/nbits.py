"""Weights of a few bits, with a scale for each block. The graph's passes keep them that small."""

from .....compiler import nn
from .....compiler.language.expression import Expression, Operand
from .....compiler.language.functions import cast, nearbyint
from .....compiler.language.promotion import as_expression
from .....compiler.language.tensor import Tensor
from .....compiler.nn.precision import widened, working_dtype
from .....compiler.nn.products import contraction
from .....compiler.nn.stages import Indices, resized, stage
from .....runtime.dtypes import DType
from .....runtime.module.arguments import Array
from ...registry import NodeContext, lowering, refuse
from ..common import axis_of
from ..formats.narrow import numbers
from ..indexing import positions

_INT8_ACCURACY = 4


def _per_byte(bits: int) -> int:
    return 8 // bits if bits in (2, 4, 8) else refuse(f"bits={bits} is not supported, only 2, 4, 8.")


def _field(byte: Expression, number: Operand, bits: int) -> Expression:
    """One of the integers in a byte. The first has the lowest bits."""
    return (widened(byte) >> (number * bits)) & ((1 << bits) - 1)


def _element(packed: Tensor, index: Indices, bits: int) -> Expression:
    """An integer of a tensor that is packed along its last axis."""
    count = _per_byte(bits)
    return _field(packed[*index[:-1], index[-1] // count], index[-1] % count, bits)


@lowering("com.microsoft.MatMulNBits")
def matmul_nbits(
    node: NodeContext,
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    g_idx: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    """a @ weight.T, where each of the weight's N rows of K integers is cut into blocks.

    `accuracy_level` is the least precision that `a` may be rounded to.
    """
    count, blocks = _per_byte(bits), -(-K // block_size)
    if g_idx is not None:
        refuse("its input g_idx is not supported.")
    if a.shape[-1] != K or b.dtype is not DType.UINT8 or block_size % count:
        refuse(f"A of shape {a.shape} and B of {b.dtype} do not fit K={K} and block_size={block_size}.")
    packed, factors = nn.reshape(b, (N, blocks * block_size // count)), nn.reshape(scales, (N, blocks))
    rows = nn.pad(a, [*[0] * (len(a.shape) - 1), (0, blocks * block_size - K)])
    if accuracy_level == _INT8_ACCURACY and working_dtype(a.dtype) is DType.FLOAT32:
        rows = _rounded_to_bytes(rows, block_size)

    def unpacked(tensor: Tensor, length: int, name: str) -> Tensor:
        return stage((N, length), lambda at: cast(_element(tensor, at, bits), DType.UINT8), name)

    integers, middle = (
        unpacked(packed, blocks * block_size, "integers"),
        node.constant(2 ** (bits - 1), DType.UINT8),
    )
    zeros = None if zero_points is None else nn.reshape(zero_points, (N, -1))
    if zeros is not None and zeros.dtype is DType.UINT8:
        zeros = unpacked(zeros, blocks, "zero_points")

    def element(at: Indices) -> Expression:
        block, real = (at[0], at[1] // block_size), working_dtype(a.dtype)
        zero = middle[()] if zeros is None else zeros[block]
        return (cast(integers[at], real) - cast(zero, real)) * widened(factors[block])

    weight = stage(integers.shape, element, "dequantize")

    def term(index: Indices, k: Indices) -> Expression:
        return widened(rows[*index[:-1], *k]) * weight[index[-1], *k]

    product = contraction((*a.shape[:-1], N), {"k": blocks * block_size}, term, a.dtype, "matmul_nbits")
    return product if bias is None else nn.bias_add(product, bias, axis=-1)


def _rounded_to_bytes(rows: Tensor, block_size: int) -> Tensor:
    """Each element as a multiple, from -127 to 127, of its block's scale."""
    *outer, length = rows.shape
    magnitudes = nn.elementwise(lambda x: abs(widened(x)), rows, name="magnitudes")
    largest = nn.max(nn.reshape(magnitudes, (*outer, length // block_size, block_size)), axis=-1)
    scales = nn.elementwise(lambda x: x / 127, largest, name="scales")

    def scale(at: Indices) -> Expression:
        return scales[*at[:-1], at[-1] // block_size]

    # In a block of zeros this is NaN, which the cast takes to 0.
    integers = stage(
        rows.shape, lambda at: cast(nearbyint(widened(rows[at]) / scale(at)), DType.INT8), "quantize"
    )
    return stage(rows.shape, lambda at: cast(integers[at], DType.FLOAT32) * scale(at), "dequantize")


@lowering("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    node: NodeContext,
    data: Tensor | Array,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | Array | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """The data has a 4-bit element type, or is bytes that are packed along the last axis."""
    is_packed, table = isinstance(data, Tensor), numbers(node, data)
    zeros = None if zero_points is None else numbers(node, zero_points)
    last = len(table.shape) - 1
    shape = resized(table.shape, last, table.shape[last] * _per_byte(bits)) if is_packed else table.shape
    axis, blocked = axis_of(table, gather_axis), axis_of(table, quantize_axis)
    if scales.shape != resized(shape, blocked, -(-shape[blocked] // block_size)):
        refuse(f"the shape {scales.shape} has not one scale for each block of {block_size} in {shape}.")
    after, position = axis + len(indices.shape), positions(node, indices, shape[axis])

    def integer(tensor: Tensor, at: Indices) -> Expression:
        return _element(tensor, at, bits) if is_packed else widened(tensor[at])

    def element(index: Indices) -> Expression:
        at = (*index[:axis], as_expression(position(index[axis:after])), *index[after:])
        block = (*at[:blocked], at[blocked] // block_size, *at[blocked + 1 :])
        zero = 2 ** (bits - 1) * is_packed if zeros is None else integer(zeros, block)
        return cast((integer(table, at) - zero) * widened(scales[block]), scales.dtype)

    return stage((*shape[:axis], *indices.shape, *shape[axis + 1 :]), element, "gather")
