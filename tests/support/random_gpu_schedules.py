"""Random GPU schedules, legal or not. Each must be refused, or give the right answer.

To look further than the tests do: python -m random_gpu_schedules FAMILY FIRST COUNT
"""

import contextlib
import random
import sys

import kernelfarm as kf

from support.gpu_schedules import SM_90, assert_right, narrow_matmul, sampled, widened
from support.random_kernels import Case
from support.random_kernels.guarded import run_guarded
from support.random_kernels.ordered import random_ordered_workload
from support.random_kernels.sizes import random_sized_workload, random_sizes
from support.random_kernels.workloads import random_inputs, random_workload

THREADS = ["threadIdx.x", "threadIdx.y", "threadIdx.z"]
BYTES = ["int8", "uint8"]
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


def draw_steps(generator, workload, *, rewrites=False, start=lambda schedule: None):
    """With `rewrites`, stages are also factored, cached on writing and laid out anew."""
    s = kf.Schedule(workload)
    start(s)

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
        if rewrites and len(s.stages) < 9:
            terms = [loop for loop in stage.loops if loop.is_reduction]
            if terms and generator.random() < 0.3:
                perhaps(
                    1, s.rfactor, generator.choice(s.split(generator.choice(terms), generator.randint(2, 8)))
                )
            perhaps(0.3, s.cache_write, stage)
            rank = len(stage.tensor.shape)
            perhaps(0.2, s.set_layout, stage, generator.sample(range(rank), rank))
            stage = s.stage(stage)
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


def draw_operator(generator):
    """A kf.ops operator, large enough for every rule of the built-in space to apply now and then."""
    choice, ops = generator.choice, kf.ops

    def size(most=70):
        return choice(
            [generator.randint(1, most), generator.randint(1, most), 8 * generator.randint(1, most // 8)]
        )

    def product():
        return choice(
            [(size(), size(), size()), (size(20), size(20), 64 * size(10)), (size(150), size(150), size(20))]
        )

    def rows():
        return choice([(size(20), size(300)), (generator.randint(1, 3), size(9000))])

    real = choice(["float32", "float32", "float16", "float16", "bfloat16", "float64"])
    dtype = choice([real, real, real, "int8", "uint8", "int16", "int32"])
    image = choice([1, 2]), 2 * size(10), 4 + size(12), 4 + size(20)
    window = {"kernel": choice([1, 2, 3, (1, 3)]), "stride": choice([1, 1, 2, (2, 1)]), "pad": choice([0, 1])}
    pool = window | {"kernel": choice([2, 3])}
    box = choice([(size(8), size(), size()), (size(700), size(40)), rows(), rows()[::-1]])
    axes = generator.sample(range(len(box)), len(box))
    kind = choice(["sum", "sum", "mean", "min", "max", "argmin", "argmax"])
    return choice(
        [
            lambda: ops.matmul(*product(), dtype=dtype),
            lambda: ops.batch_matmul(generator.randint(1, 5), size(40), size(40), size(), dtype=dtype),
            lambda: ops.dense(*product(), bias=choice([True, False]), activation="relu", dtype=dtype),
            lambda: ops.quantized_matmul(*product(), scale=0.3),
            lambda: ops.conv2d(*image, 2 * size(20), **window, groups=choice([1, 1, 2]), dtype=dtype),
            lambda: ops.depthwise_conv2d(*image, **window, dilation=choice([1, 2]), dtype=dtype),
            lambda: ops.max_pool2d(*image, **pool, dtype=dtype),
            lambda: ops.avg_pool2d(*image, **pool, count_padding=choice([True, False]), dtype=real),
            lambda: choice([ops.softmax, ops.layer_norm, ops.rms_norm])(*rows(), dtype=real),
            lambda: ops.attention(1, 2, size(40), size(40), causal=choice([True, False]), dtype=real),
            lambda: ops.transpose(box, axes, dtype=choice([dtype, "bool", "int64"])),
            lambda: ops.reduce(
                box, choice([axes[0], None]), kind=kind, dtype=real if kind == "mean" else dtype
            ),
        ]
    )()


def draw_tensor_cores(generator, *, sized=False):
    """A product on the tensor cores, with tiles that need not divide or even fit, and any kind of operand."""
    choice = generator.choice
    m, n, k = (choice([generator.randint(1, 70), 8 * generator.randint(1, 8)]) for _ in range(3))
    make = choice([kf.ops.matmul, kf.ops.dense])
    s = kf.Schedule(make(m, n, k, dtype=choice(["float16", "bfloat16", "int8"])))
    if sized:
        s = kf.Schedule(sized_product(generator, (m, n, k), s.workload.inputs[0].dtype))
    product = next(stage.tensor for stage in s.stages if stage.op.reduction)
    i, j, terms = s.loops(product)
    parts = []
    for loop, lanes in ((i, 8), (j, 4)):
        warps, steps, run = choice([1, 2]), choice([1, 2, 2, 3]), choice([1, 2, 2])
        block, rest = s.split(loop, warps * steps * lanes * run)
        warp, rest = s.split(rest, steps * lanes * run)
        step, rest = s.split(rest, lanes * run)
        parts.append((block, warp, step, *s.split(rest, run)))
    blocks, warps, steps, lanes, runs = zip(*parts, strict=True)
    outer, inner = s.split(terms, choice([8, 16, 16, 24, 32]))
    elements = generator.sample(steps + runs, 4)
    s.reorder(*blocks, *warps, *lanes, outer, inner, *elements)
    for loops, axis in ((blocks, "blockIdx.x"), (warps, "threadIdx.y"), (lanes, "threadIdx.x")):
        s.bind(s.fuse(*loops), axis)
    for loop in elements:
        s.unroll(loop)
    s.tensorize(inner)
    for operand in generator.sample(s.workload.inputs[:2], choice([0, 1, 2, 2])):
        s.compute_at(tile := s.cache_read(operand, product), outer)
        s.cooperate(tile, vector=choice([None, None, 1, 2, 4]))
        s.set_layout(tile, generator.sample([0, 1], 2))
        s.pad_storage(tile, -1, multiple=choice([1, 8]), extra=choice([0, 1, 8]))
        if choice([True, False]):
            s.double_buffer(tile, buffers=generator.randint(2, 4))
    return s


def sized_product(generator, extents, dtype):
    chosen = generator.sample(range(3), generator.randint(1, 3))
    m, n, depth = (
        kf.size("mnk"[axis], most=extent) if axis in chosen else extent for axis, extent in enumerate(extents)
    )
    return narrow_matmul(m, n, depth, dtype)


def draw_matrices(generator):
    """A sum of narrow products, with any order of axes, perhaps a window, and perhaps run-time sizes."""
    choice = generator.choice

    def size(name, most):
        extent = choice([generator.randint(4, most), 8 * generator.randint(1, most // 8)])
        return kf.size(name, most=extent) if generator.random() < 0.2 else extent

    def load(name, dtype, sides):
        extents, indices = zip(*generator.sample(sides, len(sides)), strict=True)
        tensor = kf.placeholder(extents, dtype, name)
        inputs.append(tensor)
        return lambda *axes: widened(tensor[tuple(index(*axes) for index in indices)])

    inputs, batch, rows, columns = [], choice([1, 1, 2]), size("m", 40), size("n", 40)
    depth, window = size("k", 80), choice([1, 1, 2, 3])
    k, r = kf.reduce_axis(depth, "k"), kf.reduce_axis(window, "r")
    both = [(depth, lambda b, i, j: k), *[(batch, lambda b, i, j: b)] * choice([0, 1])]
    dtypes = choice([["float16"] * 2, ["bfloat16"] * 2, ["float32"] * 2, generator.choices(BYTES, k=2)])
    left = load("A", dtypes[0], [*both, (rows, lambda b, i, j: i), (window, lambda b, i, j: r)])
    right = load("B", dtypes[1], [*both, (columns + window - 1, lambda b, i, j: j + r)])
    total = kf.compute((batch, rows, columns), lambda *at: kf.sum(left(*at) * right(*at), (k, r)), "C")
    return kf.Workload(inputs, [total])


def assert_right_at_sizes(module, schedule, generator, *, guarded):
    workload = schedule.workload
    for sizes in random_sizes(workload, generator):
        case = Case(schedule, random_inputs(workload.at(sizes), generator), 1, sizes=sizes)
        if guarded:
            case.assert_right(*run_guarded(module, case.inputs, 1, sizes))
        else:
            outputs = module(*(each.copy() for each in case.inputs), **sizes)
            case.assert_right(outputs if isinstance(outputs, tuple) else [outputs])


def draw_point(generator, workload, target):
    return sampled(workload, generator.getrandbits(32), target)


FAMILIES = {
    "steps": lambda generator, _: draw_steps(generator, draw_workload(generator)),
    "rewrites": lambda generator, _: draw_steps(generator, draw_workload(generator), rewrites=True),
    "steps_on_any_workload": lambda generator, _: draw_steps(
        generator, random_workload(generator), rewrites=True
    ),
    "steps_on_ordered_stages": lambda generator, _: draw_steps(
        generator, random_ordered_workload(generator), rewrites=True
    ),
    "space_on_ordered_stages": lambda generator, target: draw_point(
        generator, random_ordered_workload(generator), target
    ),
    "steps_with_sizes": lambda generator, _: draw_steps(
        generator, random_sized_workload(generator), rewrites=True
    ),
    "tensor_cores_with_sizes": lambda generator, _: draw_tensor_cores(generator, sized=True),
    "tensor_cores": lambda generator, _: draw_tensor_cores(generator),
    "space_on_operators": lambda generator, target: draw_point(generator, draw_operator(generator), target),
    "space_on_matrices": lambda generator, target: draw_point(generator, draw_matrices(generator), target),
    "space_on_any_workload": lambda generator, target: draw_point(
        generator, random_workload(generator), target
    ),
}


def is_accepted(family, seed, gpu=None):
    """Run on the GPU that has the given target, or else simulate a new or an old one."""
    schedule, target = None, gpu or (SM_90 if seed % 4 else "cuda -arch=sm_75 -num-cores=2")
    try:
        schedule = FAMILIES[family](random.Random(seed), target)
        module = kf.build(schedule, target, simulate=not gpu)
        if schedule.workload.sizes or schedule.workload.updates:
            assert_right_at_sizes(module, schedule, random.Random(seed), guarded=not gpu)
        else:
            assert_right(module, schedule.workload)
    except Exception as error:
        # The built-in space offers only what can be built.
        if isinstance(error, kf.ScheduleError) and not family.startswith("space"):
            return False
        error.add_note(f"{family}, seed {seed}:\n{schedule}\n\n{schedule and schedule.trace}")
        raise
    return True


if __name__ == "__main__":
    first, count = map(int, sys.argv[2:])
    accepted = sum(is_accepted(sys.argv[1], seed) for seed in range(first, first + count))
    print(accepted, "of", count, "were accepted, and right")
