"""Test inputs for a workload, the outputs that they must give, and how far a right kernel may stray."""

from ...rpc.case import Case
from .cases import Arrays, given_inputs, make_cases
from .coverage import unchecked
from .sizes import check_fits

__all__ = ["Arrays", "Case", "check_fits", "given_inputs", "make_cases", "unchecked"]
