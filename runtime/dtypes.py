"""The element types of tensors."""

from __future__ import annotations

from enum import StrEnum
from functools import cached_property
from typing import Any

import numpy as np


class DType(StrEnum):
    """An element type. It is also its own name, and equals NumPy's and PyTorch's types of that name."""

    BOOL = "bool"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            return str.__eq__(self, other)
        if type(other).__module__ == "torch":
            return repr(other) == f"torch.{self.value}"
        return bool(self.numpy == other) if isinstance(other, type | np.dtype) else NotImplemented

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __repr__(self) -> str:
        return repr(self.value)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(_ml_dtypes().bfloat16 if self is DType.BFLOAT16 else self.value)

    @cached_property
    def finfo(self) -> Any:
        """What numpy.finfo says of a float type."""
        return (_ml_dtypes() if self is DType.BFLOAT16 else np).finfo(self.numpy)

    @cached_property
    def bytes(self) -> int:
        return 2 if self is DType.BFLOAT16 else self.numpy.itemsize

    @cached_property
    def bits(self) -> int:
        return 8 * self.bytes

    @cached_property
    def is_float(self) -> bool:
        return "float" in self.value

    @cached_property
    def is_integer(self) -> bool:
        """True for the signed and unsigned integers, but not for bool."""
        return "int" in self.value

    @cached_property
    def is_signed(self) -> bool:
        """True for the signed integers only."""
        return self.value.startswith("int")

    @cached_property
    def limits(self) -> tuple[float, float]:
        """The lowest and the highest finite value."""
        if self.is_float:
            highest = float(self.finfo.max)
            return -highest, highest
        if self.is_integer:
            return int(np.iinfo(self.numpy).min), int(np.iinfo(self.numpy).max)
        return False, True


def _ml_dtypes() -> Any:
    """ml_dtypes takes longer to import than all else together, so only users of bfloat16 wait for it."""
    import ml_dtypes

    return ml_dtypes
