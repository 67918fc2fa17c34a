"""The built-in search space for GPUs, and the estimate that ranks it. Its rules read structure, never a name.

Each rule offers its most promising option first.
"""

from .backend import CudaSearchBackend
from .estimate import estimate_on_gpu
from .space import GpuSpace

__all__ = ["CudaSearchBackend", "GpuSpace", "estimate_on_gpu"]
