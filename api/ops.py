"""The operator library. Each function returns a Workload, and has a default for every argument."""

from .compiler.ops import *  # noqa: F403
from .compiler.ops import __all__ as __all__
