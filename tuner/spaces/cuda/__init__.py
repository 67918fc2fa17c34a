"""The built-in search space for GPUs, and the estimate that ranks it. Its rules read structure, never a name.

Each rule offers its most promising option first.
"""

from .estimate import estimate_on_gpu
from .space import GpuSpace

__all__ = ["GpuSpace", "estimate_on_gpu"]
