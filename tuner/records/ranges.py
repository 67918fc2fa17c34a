"""Completing a stored schedule with the best records for other ranges of its run-time sizes."""

from itertools import islice

from ...compiler import Schedule, Trace
from ...compiler.analysis.packing import Packing
from .records import Records, StoredTask, serving_modes
from .rows import FAULTS_OF_THE_CODE

# A range's own record must take less than this share of the time of the schedule that it replaces.
_CLEAR_GAIN = 0.95
# How many of a range's records are looked through for one with the right packing.
_SEARCHED = 32


def with_stored_ranges(records: Records, task: StoredTask, general: Schedule) -> Schedule:
    """A range without a record that shares the general schedule's packing is left to the estimate."""
    if not general.workload.sizes:
        return general
    from ..search.ranges import (  # Most readers of a database need no search.
        SizeRange,
        packing_of,
        with_ranges,
    )

    modes = serving_modes(task.mode)

    def measured(size_range: SizeRange, incumbent: Trace, packing: Packing) -> Trace | None:
        alike = [
            each
            for each in records.tasks(size_range.workload)
            if (each.target.identity, each.threads) == (task.target.identity, task.threads)
            and each.mode in modes
        ]
        for own in sorted(alike, key=lambda each: modes.index(each.mode)):
            rival = records.with_trace(own.id, incumbent)
            for record, schedule in islice(records.fastest(own), _SEARCHED):
                if (
                    rival
                    and rival.trial.seconds
                    and (record.trial.seconds or 0) > _CLEAR_GAIN * rival.trial.seconds
                ):
                    return incumbent
                if packing.serves(packing_of(schedule)):
                    return schedule.trace
        # The estimate's choice is not trusted in a range where a schedule has been wrong.
        failures = (record.trial.failure for own in alike for record in records.latest(own.id, _SEARCHED))
        return incumbent if any(each and each.cause in FAULTS_OF_THE_CODE for each in failures) else None

    return with_ranges(general, task.target, task.threads, measured)
