"""The trigonometric functions and their inverses."""

import functools
from collections.abc import Callable

from ....runtime.dtypes import DType
from ..writer import type_suffix
from . import angles, coefficients
from .elementary import with_sign_of
from .number import Number, call_by_lane, define_once

#: A function of an angle x, given x and the reduction of |x| to a quadrant and a remainder.
_OfReduced = Callable[[Number, Number, Number], Number]


def _sine_and_cosine(r: Number) -> tuple[Number, Number]:
    square = r * r
    sine = (r * square).multiply_add(square.polynomial(coefficients.SIN[r.dtype]), r)
    return sine, square.polynomial((1, -0.5, *coefficients.COS[r.dtype]))


def _negated_where(sign: Number, value: Number) -> Number:
    """The value, negated where the top bit of the integer `sign` is set."""
    return (value.bits ^ sign & 1 << value.dtype.bits - 1).view(value.dtype)


def _sin(x: Number, quadrant: Number, r: Number) -> Number:
    sine, cosine = _sine_and_cosine(r)
    return _negated_where(
        x.bits ^ quadrant << x.dtype.bits - 2, sine.unless((quadrant & 1).differs(0), cosine)
    )


def _cos(x: Number, quadrant: Number, r: Number) -> Number:
    return _sin(x.like(0), quadrant + 1, r)


def _tan(x: Number, quadrant: Number, r: Number) -> Number:
    (sine, cosine), is_odd = _sine_and_cosine(r), (quadrant & 1).differs(0)
    ratio = sine.unless(is_odd, cosine) / cosine.unless(is_odd, sine)
    return _negated_where(x.bits ^ quadrant << x.dtype.bits - 1, ratio)


def _of_any_angle(name: str, function: _OfReduced, x: Number) -> Number:
    """A vector with a huge angle branches to a cold function, whose results only those lanes take."""
    writer, is_far = x.writer, abs(x) > angles.REACH
    near, slot = function(x, *angles.reduced(abs(x))), writer.stack_slot(x.value.type, 1)
    symbol = _define_from_afar(name, function, x)

    def from_afar() -> None:
        far = writer.effect(x.value.element, x.lanes, writer.call_text(symbol, x.value.type, x.value))
        writer.write(f"store {near.unless(is_far, x.holding(far)).value}, {slot}")

    writer.write(f"store {near.value}, {slot}")
    any_lane = f"llvm.vector.reduce.or.{type_suffix('i1', x.lanes)}"
    writer.branch(is_far.value if x.lanes == 1 else writer.call(any_lane, "i1", 1, is_far.value), from_afar)
    return x.holding(writer.effect(x.value.element, x.lanes, f"load {x.value.type}, {slot}"))


def _define_from_afar(name: str, function: _OfReduced, x: Number) -> str:
    scalar, vector = (f"kf.{name}_from_afar.{x.dtype}x{lanes}" for lanes in (1, x.lanes))
    define_once(scalar, "noinline cold", lambda x: function(x, *angles.reduced_from_afar(abs(x))), [x], 1)
    define_once(vector, "noinline cold", functools.partial(call_by_lane, scalar), [x], x.lanes)
    return vector


def _atan2(y: Number, x: Number) -> Number:
    rise, run = abs(y), abs(x)
    is_steep = rise > run
    slope = rise.unless(is_steep, run) / run.unless(is_steep, rise)
    # Two zeros, or two infinities, have no quotient.
    slope = slope.unless(rise.equals(run), x.like(1).unless(rise.equals(0), 0))
    square = slope * slope
    angle = (slope * square).multiply_add(square.polynomial(coefficients.ATAN[x.dtype]), slope)
    is_behind, precision = x.view(DType(f"int{x.dtype.bits}")) < 0, x.dtype.finfo.nmant + 1
    quarters = x.like(0).unless(is_behind, 2).unless(is_steep, 1)
    high, low = angles.parts_of(angles.HALF_PI, precision, precision)
    angle = quarters.multiply_add(low, angle.unless(is_steep ^ is_behind, -angle))
    return with_sign_of(y, quarters.multiply_add(high, angle))


def _other_leg(x: Number) -> Number:
    """sqrt(1 - x * x), with no cancellation."""
    return ((x.like(1) - x) * (x + 1)).intrinsic("sqrt")


TRIGONOMETRIC_FUNCTIONS: dict[str, Callable[..., Number]] = {
    "sin": functools.partial(_of_any_angle, "sin", _sin),
    "cos": functools.partial(_of_any_angle, "cos", _cos),
    "tan": functools.partial(_of_any_angle, "tan", _tan),
    "asin": lambda x: _atan2(x, _other_leg(x)),
    "acos": lambda x: _atan2(_other_leg(x), x),
    "atan": lambda x: _atan2(x, x.like(1)),
    "atan2": _atan2,
}
