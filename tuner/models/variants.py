"""Choosing among the variants of a model's kernels by measurement.

One model calls every contender in turn, so each finds the caches as it would in use, and drift affects all
alike. The profile of that model decides.
"""

from collections import defaultdict
from collections.abc import Sequence

from ...compiler import Workload
from ...compiler.graph.partition import Partition
from ...compiler.variants.choices import shortlists
from ...runtime.targets.target import Target
from ..records.kernels import best_variant
from ..records.records import Records

# A variant replaces the estimate's favourite only if it takes less than this share of its time.
_CLEAR_GAIN = 0.97


class Contest:
    def __init__(
        self, partition: Partition, records: Records, target: Target, threads: int, flush: bool
    ) -> None:
        self._partition, self._contenders = partition, shortlists(partition, target)
        for kernel, variants in self._contenders.items():
            if len(variants) > 1 and (best := best_variant(records, variants, target, threads, flush)):
                self._contenders[kernel] = [best[0]]
        #: The model with every contender.
        self.heats = partition.with_variants(self._contenders)

    @property
    def is_open(self) -> bool:
        return len(self.heats.calls) > len(self._partition.calls)

    def winners(self, steps: Sequence[float] = ()) -> Partition:
        """The model with the fastest variants, given the time of each call of `heats`; or the favourites."""
        seconds: dict[Workload, float] = defaultdict(float)
        for call, time in zip(self.heats.calls, steps, strict=False):
            seconds[call.workload] += time
        chosen = {}
        for kernel, (favourite, *others) in self._contenders.items():
            clear = [each for each in others if seconds[each] < _CLEAR_GAIN * seconds[favourite]]
            chosen[kernel] = [min(clear, key=seconds.__getitem__, default=favourite)]
        return self._partition.with_variants(chosen)
