"""Several schedules in one, each for a range of the run-time sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...stages.refusal import checked_count, refuse
from ...stages.stage import Bounds, RangeSchedule
from ..instruction import instruction

if TYPE_CHECKING:
    from ..schedule import Schedule

# Each one adds a copy of the kernel to the module.
_MOST_RANGES = 16


@instruction
def keep_for(schedule: Schedule, *ranges: Sequence[int] | None) -> None:
    """Keep the steps so far for calls whose sizes lie in these ranges, and start again for all other calls.

    Give `[least, most]`, or None for any value, for each of `workload.sizes`. The first schedule that fits a
    call runs it. All of them share the packed constants of the last.

        s.vectorize(s.loops("y")[1])       ->      if n <= 8:
        s.keep_for([0, 8])                             for i, for j in vectorized(...): ...
        s.parallel(s.loops("y")[0])                else:
                                                       for i in parallel(...), for j: ...
    """
    sizes = schedule.workload.sizes
    if not sizes or len(ranges) != len(sizes):
        names = ", ".join(size.name for size in sizes) or "it has none"
        refuse(f"keep_for needs one range for each size of {schedule.workload.name} ({names}).")
    if len(schedule._ranges) == _MOST_RANGES:
        refuse(f"a schedule may keep at most {_MOST_RANGES} others for ranges of sizes.")
    bounds: Bounds = ()
    for size, given in zip(sizes, ranges, strict=True):
        if given is not None and not (isinstance(given, tuple) and len(given) == 2):
            refuse(f"the range of size {size.name} must be [least, most] or None, but is {given!r:.80}.")
        least, most = given or (size.least, size.most)
        checked_count(least, f"the start of the range of {size.name}", least=0, most=size.most)
        checked_count(most, f"the end of the range of {size.name}", least=max(least, size.least))
        bounds += ((least, most),)
    schedule._ranges += (RangeSchedule(bounds, schedule._stages),)
    schedule._stages = schedule._plain_stages()
