"""The search space for CPUs, and the estimate that ranks it."""

from .backend import CpuSearchBackend

__all__ = ["CpuSearchBackend"]
