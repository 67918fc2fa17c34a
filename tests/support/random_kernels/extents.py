"""Holding every access of a loop program to its buffer. Guard pages cannot do that on the stack."""

import math

import numpy as np
from kernelfarm.compiler.language.linear import SizeProduct
from kernelfarm.compiler.language.sizes import extent_at, value_at
from kernelfarm.compiler.loops.effects import Scattered
from kernelfarm.compiler.loops.pitches import by_pitch
from kernelfarm.compiler.loops.program import Allocate, For, HorizontalReduce, If, Read, Store


class _Iterations:
    """The iterations that reach a statement, as an array of values for each enclosing loop's variable."""

    def __init__(self, values, count, shapes):
        """`shapes` has the value of each size and pitch."""
        self.values, self.count, self.shapes = values, count, shapes

    @property
    def sizes(self):
        return {variable.name: value for variable, value in self.shapes.items()}

    def of(self, form):
        products = {
            each: value_at(each.form, self.sizes) for each in form.variables if isinstance(each, SizeProduct)
        }
        return np.broadcast_to(form.evaluate(self.values | self.shapes | products), self.count)

    def offsets(self, buffer, offset):
        pitches = [self.shapes[pitch] for pitch in reversed(buffer.pitches)]
        return sum(self.of(form) * math.prod(pitches[:count]) for count, form in enumerate(by_pitch(offset)))

    def where(self, forms):
        if not forms:
            return self
        return self.only(np.all([self.of(form) >= 0 for form in forms], axis=0))

    def only(self, kept):
        return _Iterations(
            {variable: each[kept] for variable, each in self.values.items()}, kept.sum(), self.shapes
        )

    def inside(self, loop):
        steps = np.arange(loop.start, loop.stop)
        values = {variable: each.repeat(len(steps)) for variable, each in self.values.items()}
        every = _Iterations(
            values | {loop.variable: np.tile(steps, self.count)}, self.count * len(steps), self.shapes
        )
        value = loop.variable.form
        every = every.where(
            [*(limit - value - 1 for limit in loop.limits), *(value - each for each in loop.starts)]
        )
        for digit in loop.digits:
            own = every.of(value // digit.stride % digit.radix)
            every = every.only((own < every.of(digit.limit)) | ((own == 0) & loop.runs_once))
        return every


def assert_stays_inside(program, module, sizes):
    for store, iterations in reached(program, module, sizes):
        running = iterations.where(store.guards)
        for access in store.accesses:
            _check_access(access, running)


def reached(program, module, sizes):
    """Each store, with the iterations that come to its guards in a call with these sizes."""
    kernel = module._at([sizes[each.name] for each in program.sizes])._kernel
    shapes = dict(zip(program.shapes, kernel.shapes, strict=True))
    return _reached(program.prepare + program.body, _Iterations({}, 1, shapes))


def _reached(body, iterations):
    for statement in body if iterations.count else ():
        match statement:
            case For():
                yield from _reached(statement.body, iterations.inside(statement))
            case If():
                yield from _reached(statement.body, iterations.where([statement.condition]))
                yield from _reached(statement.otherwise, iterations.where([-statement.condition - 1]))
            case Allocate():
                yield from _reached(statement.body, iterations)
            case Store():
                yield statement, iterations


def _check_access(access, iterations):
    buffer, offset, sizes = access.buffer, access.offset, iterations.sizes
    reach = access.lanes - 1 if isinstance(access, HorizontalReduce) else 0
    if isinstance(access, Read):
        iterations = iterations.where(access.guards)
        reach = sum((extent_at(extent, sizes) - 1) * stride for extent, stride in access.gathers)
    if isinstance(access, Store) and isinstance(access.value, Scattered):
        moving = offset.part(lambda atom: not atom.variables.isdisjoint(access.value.places))
        # A blocked layout divides a place, and is largest at the last.
        reach = moving.evaluate({each: extent_at(each.extent, sizes) - 1 for each in moving.variables})
        offset -= moving
    size = math.prod(extent_at(extent, sizes) for extent in buffer.extents or buffer.shape)
    inside = (iterations.offsets(buffer, offset) >= 0) & (iterations.offsets(buffer, offset + reach) < size)
    assert inside.all(), f"{buffer.name}[{access.offset}] leaves its buffer at {sizes}"
