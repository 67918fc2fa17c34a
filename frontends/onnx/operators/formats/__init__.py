"""Conversions between element types, those that the language lacks included."""

from . import casts

__all__ = ["casts"]
