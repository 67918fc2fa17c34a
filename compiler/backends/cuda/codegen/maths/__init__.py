"""The functions that a CPU's kernels take from the C library. A GPU has none, so a module brings its own.

They are computed in float64 whatever the dtype. A simulation runs these very definitions.
"""

from collections.abc import Callable

from ......runtime.dtypes import DType
from .....llvm.maths.conversions import cast
from .....llvm.maths.number import Number, call_by_lane, define_once, element_type
from .....llvm.writer import FunctionWriter, ModuleWriter, Value
from . import powers, trigonometry
from .remainder import fmod

_FUNCTIONS: dict[str, Callable[..., Number]] = {
    "pow": powers.power,
    "exp2": powers.exp2,
    "log2": powers.log2,
    "log10": powers.log10,
    "log1p": powers.log1p,
    "hypot": powers.hypot,
    "sinh": powers.sinh,
    "cosh": powers.cosh,
    "asinh": powers.asinh,
    "acosh": powers.acosh,
    "atanh": powers.atanh,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "tan": trigonometry.tan,
    "asin": trigonometry.asin,
    "acos": trigonometry.acos,
    "atan": trigonometry.atan,
    "atan2": trigonometry.atan2,
    "fmod": fmod,
}


def define_library(module_writer: ModuleWriter) -> None:
    """Replace the module's declarations of these functions by definitions."""
    for name in _FUNCTIONS:
        for symbol, dtype in ((name, DType.FLOAT64), (f"{name}f", DType.FLOAT32)):
            if module_writer.symbols.pop(symbol, None):
                _define(module_writer, symbol, name, dtype)


def _define(module_writer: ModuleWriter, symbol: str, name: str, dtype: DType) -> None:
    function = _FUNCTIONS[name]

    def through_float64(*operands: Number) -> Number:
        wide = [cast(each, DType.FLOAT64) if dtype is DType.FLOAT32 else each for each in operands]
        define_once(f"kf.library.{name}", "noinline", function, wide, 1)
        return call_by_lane(f"kf.library.{name}", *wide).convert("fptrunc", dtype)

    operand = Number(FunctionWriter(module_writer), Value("poison", element_type(dtype)), dtype)
    define_once(symbol, "alwaysinline", through_float64, [operand] * function.__code__.co_argcount, 1)
