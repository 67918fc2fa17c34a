"""Print the largest error, in ULPs, of each function that kernelfarm computes itself.

    python scripts/measure_errors.py [--target TARGET] [--stride N] [FUNCTION ...]        # needs mpmath

A float32 function of one operand is tried on every Nth of the 2**32 inputs, against the same function in
float64; all of them take from 30 s to a few minutes. The others are tried on random inputs, against mpmath.
"""

import argparse
import sys
from pathlib import Path

import kernelfarm as kf
import numpy as np
from kernelfarm.compiler.language.operations import OPERATIONS

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support.element_cases import OWN_FUNCTIONS, elementwise, formulas
from support.function_errors import exact_values, hard_inputs, largest_error

COLUMNS = 2**16
SAMPLES = 4_000


def swept_error(function, target, stride):
    k = kf.reduce_axis(COLUMNS)

    def error(row):
        x = kf.reinterpret((kf.cast(row, "uint32") * COLUMNS + kf.cast(k, "uint32")) * stride, "float32")
        result, exact = function(x), function(kf.cast(x, "float64"))
        binade = kf.reinterpret(kf.reinterpret(exact, "int64") & 0x7FF << 52, "float64")
        ulps = abs(result - exact) / kf.maximum(binade * 2.0**-23, 2.0**-149)
        special = (kf.isnan(result) & kf.isnan(exact)) | (
            kf.isinf(result) & (result == kf.cast(exact, "float32"))
        )
        return kf.max(kf.if_then_else(special, 0, ulps), k)

    schedule = kf.Schedule(kf.Workload([], [kf.compute(-(-(2**32) // (COLUMNS * stride)), error, "worst")]))
    schedule.vectorize(schedule.split(schedule.loops("worst")[1], 16)[1])
    return kf.build(schedule, target)().max()


def sampled_error(name, dtype, target):
    a, b = hard_inputs(name, dtype, SAMPLES)
    module = kf.build(elementwise({name: formulas(dtype)[name]}, dtype, len(a), 8), target)
    return largest_error(module(a, b), exact_values(name, a, b))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("functions", nargs="*", metavar="FUNCTION", default=list(OWN_FUNCTIONS))
    parser.add_argument("--target", default="native")
    parser.add_argument("--stride", type=int, default=1)
    options = parser.parse_args()
    for name in options.functions:
        single, double = (sampled_error(name, dtype, options.target) for dtype in ("float32", "float64"))
        if OPERATIONS[name].arity == 1:
            single = np.maximum(single, swept_error(getattr(kf, name), options.target, options.stride))
        print(f"{name:8} float32 {single:.2f}   float64 {double:.2f}", flush=True)


if __name__ == "__main__":
    main()
