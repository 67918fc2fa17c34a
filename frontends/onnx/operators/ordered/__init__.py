"""Operators that have an ordered loop: scans, sorts, scatters and recurrent layers."""

from . import recurrent, scans, scatters, selections

__all__ = ["recurrent", "scans", "scatters", "selections"]
