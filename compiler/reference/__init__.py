"""What a workload computes, worked out by NumPy.

Kernels are checked against this, so it shares nothing with lowering, code generation or constant folding.
"""

from .stages import evaluate, evaluate_stage

__all__ = ["evaluate", "evaluate_stage"]
