import kernelfarm as kf
import pytest
from kernelfarm.tuner.records.likeness import are_alike
from kernelfarm.tuner.records.rows import Trial
from kernelfarm.tuner.records.store import RecordStore
from kernelfarm.tuner.records.writer import RecordWriter


def convolution(channels=64, side=28, kernel=3, stride=1, **options):
    return kf.ops.conv2d(1, channels, side, side, 64, kernel, stride, 0, **options)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (convolution(), convolution(256, 14), True),
        (kf.ops.matmul(128, 128, 128), kf.ops.matmul(1000, 70, 4096), True),
        (kf.ops.dense(activation="relu"), kf.ops.dense(64, activation="relu6"), True),
        (convolution(), convolution(kernel=1), False),
        (convolution(), convolution(kernel=5), False),
        (convolution(), convolution(stride=2), False),
        (convolution(), convolution(channels=3), False),
        (convolution(), convolution(groups=16), False),
        (kf.ops.matmul(1, 512, 512), kf.ops.matmul(4, 512, 512), False),
        (kf.ops.matmul(6, 512, 512), kf.ops.matmul(512, 512, 512), False),
    ],
)
def test_workloads_are_alike_if_they_differ_only_in_long_extents(first, second, expected):
    assert are_alike(first, second) == are_alike(second, first) == expected


def test_a_search_is_seeded_by_a_distant_relative_and_not_by_a_near_stranger():
    records, target = RecordWriter(RecordStore(None, writable=True)), kf.Target.parse("native")
    run, traces = records.add_run(), []
    for factor, workload in enumerate([convolution(576, 26, kernel=1), convolution(512, 56)], start=2):
        schedule = kf.Schedule(workload)
        schedule.split(schedule.loops("output")[1], factor)
        traces.append(schedule.trace)
        task = records.add_task(workload, "key", target, 1, "warm")
        records.add(task.id, schedule.trace, Trial(run, 0.0, seconds=1.0))
    assert records.similar(records.add_task(convolution(), "key", target, 1, "streamed"), 4) == traces[1:]
    records.close()
