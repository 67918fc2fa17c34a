"""The variant and the schedule that a database holds for each kernel of a model."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ...compiler import Schedule, Workload
from ...compiler.graph.partition import Partition
from ...runtime.targets.target import Target
from ..spaces import search_backend
from .database import best_record
from .models import model_identity, model_summaries
from .ranges import with_stored_ranges
from .records import Records, StoredTask, timing_mode
from .rows import Record
from .variants import Variants

Best = tuple[StoredTask, Record, Schedule]


@dataclass(frozen=True)
class StoredKernels:
    #: With the variant of each kernel that a run chose, or else with the estimate's favourite.
    partition: Partition
    threads: int | None
    #: The best record of each kernel that has one, and its schedule.
    records: Mapping[Workload, int] = field(default_factory=dict)
    schedules: Mapping[Workload, Schedule] = field(default_factory=dict)
    #: Whether a run found these very records to make a worse model than the untuned one. There are then no
    #: schedules.
    is_rejected: bool = False


def untuned_kernels(partition: Partition, target: Target, threads: int | None) -> StoredKernels:
    return StoredKernels(Variants(partition, target).applied({}), threads)


def stored_kernels(
    records: Records, partition: Partition, target: Target, threads: int | None, flush: bool = False
) -> StoredKernels:
    """Without `threads`, it is the number that most kernels were tuned for; between equals, the larger."""

    def best_of(workloads: Iterable[Workload], count: int) -> dict[Workload, Best]:
        found = (
            (each, best_record(records, each, target, count, flush, in_model=True)) for each in workloads
        )
        return {workload: best for workload, best in found if best}

    variants = Variants(partition, target)
    threads = threads and search_backend(target).threads(threads)
    if threads is None:
        every = [variant for kernel in partition.workloads for variant in variants.of(kernel)]
        tuned = Counter(
            count
            for each in every
            for count in {task.threads for task in records.tasks(each)}
            if best_of([each], count)
        )
        if not tuned:
            return StoredKernels(variants.applied({}), None)
        threads = max(tuned, key=lambda count: (tuned[count], count))
    chosen = variants.stored(records, threads)
    for kernel, shortlist in variants.shortlists.items():
        # Records may come from another model with the same layer, or from a schedule written by hand.
        others = [each for each in variants.of(kernel) if each is not shortlist.approximate]
        if kernel not in chosen and len(others) > 1 and (found := best_of(others, threads)):
            chosen[kernel] = min(found, key=lambda each: found[each][1].trial.seconds or 0.0)
    partition = variants.applied(chosen)
    found = best_of(partition.workloads, threads)
    numbers = {workload: record.id for workload, (_, record, _) in found.items()}
    identity = model_identity(partition.workloads, target, threads, timing_mode(target, flush))
    ended = [each for each in model_summaries(records) if each.identity == identity and each.seconds]
    if numbers and ended and ended[-1].rejected == sorted(numbers.values()):
        return StoredKernels(partition, threads, numbers, is_rejected=True)
    schedules = {
        each: with_stored_ranges(records, task, schedule) for each, (task, _, schedule) in found.items()
    }
    return StoredKernels(partition, threads, numbers, schedules)
