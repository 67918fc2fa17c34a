"""The C library's fmod, for a GPU. NVPTX lowers `frem` through a rounded quotient, which is not exact."""

import math

from .....runtime.dtypes import DType
from ....llvm.maths.number import Number, call_by_lane, define_once, element_type
from ....llvm.writer import FunctionWriter, ModuleWriter, Value, literal

# How far a 53-bit mantissa can be shifted within 64 bits.
_STEP = 11


def define_remainder(module_writer: ModuleWriter) -> None:
    """Replace the module's declarations of fmod by definitions. A simulation runs these very ones."""

    def through_float64(x: Number, y: Number) -> Number:
        wide = [each.convert("fpext", DType.FLOAT64) for each in (x, y)]
        define_once("kf.library.fmod", "noinline", _fmod, wide, 1)
        return call_by_lane("kf.library.fmod", *wide).convert("fptrunc", x.dtype)

    for symbol, dtype in (("fmod", DType.FLOAT64), ("fmodf", DType.FLOAT32)):
        if module_writer.symbols.pop(symbol, None):
            operand = Number(FunctionWriter(module_writer), Value("poison", element_type(dtype)), dtype)
            define_once(symbol, "alwaysinline", through_float64, [operand] * 2, 1)


def _parts(x: Number) -> tuple[Number, Number]:
    """Integers m and e such that |x| = m 2**(e - 1075)."""
    bits = abs(x).bits
    exponent = (bits >> 52).at_least(1)
    return bits - (exponent - 1 << 52), exponent.view(DType.INT64)


def _fmod(x: Number, y: Number) -> Number:
    writer = x.writer
    (dividend, high), (divisor, low) = _parts(x), _parts(y)
    divisor, distance = divisor.at_least(1), high - low
    slot = writer.stack_slot("i64", 1)

    def rest() -> Number:
        return dividend.holding(writer.effect("i64", 1, f"load i64, {slot}"))

    writer.write(f"store {(dividend % divisor).value}, {slot}")
    with writer.loop(literal(0, "i64"), distance.value, _STEP) as done:
        count = (distance - distance.holding(done)).at_most(_STEP)
        writer.write(f"store {((rest() << count) % divisor).value}, {slot}")
    exponent = (low - 1075).resize(DType.INT32)
    result = call_by_lane("llvm.ldexp.f64.i32", rest().convert("uitofp", x.dtype), exponent)
    result = result.intrinsic("copysign", x).unless(abs(x) < abs(y), x)
    return result.unless(~((abs(x) < math.inf) & (abs(y) > 0)), math.nan)
