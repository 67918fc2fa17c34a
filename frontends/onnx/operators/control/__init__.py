"""Branches, loops and sequences."""

from . import branches, loops, sequences

__all__ = ["branches", "loops", "sequences"]
