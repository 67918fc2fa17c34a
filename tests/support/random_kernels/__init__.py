"""Random workloads under random schedules. A seed settles everything about a case.

To check many, from the repository's root: PYTHONPATH=tests .venv/bin/python -m random_kernels --count 20000
"""

from .cases import Case, check_seeds, random_case

__all__ = ["Case", "check_seeds", "random_case"]
