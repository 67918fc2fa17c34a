"""Choosing among the variants of a model's kernels by measurement.

One model calls every contender in turn, so each finds the caches as it would in use, and drift affects all
alike. The profile of that model decides.
"""

from collections import defaultdict
from collections.abc import Mapping

from ...compiler import Workload
from ..records.variants import Variants
from .measuring import ModelTiming

# A variant replaces the estimate's favourite only if it takes less than this share of its time.
_CLEAR_GAIN = 0.97
# With every approximate variant in use, a model's outputs may be off by this share of their largest value.
_LARGEST_ERROR = 3e-5


class Contest:
    def __init__(
        self, variants: Variants, settled: Mapping[Workload, Workload], *, has_real_inputs: bool
    ) -> None:
        """Random inputs say too little of a model's error, so approximate variants need the user's own."""
        self._variants = variants
        self._contenders: dict[Workload, list[Workload]] = {}
        for kernel, shortlist in variants.shortlists.items():
            contenders = [settled[kernel]] if kernel in settled else list(shortlist.trusted)
            # The run that settled a kernel may have had no inputs, or other weights.
            if has_real_inputs and shortlist.approximate and shortlist.approximate not in contenders:
                contenders.append(shortlist.approximate)
            self._contenders[kernel] = contenders
        #: The model with every contender. The last of each kernel's gives the result that the next one reads.
        self.heats = variants.partition.with_variants(self._contenders)

    @property
    def is_open(self) -> bool:
        return any(len(each) > 1 for each in self._contenders.values())

    def winners(self, timing: ModelTiming) -> dict[Workload, Workload]:
        """Each kernel's variant, given what a device made of `heats`."""
        if timing.verdict.failure:
            return {kernel: kernel for kernel in self._contenders}
        seconds: dict[Workload, float] = defaultdict(float)
        for call, time in zip(self.heats.calls, timing.steps, strict=True):
            seconds[call.workload] += time
        is_accurate = timing.verdict.error is not None and timing.verdict.error <= _LARGEST_ERROR
        chosen = {}
        for kernel, (favourite, *others) in self._contenders.items():
            allowed = [
                each
                for each in others
                if is_accurate or each is not self._variants.shortlists[kernel].approximate
            ]
            clear = [each for each in allowed if seconds[each] < _CLEAR_GAIN * seconds[favourite]]
            chosen[kernel] = min(clear, key=seconds.__getitem__, default=favourite)
        return chosen
