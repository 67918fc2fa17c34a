"""A short function for each ATen operator. Importing this package registers them all."""

from . import (
    activations,
    constants,
    elementwise,
    indexing,
    normalization,
    ordered,
    products,
    reductions,
    scattering,
    views,
    windows,
)

__all__ = [
    "activations",
    "constants",
    "elementwise",
    "indexing",
    "normalization",
    "ordered",
    "products",
    "reductions",
    "scattering",
    "views",
    "windows",
]
