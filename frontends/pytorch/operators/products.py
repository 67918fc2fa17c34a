"""Matrix products and attention."""

from ....compiler import nn
from ....compiler.language.expression import Operand
from ....compiler.language.tensor import Tensor
from ....compiler.nn.precision import working_dtype
from ....compiler.nn.products import matmul_as
from ...onnx.builder import size_of
from ..registry import Call, lowering, refuse
from .common import pointwise
from .constants import filled
from .elementwise import scaled


@lowering("_int_mm", "bmm", "dot", "matmul", "mm", "mv", takes_empty=True)
def matmul(call: Call, a: Tensor, b: Tensor) -> Tensor:
    return nn.matmul(a, b) if size_of(a) else filled(call, 0)


@lowering("addmm", "addmv", "baddbmm", takes_empty=True)
def add_product(call: Call, bias: Tensor, a: Tensor, b: Tensor, *, beta: Operand, alpha: Operand) -> Tensor:
    # Half floats are rounded once, after the addition.
    product = matmul_as(a, b, working_dtype(a.dtype), "matmul") if size_of(a) else filled(call, 0)
    if isinstance(beta, int | float) and not beta:
        # The bias is then not read, so a NaN in it does not spread.
        return pointwise(call, lambda product: scaled(product, alpha), product, name="scaled")
    return pointwise(
        call, lambda ab, bias: scaled(ab, alpha) + scaled(bias, beta), product, bias, name="bias"
    )


@lowering("addbmm")
def add_products(call: Call, bias: Tensor, a: Tensor, b: Tensor, *, beta: Operand, alpha: Operand) -> Tensor:
    rows = nn.flatten(nn.transpose(a, (1, 0, 2)), start=1)
    return add_product(call, bias, rows, nn.flatten(b, end=1), beta=beta, alpha=alpha)


@lowering("linear", takes_empty=True)
def linear(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    transposed = nn.transpose(weight) if size_of(weight) else weight
    return (
        matmul(call, x, transposed)
        if bias is None
        else add_product(call, bias, x, transposed, beta=1, alpha=1)
    )


@lowering("scaled_dot_product_attention")
def attention(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout:
        refuse("dropout is random. Call the module's eval() first.")
    return nn.attention(query, key, value, mask, causal=causal, scale=scale)


@lowering("_scaled_dot_product_flash_attention_for_cpu", first_result_only=True)
def flash_attention(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Tensor | None,
    scale: float | None,
) -> Tensor:
    return attention(call, query, key, value, attn_mask, dropout, causal, scale=scale)
