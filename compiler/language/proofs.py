"""Proving inequalities between forms, where the ranges of their variables alone do not decide them.

A form's own range takes each axis up to its capacity. Here an axis stays below its run-time extent.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache

from .linear import Atom, Division, Linear, SizeProduct, Variable
from .sizes import extent_form, is_size, is_sized

# Elimination can square the number of inequalities at each step. Past this many, the proof is given up.
_MOST_INEQUALITIES = 200

# `constant + sum(coefficient * atom) >= 0`, with the constant under the key None.
_Row = dict[Atom | None, int]


def axis_facts(variables: Iterable[Variable]) -> list[Linear]:
    """A form that is at least 0 for each variable whose extent is a size: it lies below that."""
    return [extent_form(each.extent) - 1 - each.form for each in variables if is_sized(each.extent)]


def implies(facts: Sequence[Linear], need: Linear) -> bool:
    """Whether `need >= 0` wherever every fact is at least 0. False may also mean that no proof was found."""
    return need.low >= 0 or _implies(tuple(facts), need)


@lru_cache(maxsize=256)  # Checking one stage asks the same questions several times.
def _implies(facts: tuple[Linear, ...], need: Linear) -> bool:
    known = [*facts, *axis_facts(need.variables.union(*(fact.variables for fact in facts)))]
    return any((need - fact).low >= 0 for fact in known) or _is_impossible([*known, -need - 1])


def lower_bound(form: Linear) -> Linear:
    """A form of sizes alone that `form` is never below."""
    parts = []
    for atom, coefficient in form.terms.items():
        if all(map(is_size, atom.variables)):
            end = Linear({atom: 1})
        elif isinstance(atom, Variable):
            end = Linear.of(0) if coefficient > 0 else extent_form(atom.extent) - 1
        elif atom.remainder:
            end = Linear.of(atom.low if coefficient > 0 else atom.high)
        else:
            end = atom.of(lower_bound(atom.dividend) if coefficient > 0 else -lower_bound(-atom.dividend))
        parts.append((end, coefficient))
    return Linear.combine(parts, form.constant)


def _is_impossible(forms: Sequence[Linear]) -> bool:
    """Fourier-Motzkin elimination, with each inequality rounded to the integers."""
    rows = _rows(forms)
    while len(rows) <= _MOST_INEQUALITIES:
        tightest: dict[frozenset[tuple[Atom | None, int]], int] = {}
        for row in rows:
            constant = row.pop(None, 0)
            if unit := math.gcd(*row.values()):
                key = frozenset((atom, factor // unit) for atom, factor in row.items() if factor)
                tightest[key] = min(constant // unit, tightest.get(key, constant // unit))
            elif constant < 0:
                return True
        rows = [{**dict(key), None: constant} for key, constant in tightest.items()]
        if not rows:
            return False
        rows = _eliminate(rows)
    return False


def _eliminate(rows: list[_Row]) -> list[_Row]:
    """The inequalities without the atom that adds the fewest new ones. Unit coefficients lose nothing."""
    above = Counter(atom for row in rows for atom, factor in row.items() if atom and factor > 0)
    below = Counter(atom for row in rows for atom, factor in row.items() if atom and factor < 0)
    scaled = {atom for row in rows for atom, factor in row.items() if abs(factor) > 1}
    chosen = min(above | below, key=lambda atom: (atom in scaled, above[atom] * below[atom], repr(atom)))
    return [row for row in rows if chosen not in row] + [
        {atom: up.get(atom, 0) * -down[chosen] + down.get(atom, 0) * up[chosen] for atom in up | down}
        for up in rows
        if up.get(chosen, 0) > 0
        for down in rows
        if down.get(chosen, 0) < 0
    ]


def _rows(forms: Sequence[Linear]) -> list[_Row]:
    """The forms over variables and quotients, with the inequalities that define each of those."""
    rows = [_row(form) for form in forms]
    defined: set[Atom | None] = {None}
    for row in rows:  # It grows on the way.
        for atom in [each for each in row if each not in defined]:
            defined.add(atom)
            if isinstance(atom, Division):
                rest = _row(Linear({Division(atom.dividend, atom.divisor, remainder=True): 1}))
                short = {key: -factor for key, factor in rest.items()}
                rows += [rest, {**short, None: short[None] + atom.divisor - 1}]
            elif isinstance(atom, Variable):
                rows += [{atom: 1, None: -atom.low}, {atom: -1, None: atom.high}]
                if isinstance(atom, SizeProduct) and all(factor.low >= 0 for factor in atom.factors):
                    rows += [_row(atom.form - factor * _others_low(atom, factor)) for factor in atom.factors]
    return rows


def _others_low(product: SizeProduct, factor: Linear) -> int:
    others = list(product.factors)
    others.remove(factor)
    return math.prod(other.low for other in others)


def _row(form: Linear) -> _Row:
    """A form with each remainder written as `dividend - divisor * quotient`."""
    row: Counter[Atom | None] = Counter({None: form.constant})
    for atom, coefficient in form.terms.items():
        if isinstance(atom, Division) and atom.remainder:
            row.update({key: coefficient * factor for key, factor in _row(atom.dividend).items()})
            row[Division(atom.dividend, atom.divisor, remainder=False)] -= coefficient * atom.divisor
        else:
            row[atom] += coefficient
    return dict(row)
