"""How arithmetic maps onto vector registers. Code generation and the search's estimate both follow this."""

from ...runtime.dtypes import DType
from ...runtime.targets.target import Target
from ..language.expression import Expression, Operation

#: The functions that are evaluated as a polynomial, which is one long chain of dependent operations.
#: With each is about how many multiply-adds it costs in float32.
SERIES = {
    **dict.fromkeys(("exp", "exp2", "log", "log2", "tanh", "erf", "sigmoid"), 16),
    **dict.fromkeys(("sin", "cos", "log1p", "cosh", "hypot"), 24),
    **dict.fromkeys(("tan", "sinh", "atan", "atan2", "asin", "acos", "atanh", "exp10"), 40),
    **dict.fromkeys(("asinh", "acosh", "log10"), 60),
    "pow": 120,
}


def vector_lanes(target: Target, dtype: DType) -> int:
    """How many elements fill a register. Half-precision floats are computed in single precision."""
    return max(1, target.vector_bytes // max(dtype.bytes, 4 * dtype.is_float))


def whole_lanes(lanes: int) -> int:
    """The lanes of the smallest register that holds this many: the next power of two."""
    return 1 << (lanes - 1).bit_length()


def has_cheap_masks(target: Target) -> bool:
    """Whether a masked load or store costs no more than a plain one."""
    return target.has("avx512bw")


def is_multiply_add(combiner: str | None, term: Expression) -> bool:
    """Whether a reduction takes in this term with a fused multiply-add."""
    is_product = isinstance(term, Operation) and term.name == "multiply"
    return combiner == "add" and is_product and term.dtype.is_float
