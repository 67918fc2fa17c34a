"""Every element operation on every dtype, at the values where arithmetic goes wrong."""

import functools
import math
from dataclasses import dataclass

import kernelfarm as kf
import numpy as np
from kernelfarm.compiler.language.operations import OPERATIONS, operate
from kernelfarm.compiler.reference import evaluate
from kernelfarm.runtime.dtypes import DType

# The documented bounds in ULPs. What is not listed is exact.
OWN_FUNCTIONS = {
    **dict.fromkeys(["pow", "exp10", "log10"], 1),
    **dict.fromkeys(["log", "log1p", "hypot"], 1.5),
    **dict.fromkeys(["log2", "sin", "cos"], 2.5),
    **dict.fromkeys(["exp", "exp2", "tanh", "cosh", "atan", "atan2", "asinh", "acosh", "atanh"], 3),
    **dict.fromkeys(["sigmoid", "sinh", "tan", "asin", "acos"], 4),
    "erf": 6,
}
ULPS = OWN_FUNCTIONS | {"rsqrt": 4}


def edge_values(dtype, subnormals=True):
    if dtype is DType.BOOL:
        return np.array([False, True])
    low, high = dtype.limits
    if dtype.is_integer:
        small = [0, 1, 2, 3, 7, 10, dtype.bits - 1, dtype.bits, dtype.bits + 1, 65519, 65520]
        # Just past a tie of float32 or bfloat16: rounding these twice would go wrong.
        small += [2**24 + 2**16 + 1, 2**60 + 2**52 + 1, 2**60 + 2**36 + 1]
        values = [low, low + 1, high, high - 1, high // 2 + 1, high // 3, *small, *(-each for each in small)]
        return np.array(sorted({value for value in values if low <= value <= high}), dtype.numpy)
    sizes = [
        0,
        0.1,
        0.5,
        1,
        1.5,
        2.5,
        3,
        7,
        20,
        80,
        127.5,
        255.9,
        65519,
        2**31,
        2**32,
        2**63,
        2**64,
        math.inf,
    ]
    if subnormals:
        least = np.ones(1, f"u{dtype.bytes}").view(dtype.numpy).item()
        sizes += [least, 3 * least, 6e-5, 88, 100, 710, 740, high]
    with np.errstate(over="ignore"):
        return np.array([math.nan, *sizes, *(-float(size) for size in sizes)]).astype(dtype.numpy)


def operand_pairs(dtype, subnormals=True):
    """Every pair of edge values, then random ones."""
    edges, random = edge_values(dtype, subnormals), np.random.default_rng(0)
    drawn = [
        random.normal(0, 5, (2, 200)).astype(np.int8 if not dtype.is_float else float).astype(dtype.numpy)
    ]
    if dtype.is_integer or (dtype.is_float and subnormals):
        drawn.append(np.frombuffer(random.bytes(400 * dtype.bytes), dtype.numpy).reshape(2, 200))
    return list(np.concatenate([[np.repeat(edges, len(edges)), np.tile(edges, len(edges))], *drawn], axis=1))


def formulas(dtype):
    """Every operation that takes `dtype`, as a function of two operands."""
    dtype = DType(dtype)
    table = {
        name: lambda a, b, name=name, arity=rule.arity: operate(name, *(a, b)[:arity])
        for name, rule in OPERATIONS.items()
        if dtype in rule.accepts
    }
    for other in DType:
        table[f"cast_{other}"] = lambda a, b, other=other: kf.cast(a, other)
        if other.bits == dtype.bits and DType.BOOL not in (dtype, other):
            table[f"reinterpret_{other}"] = lambda a, b, other=other: kf.reinterpret(a, other)
    return table | {"select": lambda a, b: kf.if_then_else(a < b, a, b)}


def assert_close(actual, expected, ulps, label="", operands=()):
    """NaN matches any NaN, and the two zeros match only if `ulps` is None."""
    dtype = DType(expected.dtype.name)
    assert actual.dtype == expected.dtype, label
    if dtype.is_float:
        with np.errstate(invalid="ignore"):
            x, y = actual.astype(np.float64), expected.astype(np.float64)
        good = np.isnan(x) == np.isnan(y)
        if ulps is None:
            good &= np.isnan(x) | ((x == y) & (np.signbit(x) == np.signbit(y)))
        else:
            good &= np.isnan(x) | (abs(_rank(actual) - _rank(expected)) <= ulps)
    else:
        good = actual == expected
    wrong = [([each[at] for each in operands], actual[at], expected[at]) for at in np.flatnonzero(~good)[:4]]
    assert not wrong, f"{label}: (operands, actual, expected) {wrong}"


def _rank(values):
    """Neighbouring floats get neighbouring integers."""
    magnitude = (values.view(f"i{values.itemsize}") & 2 ** (8 * values.itemsize - 1) - 1).astype(object)
    return np.where(values.view(f"i{values.itemsize}") < 0, -magnitude, magnitude)


def tolerance(name, dtype):
    if name in ULPS:
        # The reference is rounded too. A half float is a float32 result rounded once more.
        return 1 if dtype.bits == 16 else math.ceil(ULPS[name] + 0.5)
    return 0 if name in ("minimum", "maximum") else None


def elementwise(functions, dtype, size, lanes):
    """A schedule with an output for each function of two operands."""
    a, b = (kf.placeholder(size, dtype, name) for name in "ab")
    outputs = [kf.compute(size, lambda i, f=f: f(a[i], b[i]), name) for name, f in functions.items()]
    schedule = kf.Schedule(kf.Workload([a, b], outputs))
    for output in outputs if lanes > 1 else ():
        schedule.vectorize(schedule.split(schedule.loops(output)[0], lanes)[1])
    return schedule


@dataclass(frozen=True)
class ElementCase:
    """Turn `subnormals` off for 32-bit Arm, whose vector unit flushes them."""

    dtype: DType
    lanes: int
    subnormals: bool = True

    def __str__(self):
        return f"{self.dtype}x{self.lanes}"

    @functools.cached_property
    def inputs(self):
        pairs = operand_pairs(self.dtype, self.subnormals)
        return [np.resize(each, -(-len(each) // self.lanes) * self.lanes) for each in pairs]

    def check(self, run, names=None):
        """`run(schedule, inputs)` returns the outputs, which this returns by name."""
        functions = {name: f for name, f in formulas(self.dtype).items() if names is None or name in names}
        schedule = elementwise(functions, self.dtype, len(self.inputs[0]), self.lanes)
        results = dict(zip(functions, run(schedule, self.inputs), strict=True))
        for name, expected in zip(functions, evaluate(schedule.workload, self.inputs), strict=True):
            if not self.subnormals and self.dtype.is_float and name in ULPS:
                is_flushed = (results[name] == 0) & (abs(expected) < self.dtype.finfo.smallest_normal)
                expected = np.where(is_flushed, results[name], expected)
            assert_close(results[name], expected, tolerance(name, self.dtype), f"{name} {self}", self.inputs)
        return results
