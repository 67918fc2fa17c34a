"""Operators from tensors to tensors, which compose with each other and with kf.compute."""

from .compiler.nn import *  # noqa: F403
from .compiler.nn import __all__ as __all__
