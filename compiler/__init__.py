"""Turns a workload and its schedule into a module.

The folders follow the data: language, stages, analysis, schedule, loops, llvm, backends.
"""

from .building import build
from .extensions import extension_modules
from .language.tensor import Tensor
from .language.workload import Workload
from .lowering import lower
from .schedule.schedule import Schedule
from .schedule.trace import Trace

__all__ = ["Schedule", "Tensor", "Trace", "Workload", "build", "extension_modules", "lower"]
