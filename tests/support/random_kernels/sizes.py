"""Random workloads whose extents are run-time sizes, or that update an input in place."""

import kernelfarm as kf
from kernelfarm.compiler.language.sizes import capacity, is_sized

from .workloads import INPUT_BOUND, Graph, Term


def random_sized_workload(random):
    while True:
        try:
            workload = SizedGraph(random).workload()
        except kf.DefinitionError:  # It reads outside a tensor at the usual sizes.
            continue
        if workload.sizes or workload.updates:
            return workload


def random_sizes(workload, random):
    """Values for some calls: the capacities, an empty or a least size, and a few between."""

    def draw(choose):
        return {size.name: choose(size) for size in workload.sizes}

    drawn = [
        draw(lambda size: size.most),
        draw(lambda size: random.choice([size.least, size.least, 1, size.usual])),
        *(draw(lambda size: random.randint(size.least, size.most)) for _ in range(3)),
        workload.usual_sizes,
    ]
    return [each for place, each in enumerate(drawn) if workload.allows(each) and each not in drawn[:place]][
        :5
    ]


class SizedGraph(Graph):
    def __init__(self, random):
        super().__init__(random)
        mosts = random.choices([1, 2, 3, 5, 8, 13, 16, 19, 37, 70, 150], k=random.choice([1, 1, 2, 2, 3]))
        self.sizes = [
            kf.size(
                f"n{number}",
                most=most,
                usual=random.randint((most + 1) // 2, most),
                least=random.choice([0, 0, 0, 1]),
            )
            for number, most in enumerate(mosts)
        ]

    def extents(self, count):
        return [self.size() if self.random.random() < 0.6 else fixed for fixed in super().extents(count)]

    def size(self):
        a, b = self.random.choices(self.sizes, k=2)
        return self.random.choice([*[a] * 12, a + 1, a + b, 2 * a, (a - 3) // 2 + 2, a * b])

    def workload(self):
        random = self.random
        if random.random() < 0.15:
            return self.product()
        plain = super().workload()
        free = [tensor for tensor in plain.inputs if not tensor.constant]
        if not free or random.random() < 0.75:
            return plain
        old = random.choice(free)
        new = self.appended(old) if old.shape and random.random() < 0.6 else self.overwritten(old)
        outputs = [new, *plain.outputs] if random.random() < 0.5 else [*plain.outputs, new]
        if random.random() < 0.5:
            outputs.append(self.new_stage(new))
        return kf.Workload([each for each in self.bounds if each.body is None], outputs, updates={new: old})

    def product(self):
        """A matrix product, which is what the dot-product primitives need."""
        rows, columns, depth = self.extents(3)
        dtype = self.random.choice(["float32", "int8", "uint8", "int16"])
        a = kf.placeholder((rows, depth), dtype, "A")
        b = kf.placeholder((depth, columns), dtype, "B", constant=not is_sized(depth, columns))
        if capacity(rows) * capacity(columns) * capacity(depth) > 100_000:
            return self.product()
        k, wide = kf.reduce_axis(depth), "float32" if dtype == "float32" else "int32"
        c = kf.compute(
            (rows, columns), lambda i, j: kf.sum(a[i, k].astype(wide) * b[k, j].astype(wide), k), "C"
        )
        return kf.Workload([a, b], [c])

    def appended(self, old):
        along = self.random.randrange(len(old.shape))
        shape = list(old.shape)
        shape[along] += self.random.choice([1, 1, 3, self.random.choice(self.sizes)])

        def element(*index):
            fresh = self.converted(self.operand(list(index), old, list(index)), old.dtype)
            return Term(
                kf.where(index[along] < old.shape[along], old[index], fresh.value),
                max(fresh.bound, INPUT_BOUND),
            )

        return self.stage_of(shape, element)

    def overwritten(self, old):
        def element(*index):
            operand = self.operand(list(index), old, list(index))
            return self.converted(self.combined(self.read(old, list(index)), operand, index), old.dtype)

        return self.stage_of(old.shape, element)

    def stage_of(self, shape, element):
        terms = []
        stage = kf.compute(
            shape, lambda *index: terms.append(element(*index)) or terms[0].value, f"S{len(self.bounds)}"
        )
        self.bounds[stage] = terms[0].bound
        return stage

    def operand(self, axes, source, place):
        if self.random.random() < 0.1:
            return Term(kf.cast((self.size() - self.random.choice([0, *axes])) % 7, "int32"), 7)
        return super().operand(axes, source, place)

    def index(self, axes, size, gathers=False):
        if is_sized(size) and axes and self.random.random() < 0.3:
            axis = self.random.choice(axes)
            return self.random.choice([size - 1, size - 1 - axis, axis % size])
        return super().index(axes, capacity(size), gathers)
