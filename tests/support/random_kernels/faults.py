"""Faults to plant in the compiler, to show that the checks find them. Each lasts as long as its process."""

from kernelfarm.compiler.analysis import bounds
from kernelfarm.compiler.loops import nests
from kernelfarm.compiler.stages.stage import Stage


def _drop_tails(of_reductions):
    indices = Stage.indices

    def unguarded(*arguments):
        forms, guards = indices(*arguments)
        return forms, [(loop, guard) for loop, guard in guards if loop.is_reduction != of_reductions]

    Stage.indices = unguarded


def drop_spatial_tails():
    _drop_tails(of_reductions=False)
    # At the end of a tensor, this gives the same guard a second time.
    bounds.within = lambda index, extent: ()


def drop_reduction_tails():
    _drop_tails(of_reductions=True)


def drop_load_guards():
    """What such a load reads is never used, so the outputs cannot tell."""
    nests.within = lambda index, extent: ()


def guard_loads_by_capacity():
    """Such a load stays inside the capacity, and its value is never used."""
    within = nests.within
    nests.within = lambda index, extent: within(
        index, getattr(extent, "most", extent) if index.terms else extent
    )
