"""The built-in search space for CPUs. Its rules read a workload's structure and the target, never a name.

Each rule offers its most promising option first.
"""

from .space import CpuSpace

__all__ = ["CpuSpace"]
