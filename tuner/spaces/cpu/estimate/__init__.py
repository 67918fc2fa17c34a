"""An estimate of a schedule's time in cycles, from its loops and strides alone. It only has to rank."""

from ...backend import Estimate
from .estimate import estimate

__all__ = ["Estimate", "estimate"]
