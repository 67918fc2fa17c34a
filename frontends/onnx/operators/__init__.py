"""A short function for each ONNX operator. Importing this package registers them all."""

from . import (
    constants,
    control,
    elementwise,
    formats,
    images,
    indexing,
    microsoft,
    normalization,
    ordered,
    products,
    quantized,
    reductions,
    signals,
    views,
    windows,
)

__all__ = [
    "constants",
    "control",
    "elementwise",
    "formats",
    "images",
    "indexing",
    "microsoft",
    "normalization",
    "ordered",
    "products",
    "quantized",
    "reductions",
    "signals",
    "views",
    "windows",
]
