"""The operators that onnxruntime's quantiser and optimiser write."""

from . import attention, fused, nbits, qlinear

__all__ = ["attention", "fused", "nbits", "qlinear"]
