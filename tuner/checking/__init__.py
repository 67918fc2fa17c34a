"""Test inputs for a workload, the outputs that they must give, and how far a right kernel may stray."""

from ...rpc.case import Case
from .cases import Arrays, check_fits, given_inputs, make_cases

__all__ = ["Arrays", "Case", "check_fits", "given_inputs", "make_cases"]
