"""An analytical cost model for CPUs: cycles from a schedule's loops and strides. It only has to rank."""

from ...backend import Estimate
from .estimate import estimate

__all__ = ["Estimate", "estimate"]
