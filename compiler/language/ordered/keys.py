"""Sorting compares integers: a key for each term, which is less where the term comes earlier."""

from ....runtime.dtypes import DType
from ..expression import Expression, Operation
from ..operations import operate, select
from ..promotion import cast, constant
from .nodes import Sort


def sort_key(sort: Sort) -> Expression:
    """An int32, or an int64 for terms of 64 bits. The two zeros are equal, and so are all NaNs."""
    term = sort.value
    dtype = DType.INT64 if term.dtype.bits == 64 else DType.INT32
    lowest, highest = (constant(limit, dtype) for limit in dtype.limits)
    if term.dtype.is_float:
        wide = cast(term, DType(f"float{dtype.bits}"))
        bits = Operation("reinterpret", (wide,), dtype)
        # A float is a sign and a magnitude, and the magnitudes' bits are ordered as integers are.
        key = select(operate("less", bits, 0), operate("subtract", lowest, bits), bits)
        key = select(operate("not_equal", wide, wide), highest, key)
    elif term.dtype.is_signed or term.dtype.bits < 32:
        key = cast(term, dtype)
    else:
        key = operate("xor", cast(term, dtype), lowest)
    return operate("not", key) if sort.is_descending else key
