"""Rounding a float32 to TF32, which keeps 10 of its 23 fraction bits, and recognising that.

It is spelt in plain operations, so every back end computes it. A GPU's tensor cores multiply such operands.
"""

import numpy as np
from numpy.typing import NDArray

from ...runtime.dtypes import DType
from .expression import Expression, Operation
from .functions import isnan, reinterpret
from .operations import select
from .softmax_exp import paired_forms

_HALF_STEP, _KEPT_BITS = 0x0000_1000, 0xFFFF_E000


def to_tf32(x: Expression) -> Expression:
    """The nearest TF32 value, with ties away from zero as in cvt.rna.tf32.f32."""
    bits = (reinterpret(x, DType.UINT32) + _HALF_STEP) & _KEPT_BITS
    # The carry could take a NaN to an infinity or to zero.
    return select(isnan(x), x, reinterpret(bits, DType.FLOAT32))


def tf32_values(x: NDArray[np.float32]) -> NDArray[np.float32]:
    """What `to_tf32` gives for each element."""
    bits = np.asarray((x.view(np.uint32) + np.uint32(_HALF_STEP)) & np.uint32(_KEPT_BITS))
    return np.where(np.isnan(x), x, bits.view(np.float32))


def unrounded(node: Expression) -> Expression | None:
    """What `to_tf32` was given, if the node is its result."""
    match node:
        case Operation(name="select", dtype=DType.FLOAT32, operands=(_, x, Operation(name="reinterpret"))):
            pairs = paired_forms(node, to_tf32(x))
            if pairs is not None and all(first == second for first, second in pairs):
                return x
    return None
