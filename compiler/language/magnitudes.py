"""How large an integer can be, where its definition clamps it or takes only some of its bits."""

from .expression import Constant, Expression, Load, Operation
from .tensor import Tensor

# Past this depth a value is taken to fill its dtype, so a long definition costs no more than a short one.
_DEPTH = 10
_CHOICES = {"minimum": (min, min), "maximum": (max, max), "select": (min, max)}


def magnitude(value: Expression) -> int:
    """A bound on its absolute value."""
    return max(map(abs, _interval(value, _DEPTH)))


def _interval(value: Expression, depth: int) -> tuple[int, int]:
    lowest, highest = map(int, value.dtype.limits)
    found = _by_definition(value, depth - 1) if depth else None
    # One that leaves its dtype wraps around, and may then be anything.
    return found if found and lowest <= found[0] and found[1] <= highest else (lowest, highest)


def _by_definition(value: Expression, depth: int) -> tuple[int, int] | None:
    match value:
        case Constant():
            return int(value.value), int(value.value)
        case Load(tensor=Tensor(body=Expression() as body, reduction=None, is_ordered=False)):
            # A gather from an empty tensor gives 0.
            low, high = _interval(body, depth)
            return min(low, 0), max(high, 0)
        case Operation(name="cast", operands=(narrow,)) if narrow.dtype.is_integer:
            return _interval(narrow, depth)
        case Operation(name=name, operands=(*_, first, second)) if name in _CHOICES:
            lows, highs = zip(_interval(first, depth), _interval(second, depth), strict=True)
            of_lows, of_highs = _CHOICES[name]
            return of_lows(lows), of_highs(highs)
        case Operation(name="and", operands=(_, Constant(value=int(mask)))) if mask >= 0:
            return 0, mask
        case Operation(name="shift_right", operands=(whole, Constant(value=int(bits)))):
            low, high = _interval(whole, depth)
            return (low >> bits, high >> bits) if 0 <= bits < value.dtype.bits else None
    return None
