"""The passes for a GPU. Tails stay guards: a copy of a loop for some threads would hold a barrier."""

from collections.abc import Mapping

from ....loops import tidying
from ....loops.passes import Pass
from .barriers import place_barriers
from .guards import lift_guards

_COMPILER = tidying.__name__.rpartition(".")[0]


def gpu_passes(cpu_passes: Mapping[str, Pass]) -> dict[str, Pass]:
    """Users' own passes run before the barriers are placed, wherever they stand among those for a CPU."""
    custom = {name: run for name, run in cpu_passes.items() if not run.__module__.startswith(_COMPILER)}
    last = (place_barriers, lift_guards, tidying.check_unrolled_size)
    return {
        "remove_unit_loops": tidying.remove_unit_loops,
        **custom,
        **{each.__name__: each for each in last},
    }
