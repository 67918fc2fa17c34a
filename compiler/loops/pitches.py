"""Offsets into a buffer whose strides are known only at run time.

Such an offset is a polynomial. With pitches p and q, from the inside out, it is `a + p * (b + q * c)` for
some linear forms a, b and c. It is kept as one linear form, by standing a huge number in for every pitch.
The passes then see a far stride and need no other case, and code generation takes the form apart again.
"""

from collections.abc import Sequence
from functools import lru_cache

from ..language.linear import Atom, Linear, Variable

#: It is prime, so that no division in an index cancels it.
PITCH = 2**127 - 1


def pitched_shape(shape: Sequence[int], pitched: Sequence[int]) -> tuple[int, ...]:
    return tuple(PITCH if dimension in pitched else extent for dimension, extent in enumerate(shape))


@lru_cache(maxsize=4096)
def by_pitch(offset: Linear) -> tuple[Linear, ...]:
    """The forms a, b, c and so on. Each is multiplied by one more pitch than the one before."""
    near: dict[Atom, int] = {}
    far: dict[Atom, int] = {}
    for atom, coefficient in offset.terms.items():
        for terms, factor in zip((far, near), _separate(coefficient), strict=True):
            if factor:
                terms[atom] = factor
    rest, constant = _separate(offset.constant)
    return (Linear(near, constant), *(by_pitch(Linear(far, rest)) if far or rest else ()))


def offset_text(offset: Linear, pitches: Sequence[Variable]) -> str:
    terms = []
    for count, form in enumerate(by_pitch(offset) if pitches else (offset,)):
        if count and form != Linear.of(0):
            text = f"({form})" if " " in repr(form) else repr(form)
            terms.append(" * ".join([text, *(pitch.name for pitch in pitches[::-1][:count])]))
        elif not count and (form != Linear.of(0) or offset == form):
            terms.append(repr(form))
    return " + ".join(reversed(terms))


def _separate(number: int) -> tuple[int, int]:
    """The nearest multiple of the pitch, as a count, and what is left."""
    count = (number + PITCH // 2) // PITCH
    return count, number - count * PITCH
