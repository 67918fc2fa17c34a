"""Random GPU schedules, legal or not. Each must be refused, or give exactly the right answer.

To look further than the tests do: python -m random_gpu_schedules FIRST COUNT
"""

import contextlib
import random
import sys

import kernelfarm as kf
from gpu_schedules import SM_90, assert_exact

THREADS = ["threadIdx.x", "threadIdx.y", "threadIdx.z"]
BLOCKS = ["blockIdx.x", "blockIdx.y", "blockIdx.z"]


def centred(size):
    data = kf.placeholder((size(), size(70)), "int32", "data")
    k = kf.reduce_axis(data.shape[1], "k")
    peak = kf.compute(data.shape[0], lambda i: kf.max(data[i, k], k), "peak")
    gaps = kf.compute(data.shape, lambda i, j: peak[i] - data[i, j], "gaps")
    total = kf.compute(data.shape[0], lambda i: kf.sum(gaps[i, k], k, init=peak[i]), "total")
    return kf.Workload([data], [kf.compute(data.shape, lambda i, j: gaps[i, j] * total[i], "output")])


def blur(size):
    rows, columns = size(), size()
    data = kf.placeholder((rows + 2, columns + 2), "int16", "data")
    across = kf.compute(
        (rows + 2, columns), lambda i, j: data[i, j] + data[i, j + 1] + data[i, j + 2], "across"
    )
    down = kf.compute((rows, columns), lambda i, j: across[i, j] - across[i + 2, columns - 1 - j], "down")
    return kf.Workload([data], [down])


def gathered(size):
    table, rows = (
        kf.placeholder((size(), size()), "float32", "table"),
        kf.placeholder((size(), 3), "int8", "rows"),
    )
    doubled, k = kf.compute(table.shape, lambda i, j: 2 * table[i, j], "doubled"), kf.reduce_axis(3, "k")
    shape = rows.shape[0], table.shape[1]
    return kf.Workload(
        [table, rows], [kf.compute(shape, lambda i, j: kf.sum(doubled[rows[i, k], j], k), "bag")]
    )


def draw_workload(generator):
    def size(most=20):
        return generator.choice([generator.randint(1, most), generator.choice([4, 8, 16])])

    def dtype(*others):
        return generator.choice(["float32", "float64", "int8", *others])

    return generator.choice(
        [
            lambda: kf.ops.matmul(size(), size(), size(), dtype=dtype("float16")),
            lambda: kf.ops.dense(size(), size(), size(), activation="relu", dtype=dtype()),
            lambda: kf.ops.conv2d(1, 3, size(8), size(8), 4, stride=generator.randint(1, 2), dtype=dtype()),
            lambda: kf.ops.max_pool2d(1, 2, size(8), size(8), 3, 2, 1, dtype=dtype()),
            lambda: kf.ops.reduce((size(), size(150)), dtype=dtype("bfloat16"), kind="argmax"),
            lambda: kf.ops.reduce(
                (size(6), size(), size()), generator.choice([0, 1, (1, 2), None]), dtype=dtype()
            ),
            lambda: kf.ops.transpose((size(), size()), dtype=dtype("bool")),
            *(lambda make=make: make(size) for make in (centred, centred, blur, gathered)),
        ]
    )()


def draw_schedule(seed):
    generator = random.Random(seed)
    s = kf.Schedule(draw_workload(generator))

    def perhaps(chance, step, *arguments, **options):
        if generator.random() < chance:
            with contextlib.suppress(kf.ScheduleError):
                return step(*arguments, **options) or True
        return None

    visited = 0
    while (visited := visited + 1) <= len(s.stages):
        stage = s.stages[-visited]
        if stage.kind == "placeholder" or perhaps(0.15, s.compute_inline, stage):
            continue
        later = [each for each in s.stages[len(s.stages) - visited + 1 :] if each.location != "inlined"]
        spots = [loop for each in later if not each.cooperative for loop in each.loops]
        attached = any(
            perhaps(0.5, s.compute_at, stage, spot) for spot in generator.sample(spots, len(spots))
        )
        if attached and perhaps(0.55, s.set_scope, stage, "shared"):
            perhaps(0.3 if stage.tensor.shape else 0, s.pad_storage, stage, -1, extra=generator.randint(1, 4))
            serial = (
                later and s.stage(s.stage(stage).location.tensor).mark(s.stage(stage).location) == "serial"
            )
            if (
                serial
                and not stage.op.reduction
                and all(each in s.workload.inputs for each in stage.op.sources)
            ):
                perhaps(0.7, s.double_buffer, stage, buffers=generator.randint(2, 4))
            if perhaps(0.6, s.cooperate, stage, vector=generator.choice([None, 1, 2, 3])):
                continue
        if not stage.loops:
            continue
        for _ in range(generator.randint(0, 3)):
            loops = s.loops(stage)
            at = generator.randrange(len(loops))
            if not perhaps(0.2, s.fuse, *loops[at : at + 2]):
                s.split(loops[at], generator.choice([2, 3, 4, 4, 8, 32, 40]))
        perhaps(0.4, s.reorder, *generator.sample(s.loops(stage), len(s.loops(stage))))
        perhaps(0.4, s.vectorize, s.loops(stage)[-1])
        is_private = attached and s.stage(stage).scope == "local"
        for loop in s.loops(stage):
            axes = THREADS[:1] + THREADS + BLOCKS * (not attached)
            chance = 0.1 if is_private and not loop.is_reduction else 0.5
            if not perhaps(chance, s.bind, loop, generator.choice(axes)) and loop.extent <= 4:
                perhaps(0.3, s.unroll, loop)
        perhaps(0.2, s.accumulate_at, generator.choice(s.loops(stage)))
        for source in stage.op.sources if len(s.stages) < 9 else ():
            perhaps(0.5, s.cache_read, source, stage)
    return s


def is_accepted(seed, run=lambda schedule: kf.build(schedule, SM_90, simulate=True)):
    schedule = draw_schedule(seed)
    try:
        module = run(schedule)
        assert_exact(module, schedule.workload)
    except kf.ScheduleError:
        return False
    except Exception as error:
        error.add_note(f"seed {seed}:\n{schedule}\n\n{schedule.trace}")
        raise
    return True


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    print(sum(map(is_accepted, range(first, first + count))), "of", count, "were accepted, and right")
