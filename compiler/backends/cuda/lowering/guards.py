"""Hoisting a guard out of a loop nest, if the nest has no barrier or shuffle that all threads must reach."""

from dataclasses import replace

from ....language.linear import Linear
from ....loops.program import Action, Body, For, If, Program, Statement, map_bodies, stores, walk
from ....stages.stage import LoopKind
from .statements import map_stores


def lift_guards(program: Program) -> Program:
    return program.map(lambda body: _lift(body, may_copy=True))


def _lift(body: Body, *, may_copy: bool) -> Body:
    return tuple(lifted for statement in body for lifted in _lifted(statement, may_copy))


def _lifted(statement: Statement, may_copy: bool) -> Body:
    if isinstance(statement, For) and (guards := _common_guards(statement)):
        loops = [each for each in walk((statement,)) if isinstance(each, For)]
        inner = {loop.variable for loop in loops}
        for guard in guards:
            if guard.variables.isdisjoint(inner):
                return (If(guard, _lift(_without(statement, guard), may_copy=may_copy)),)
        # Only a reduction's last step has a tail, so the other steps get an unguarded copy of the nest.
        updates = all(store.combiner for store in stores((statement,)))
        if may_copy and updates and all(loop.mark.is_written_out for loop in loops):
            moving = guards[0].part(lambda atom: not atom.variables.isdisjoint(inner))
            if (worst := guards[0] - moving + moving.low).high >= 0:
                whole, tail = _without(statement, guards[0]), (statement,)
                return (If(worst, _lift(whole, may_copy=False), _lift(tail, may_copy=False)),)
    if isinstance(statement, For) and statement.mark is LoopKind.TENSORIZED:
        return (statement,)
    return map_bodies(statement, lambda inner: _lift(inner, may_copy=may_copy))


def _common_guards(loop: For) -> list[Linear]:
    inside = list(stores(loop.body))
    if not inside or any(isinstance(each, Action) for each in walk(loop.body)):
        return []
    return [guard for guard in inside[0].guards if all(guard in store.guards for store in inside)]


def _without(statement: Statement, guard: Linear) -> Body:
    return map_stores(
        (statement,),
        lambda store: replace(store, guards=tuple(each for each in store.guards if each != guard)),
    )
