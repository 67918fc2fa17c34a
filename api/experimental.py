"""Extending the compiler. These names expose its internals, and may change from one release to the next."""

from .compiler.bank_conflicts import count_bank_conflicts
from .compiler.intrinsics import DotProduct, register_intrinsic
from .compiler.language.text.vocabulary import verbatim
from .compiler.loops.program import Allocate, For, If, Program, Store, transform, walk
from .compiler.lowering import add_pass, lowering_steps, remove_pass
from .compiler.schedule.instruction import instruction
from .compiler.stages.stage import LoopKind

Mark = LoopKind  # Its name in release 0.1.

__all__ = [
    "Allocate",
    "DotProduct",
    "For",
    "If",
    "LoopKind",
    "Mark",
    "Program",
    "Store",
    "add_pass",
    "count_bank_conflicts",
    "instruction",
    "lowering_steps",
    "register_intrinsic",
    "remove_pass",
    "transform",
    "verbatim",
    "walk",
]
