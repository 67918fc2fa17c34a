"""Seeded random networks up to 30 layers deep, and wrong kernels that their checks must catch.

`PYTHONPATH=tests python -m support.deep_workloads FIRST LAST` tries a range of seeds.
"""

import itertools
import random
import sys
from collections import Counter

import kernelfarm as kf
import numpy as np
from kernelfarm.compiler.reference import evaluate
from kernelfarm.tuner.checking import make_cases, unchecked
from kernelfarm.tuner.search import first_choice
from kernelfarm.tuner.search.points import Points

ACTIVATIONS = (kf.nn.silu, kf.nn.gelu, kf.nn.relu, kf.nn.leaky_relu)


class Network:
    """Layers on a tensor of shape (1, channels, height, width). The product `short` drops its last terms."""

    def __init__(self, seed, deepest=30, short=None):
        self.random, self.short, self.products = random.Random(seed), short, 0
        self.dtype = self.random.choice(["float32", "float32", "float16"])
        shape = (1, self.random.choice([4, 6]), self.random.choice([3, 5]), self.random.choice([24, 40, 67]))
        self.inputs = []
        self.depth = self.random.randint(deepest // 6, deepest)
        x = self.dense(self.input(*shape))
        layers = [
            self.dense,
            self.dense,
            self.convolution,
            self.stencil,
            self.norm,
            self.residual,
            self.softmax,
        ]
        for _ in range(self.depth - 1):
            x = self.random.choice(layers)(x)
        self.workload = kf.Workload(self.inputs, [x], name=f"network_{seed}")

    def input(self, *shape):
        self.inputs.append(kf.placeholder(shape, self.dtype, name=f"input_{len(self.inputs)}"))
        return self.inputs[-1]

    def operand(self, x, axis):
        self.products += 1
        if self.products - 1 != self.short:
            return x
        kept = x.shape[axis] - max(1, x.shape[axis] // 8)
        return each(x, lambda *at: kf.if_then_else(at[axis] < kept, x[at], 0))

    def dense(self, x):
        width = x.shape[3]
        bias = self.input(width) if self.random.random() < 0.5 else None
        product = kf.nn.dense(self.operand(x, 3), self.input(width, width), bias)
        return self.random.choice(ACTIVATIONS)(product)

    def convolution(self, x):
        weight = self.input(x.shape[1], x.shape[1], 3, 3)
        return self.random.choice(ACTIVATIONS)(kf.nn.conv2d(self.operand(x, 1), weight, pad=1))

    def stencil(self, x):
        centre, side = self.random.choice([(0.2, 0.2), (0.9, -0.2)])
        wide = kf.nn.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])

        def element(n, c, i, j):
            around = (
                wide[n, c, i, j + 1]
                + wide[n, c, i + 2, j + 1]
                + wide[n, c, i + 1, j]
                + wide[n, c, i + 1, j + 2]
            )
            return centre * x[n, c, i, j] + side * around

        return kf.compute(x.shape, element)

    def norm(self, x):
        return self.random.choice([kf.nn.layer_norm, kf.nn.rms_norm])(x)

    def residual(self, x):
        branch = self.dense(x)
        return each(x, lambda *at: x[at] + branch[at])

    def softmax(self, x):
        """A gate, since a softmax by itself flattens its input so much that earlier layers leave no trace."""
        gate = kf.nn.softmax(x)
        return each(x, lambda *at: x[at] + 4 * gate[at])


def each(x, element):
    return kf.compute(x.shape, lambda n, c, i, j: element(n, c, i, j))


def fails(cases, kernel):
    return any(case.check(kernel(*case.inputs)) for case in cases)


def without_tail(output):
    cut = output.copy()
    cut[..., -3:] = 0
    return cut


MUTATIONS = {
    "zeros": np.zeros_like,
    "a flipped sign": np.negative,
    "a 5% error": lambda output: (output.astype(np.float64) * 1.05).astype(output.dtype),
    "a dropped tail of the output": without_tail,
}


def verdicts(seed, deepest=30, candidates=2):
    """All that went wrong for one network. Its right kernels are the plain one and some candidates."""
    network = Network(seed, deepest)
    workload = network.workload
    cases = make_cases(workload)
    schedules = [kf.Schedule(workload)]
    if candidates:
        target, generator = kf.Target.parse("native"), random.Random(seed)
        points = Points(workload, None, target, 1)
        drawn = filter(None, (points.at_random(generator) for _ in range(20)))
        schedules.append(first_choice(workload, target, 1))
        schedules += map(points.schedule, itertools.islice(drawn, candidates - 1))
    modules = [kf.build(schedule, threads=1) for schedule in schedules]
    wrong = [f"right kernel {number} fails" for number, module in enumerate(modules) if fails(cases, module)]
    for name, mutate in MUTATIONS.items():
        if not fails(cases, lambda *inputs, mutate=mutate: mutate(modules[0](*inputs))):
            wrong.append(f"{name} passes")
    short = Network(seed, deepest, short=random.Random(seed).randrange(network.products)).workload
    if not fails(cases, lambda *inputs: evaluate(short, inputs)):
        wrong.append("a dropped tail of a sum passes")
    return network, wrong, unchecked(workload, cases)


if __name__ == "__main__":
    tally = Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        network, wrong, gaps = verdicts(seed, candidates=int(sys.argv[3]) if sys.argv[3:] else 2)
        print(seed, network.dtype, network.depth, wrong, gaps, flush=True)
        tally.update([network.dtype, *wrong, *["unchecked"] * bool(gaps)])
    print(dict(tally))
