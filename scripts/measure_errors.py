"""Print the largest error, in ULPs, of each function that kernelfarm computes itself.

    python scripts/measure_errors.py [TARGET] [FUNCTION ...]        # needs mpmath; about 30 s a function

float32 is tried on all 2**32 inputs, against the same function in float64. float64 is tried on random
inputs, against mpmath.
"""

import sys

import kernelfarm as kf
import mpmath
import numpy as np

FUNCTIONS = ["exp", "log", "tanh", "erf", "sigmoid"]
ROWS, COLUMNS = 2**12, 2**20
SAMPLES = 20_000


def float32_error(function, target):
    k = kf.reduce_axis(COLUMNS)

    def error(row):
        x = kf.reinterpret(kf.cast(row, "uint32") * COLUMNS + kf.cast(k, "uint32"), "float32")
        result, exact = function(x), function(kf.cast(x, "float64"))
        binade = kf.reinterpret(kf.reinterpret(exact, "int64") & 0x7FF << 52, "float64")
        ulps = abs(result - exact) / kf.maximum(binade * 2.0**-23, 2.0**-149)
        special = (kf.isnan(result) & kf.isnan(exact)) | (
            kf.isinf(result) & (result == kf.cast(exact, "float32"))
        )
        return kf.max(kf.if_then_else(special, 0, ulps), k)

    schedule = kf.Schedule(kf.Workload([], [kf.compute(ROWS, error, "worst")]))
    schedule.vectorize(schedule.split(schedule.loops("worst")[1], 8)[1])
    return kf.build(schedule, target)().max()


def float64_error(name, target):
    random = np.random.default_rng(0)
    ranges = [
        random.uniform(-745, 709, SAMPLES),
        random.normal(0, 2, SAMPLES),
        2 ** random.uniform(-30, 3, SAMPLES),
    ]
    x = np.exp(np.concatenate(ranges)) if name == "log" else np.concatenate(ranges)
    data = kf.placeholder(x.shape, "float64")
    results = kf.build(
        kf.Workload([data], [kf.compute(x.shape, lambda i: getattr(kf, name)(data[i]))]), target
    )(x)
    with mpmath.workprec(100):
        exact = map(getattr(mpmath, name), x.tolist())
        pairs = zip(results.tolist(), exact, strict=True)
        return float(max(abs(result - true) / float(np.spacing(abs(float(true)))) for result, true in pairs))


def main(target="native", *names):
    for name in names or FUNCTIONS:
        single, double = float32_error(getattr(kf, name), target), float64_error(name, target)
        print(f"{name:8} float32 {single:.2f}   float64 {double:.2f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
