"""Resizing and sampling images, and the pools that need more than a kf.nn operator."""

from . import pooling, resizing, sampling

__all__ = ["pooling", "resizing", "sampling"]
