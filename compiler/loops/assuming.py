"""Simplifying statements where something is known about their conditions."""

from collections.abc import Mapping
from dataclasses import replace

from ..language.expression import Expression, NonNegative, non_negative, rewrite
from ..language.linear import Linear
from ..language.promotion import constant
from .program import Body, Read, Statement, Store, stores, transform

#: Conditions that always hold, and that never do.
ALWAYS, NEVER = Linear.of(0), Linear.of(-1)


def assume(body: Body, known: Mapping[Linear, Linear], implied: Mapping[Linear, Linear] = {}) -> Body:
    """Replace each `known` condition by its equivalent. A store's guard also gains what it has `implied`."""

    def settled(guards: tuple[Linear, ...]) -> tuple[Linear, ...]:
        return tuple(dict.fromkeys(left for guard in guards if (left := known.get(guard, guard)).low < 0))

    def change_node(node: Expression) -> Expression:
        if isinstance(node, NonNegative) and node.form in known:
            return non_negative(known[node.form])
        if isinstance(node, Read) and any(guard in known for guard in node.guards):
            guards = settled(node.guards)
            never = any(guard.high < 0 for guard in guards)
            return constant(0, node.dtype) if never else replace(node, guards=guards)
        return node

    def change(statement: Statement) -> Body:
        if not isinstance(statement, Store) or affected.isdisjoint(statement.conditions):
            return (statement,)
        guards = settled(
            (*(implied[each] for each in statement.guards if each in implied), *statement.guards)
        )
        if any(guard.high < 0 for guard in guards):
            return ()
        return (replace(statement, guards=guards, value=rewrite(statement.value, change_node)),)

    affected = known.keys() | implied.keys()
    return transform(body, change)


def assume_fact(body: Body, fact: Linear) -> Body:
    """Simplify for `fact >= 0`."""
    known = {}
    for condition in {condition for store in stores(body) for condition in store.conditions}:
        if condition.variables >= fact.variables:
            if (condition - fact).low >= 0:
                known[condition] = ALWAYS
            elif (condition + fact).high < 0:
                known[condition] = NEVER
    return assume(body, known) if known else body
