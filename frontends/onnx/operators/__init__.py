"""A short function for each ONNX operator. Importing this package registers them all."""

from . import (
    constants,
    control,
    elementwise,
    indexing,
    normalization,
    products,
    qlinear,
    quantized,
    reductions,
    sampling,
    views,
    windows,
)

__all__ = [
    "constants",
    "control",
    "elementwise",
    "indexing",
    "normalization",
    "products",
    "qlinear",
    "quantized",
    "reductions",
    "sampling",
    "views",
    "windows",
]
