"""A pass rewrites the loop program. This is the ordered list of named passes that users may edit."""

from collections.abc import Callable, Iterable

from ...runtime.errors import ArgumentError, suggest
from .program import Program

Pass = Callable[[Program], Program]
#: The name of the step that comes before every pass.
BUILD_LOOPS = "build_loops"


def by_name(*passes: Pass) -> dict[str, Pass]:
    return {each.__name__: each for each in passes}


class PassList:
    def __init__(self, built_in: Iterable[Pass]) -> None:
        self._built_in = by_name(*built_in)
        #: Every pass, in the order in which they run.
        self.all = dict(self._built_in)

    @property
    def added(self) -> dict[str, Pass]:
        """The users' own passes, in the order in which they run."""
        return {name: run for name, run in self.all.items() if self._built_in.get(name) is not run}

    def add(self, name: str, function: Pass, after: str) -> None:
        order = [BUILD_LOOPS, *(known for known in self.all if known != name)]
        if after not in order:
            raise ArgumentError(f"there is no pass called {after}. {suggest(after, order)}")
        order.insert(order.index(after) + 1, name)
        self.all = {each: function if each == name else self.all[each] for each in order[1:]}

    def remove(self, name: str) -> None:
        if name not in self.all:
            raise ArgumentError(f"there is no pass called {name}. {suggest(name, self.all)}")
        del self.all[name]
