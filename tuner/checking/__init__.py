"""Test inputs for a workload, the outputs that they must give, and how far a right kernel may stray."""

from .cases import Arrays, Case, check_fits, given_inputs, make_cases

__all__ = ["Arrays", "Case", "check_fits", "given_inputs", "make_cases"]
