"""Which of a segment's weights are packed, and the module for each set of values that they have had."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from ...runtime.module.module import Module
from .weights import WeightWatch, addresses

# A weight that has changed this often is no longer packed: from then on, each call passes it.
_MOST_CHANGES = 4
# Dynamo gives one graph to all modules of a class. Past this many, the weights that differ count as changed.
_MOST_INSTANCES = 64


@dataclass(frozen=True)
class Instance:
    """A segment, compiled with one set of weights."""

    module: Module
    watch: WeightWatch
    #: The positions among the segment's inputs of those that the module takes.
    passed: Sequence[int]
    #: Those of its sizes that are no extent of an input, each with its position among the segment's.
    named_sizes: Mapping[str, int]
    threads: int
    capacities: Sequence[int]


class Instances:
    def __init__(self, packed: Sequence[int]) -> None:
        #: The positions of the weights among the segment's inputs.
        self.packed = packed
        self._by_addresses: dict[tuple[int, ...], Instance] = {}
        self._changes = Counter[int]()

    def weights(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [tensors[position] for position in self.packed]

    def find(self, tensors: Sequence[torch.Tensor]) -> Instance | None:
        """The instance with these weights. One whose weights have changed is dropped."""
        weights = self.weights(tensors)
        key = addresses(weights)
        if (instance := self._by_addresses.get(key)) is None:
            self._drop_replaced(key)
        elif not instance.watch.is_quiet(weights) and (changed := instance.watch.changed(weights)):
            del self._by_addresses[key]
            self._count(changed)
            return None
        return instance

    def add(self, tensors: Sequence[torch.Tensor], instance: Instance) -> None:
        self._by_addresses[addresses(self.weights(tensors))] = instance

    def _drop_replaced(self, key: tuple[int, ...]) -> None:
        """New addresses belong either to another module, or to a known one that was given new tensors."""
        is_full = len(self._by_addresses) >= _MOST_INSTANCES
        replaced = set()
        for old, instance in list(self._by_addresses.items()):
            moved = [number for number, (a, b) in enumerate(zip(old, key, strict=True)) if a != b]
            if is_full or instance.watch.is_orphaned or 2 * len(moved) <= len(key):
                del self._by_addresses[old]
                replaced.update(moved)
        self._count(list(replaced))

    def _count(self, changed: Sequence[int]) -> None:
        self._changes.update(self.packed[number] for number in changed)
        steady = [position for position in self.packed if self._changes[position] < _MOST_CHANGES]
        if len(steady) < len(self.packed):
            self.packed = steady
            self._by_addresses.clear()
