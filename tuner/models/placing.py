"""Which of a model's steps its target runs, and the schedules of those that it leaves to its host."""

import logging
from collections.abc import Sequence

from ...compiler import Schedule, Workload
from ...compiler.backends.registry import backend_of
from ...compiler.graph.linking.splitting import nodes_named, split
from ...compiler.graph.partition import Partition
from ...frontends.model import Model
from ...runtime.errors import ScheduleError
from ...runtime.targets.target import Target
from ..records.database import best_record
from ..records.ranges import with_stored_ranges
from ..records.records import Records
from ..search import first_choice
from ..search.points import Points


def placed(model: Model, target: Target, on_cpu: Sequence[str] = ()) -> Partition:
    """The model's kernels for the target. A CPU runs them all, so there the names are only checked."""
    partition = model._partition_for(target.kind)
    nodes = nodes_named(partition, on_cpu)
    if backend_of(target.kind).host_of(target, simulate=False) is None:
        return partition
    return split(partition, nodes, lambda workload: _has_schedule(workload, target))


def host_schedules(
    partition: Partition,
    target: Target,
    threads: int | None,
    records: Records | None,
    *,
    simulate: bool = False,
) -> dict[Workload, Schedule]:
    """Each kernel's best record for the CPU beside the target, or else the search's first choice."""
    cpu = backend_of(target.kind).host_of(target, simulate=simulate)

    def chosen(workload: Workload) -> Schedule:
        assert cpu
        if records and (best := best_record(records, workload, cpu, threads, False, in_model=True)):
            task, _, schedule = best
            return with_stored_ranges(records, task, schedule)
        return first_choice(workload, cpu, threads)

    return {each: chosen(each) for each in partition.host_workloads}


def _has_schedule(workload: Workload, target: Target) -> bool:
    """The space's defaults nearly always fit, and take far less time to try than a search does."""
    try:
        return bool(Points(workload, None, target, 1).at({}) or first_choice(workload, target, None))
    except ScheduleError as error:
        logging.getLogger("kernelfarm").warning("kernel %s runs on the CPU: %s", workload.name, error)
        return False
