"""Holding every access of a loop program to its buffer. Guard pages cannot do that on the stack."""

import numpy as np
from kernelfarm.compiler.loops.effects import Scattered
from kernelfarm.compiler.loops.program import Allocate, For, HorizontalReduce, If, Read, Store


class _Iterations:
    """The iterations that reach a statement, as an array of values for each enclosing loop's variable."""

    def __init__(self, values, count):
        self.values, self.count = values, count

    def of(self, form):
        return np.broadcast_to(form.evaluate(self.values), self.count)

    def where(self, forms):
        if not forms:
            return self
        kept = np.all([self.of(form) >= 0 for form in forms], axis=0)
        return _Iterations({variable: each[kept] for variable, each in self.values.items()}, kept.sum())

    def inside(self, loop):
        steps = np.arange(loop.start, loop.stop)
        values = {variable: each.repeat(len(steps)) for variable, each in self.values.items()}
        every = _Iterations(values | {loop.variable: np.tile(steps, self.count)}, self.count * len(steps))
        return every.where([limit - loop.variable.form - 1 for limit in loop.limits])


def assert_stays_inside(program):
    _check(program.prepare + program.body, _Iterations({}, 1))


def _check(body, iterations):
    for statement in body:
        match statement:
            case For():
                _check(statement.body, iterations.inside(statement))
            case If():
                _check(statement.body, iterations.where([statement.condition]))
                _check(statement.otherwise, iterations.where([-statement.condition - 1]))
            case Allocate():
                _check(statement.body, iterations)
            case Store():
                running = iterations.where(statement.guards)
                for access in statement.accesses:
                    _check_access(access, running)


def _check_access(access, iterations):
    reach = access.lanes - 1 if isinstance(access, HorizontalReduce) else 0
    if isinstance(access, Read):
        iterations = iterations.where(access.guards)
        reach = sum((extent - 1) * stride for extent, stride in access.gathers)
    offset = access.offset
    if isinstance(access, Store) and isinstance(access.value, Scattered):
        moving = offset.part(lambda atom: not atom.variables.isdisjoint(access.value.places))
        # A blocked layout divides a place, and is largest at the last.
        reach = moving.evaluate({each: each.high for each in moving.variables})
        offset -= moving
    offsets = iterations.of(offset)
    inside = (offsets >= 0) & (offsets + reach < access.buffer.size)
    assert inside.all(), f"{access.buffer.name}[{access.offset}] leaves its buffer"
