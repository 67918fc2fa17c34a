"""The maths functions' errors against mpmath, on inputs drawn where they are likeliest to be large."""

import math

import mpmath
import numpy as np
from kernelfarm.compiler.language.operations import OPERATIONS

_SPELT_OTHERWISE = {
    "exp2": lambda x: mpmath.power(2, x),
    "exp10": lambda x: mpmath.power(10, x),
    "log2": lambda x: mpmath.log(x, 2),
    "pow": mpmath.power,
}


def hard_inputs(name, dtype, count):
    """Two arrays of operands, of about five times `count` each, whose results are finite."""
    random, info = np.random.default_rng(0), np.finfo(dtype)
    least, most = math.log(info.smallest_subnormal), math.log(info.max)
    signs, near_one = random.choice([-1, 1], (2, count)), 1 + random.normal(0, 0.1, count)
    pairs = [
        random.normal(0, 2, (2, count)),
        random.uniform(least, most, (2, count)) / (math.log(10) if name == "exp10" else 1),
        signs * np.exp(random.uniform(least, most, (2, count))),
        # Powers that almost overflow.
        [near_one, random.uniform(least, most, count) / np.log(near_one)],
        signs * 2 ** random.uniform(-30, 3, (2, count)),
    ]
    if name in ("sin", "cos", "tan"):
        # Angles that almost cancel, on both sides of the reach of the fast reduction.
        pairs[3] = np.rint(2 ** random.uniform(0, 20, (2, count))) * np.pi / 2
    with np.errstate(all="ignore"):
        a, b = np.concatenate(pairs, axis=1).astype(dtype)
        rule = OPERATIONS[name]
        kept = np.abs(rule.fold(*(each.astype(float) for each in (a, b)[: rule.arity]))) < info.max
    if name in ("exp", "exp2", "exp10", "sigmoid", "erf", "tanh", "pow"):
        # mpmath would take very long to find that these underflow or saturate.
        kept &= np.abs(b if name == "pow" else a) < 1e9
    return a[kept], b[kept]


def exact_values(name, a, b):
    function = _SPELT_OTHERWISE.get(name) or getattr(mpmath, name)
    with mpmath.workprec(100):
        operands = zip(*(each.tolist() for each in (a, b)[: OPERATIONS[name].arity]), strict=True)
        return [mpmath.re(function(*each)) for each in operands]


def largest_error(results, exact):
    """In ULPs of the exact value. A NaN among the results makes it NaN."""
    spacing = np.spacing(np.abs(np.array(exact, float).astype(results.dtype))).tolist()
    with mpmath.workprec(100):
        errors = [abs(y - true) / ulp for y, true, ulp in zip(results.tolist(), exact, spacing, strict=True)]
    return np.array(errors, float).max()
