"""The variant and the schedule that a database holds for each kernel of a model."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ...compiler import Schedule, Workload
from ...compiler.graph.partition import Partition
from ...compiler.variants.choices import shortlists
from ...runtime.targets.target import Target
from .database import best_record
from .models import model_identity, model_summaries
from .records import Records, StoredTask, timing_mode
from .rows import Record

Best = tuple[StoredTask, Record, Schedule]


@dataclass(frozen=True)
class StoredKernels:
    #: With the variant of each kernel that has a record, or else with the estimate's favourite.
    partition: Partition
    threads: int | None
    #: The best record of each kernel that has one, and its schedule.
    records: Mapping[Workload, int] = field(default_factory=dict)
    schedules: Mapping[Workload, Schedule] = field(default_factory=dict)
    #: Whether a run found these very records to make a worse model than the untuned one. There are then no
    #: schedules.
    is_rejected: bool = False


def untuned_kernels(partition: Partition, target: Target, threads: int | None) -> StoredKernels:
    favourites = {kernel: variants[:1] for kernel, variants in shortlists(partition, target).items()}
    return StoredKernels(partition.with_variants(favourites), threads)


def stored_kernels(
    records: Records, partition: Partition, target: Target, threads: int | None, flush: bool = False
) -> StoredKernels:
    """Without `threads`, it is the number that most kernels were tuned for; between equals, the larger."""
    # A kernel's own definition may have been tuned or scheduled by hand, though it is on no shortlist.
    variants = {
        each: list(dict.fromkeys([*listed, each])) for each, listed in shortlists(partition, target).items()
    }
    if threads is None:
        tuned = Counter(
            count
            for shortlist in variants.values()
            for count in {task.threads for each in shortlist for task in records.tasks(each)}
            if best_variant(records, shortlist, target, count, flush)
        )
        if not tuned:
            return untuned_kernels(partition, target, None)
        threads = max(tuned, key=lambda count: (tuned[count], count))
    found: dict[Workload, Best] = {}
    for kernel, shortlist in variants.items():
        if best := best_variant(records, shortlist, target, threads, flush):
            variants[kernel], found[best[0]] = [best[0]], best[1]
    partition = partition.with_variants({kernel: shortlist[:1] for kernel, shortlist in variants.items()})
    numbers = {workload: record.id for workload, (_, record, _) in found.items()}
    identity = model_identity(partition.workloads, target, threads, timing_mode(target, flush))
    ended = [each for each in model_summaries(records) if each.identity == identity and each.seconds]
    if numbers and ended and ended[-1].rejected == sorted(numbers.values()):
        return StoredKernels(partition, threads, numbers, is_rejected=True)
    return StoredKernels(partition, threads, numbers, {workload: best[2] for workload, best in found.items()})


def best_variant(
    records: Records, variants: Sequence[Workload], target: Target, threads: int, flush: bool
) -> tuple[Workload, Best] | None:
    """The variant with the fastest record. A run tunes only the one that it chose, so its choice lasts."""
    found = [
        (each, best)
        for each in variants
        if (best := best_record(records, each, target, threads, flush, in_model=True))
    ]
    return min(found, key=lambda pair: pair[1][1].trial.seconds or 0.0, default=None)
