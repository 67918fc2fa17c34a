import functools
import math
import operator
import platform

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.compiler.language.expression import Constant
from kernelfarm.compiler.reference import evaluate
from kernelfarm.runtime.dtypes import DType
from kernelfarm.runtime.symbols import undefined_symbols
from support.element_cases import (
    OWN_FUNCTIONS,
    ElementCase,
    assert_close,
    edge_values,
    elementwise,
    formulas,
    tolerance,
)
from support.function_errors import exact_values, hard_inputs, largest_error

# The baseline has no fused multiply-add and no float16 conversions, so it takes the other paths.
TARGETS = ["native", *(["llvm -mcpu=x86-64"] if platform.machine() == "x86_64" else [])]
FLOATS = [dtype for dtype in DType if dtype.is_float]
HALVES = [DType.FLOAT16, DType.BFLOAT16]


def run(schedule, inputs, target="native"):
    outputs = kf.build(schedule, target)(*inputs)
    return outputs if isinstance(outputs, tuple) else (outputs,)


def apply(function, a, b=None, target="native"):
    schedule = elementwise({"out": function}, DType(a.dtype.name), len(a), 8)
    return run(schedule, [a, a if b is None else b], target)[0]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", DType)
def test_every_operation_matches_numpy_whatever_the_lanes(dtype, target):
    lanes = 8 if target == "native" else 3
    scalar, vector = (ElementCase(dtype, n).check(functools.partial(run, target=target)) for n in (1, lanes))
    for name, result in scalar.items():
        assert_close(vector[name][: len(result)], result, None, name)


@pytest.mark.parametrize("lanes", [2, 5, 17, 64])
@pytest.mark.parametrize("dtype", [DType.UINT8, DType.INT64, DType.FLOAT16, DType.FLOAT64])
def test_unusual_lane_counts(dtype, lanes):
    names = ["exp", "maximum", "less", "shift_right", "cast_bool", "cast_int16", "cast_float16", "select"]
    ElementCase(dtype, lanes).check(run, names)


@pytest.mark.parametrize("dtype", DType)
def test_constants_fold_to_what_a_kernel_computes(dtype):
    case = ElementCase(dtype, 1)
    a, b = (each[:: 1 + len(each) // 80] for each in case.inputs)
    results = run(elementwise(formulas(dtype), dtype, len(a), 1), [a, b])
    constants = [[Constant(each.item(), dtype) for each in pair] for pair in zip(a, b, strict=True)]
    for (name, formula), result in zip(formulas(dtype).items(), results, strict=True):
        # A constant does not keep the payload of a NaN, and bits that spell a NaN are not folded.
        kept = [
            (at, folded.value)
            for at, pair in enumerate(constants)
            if isinstance(folded := formula(*pair), Constant)
            and not (name.startswith("reinterpret") and math.isnan(pair[0].value))
        ]
        assert len(kept) > len(a) // 3, name
        places, values = map(list, zip(*kept, strict=True))
        folded = np.array(values, result.dtype)
        assert_close(result[places], folded, tolerance(name, dtype), name, (a[places], b[places]))


@pytest.mark.parametrize("dtype", [DType.INT8, DType.UINT32, DType.INT64, DType.FLOAT32])
def test_one_constant_operand(dtype):
    """LLVM picks other instructions for these."""
    edges, table = edge_values(dtype), formulas(dtype)
    known = [0, -1, math.nan] if dtype.is_float else [0, 3, -1, dtype.bits, dtype.limits[0]]
    names = (
        ["minimum", "maximum"] if dtype.is_float else ["floordiv", "truncmod", "shift_left", "shift_right"]
    )
    for name in names:
        functions = {"plain": table[name]}
        for number, value in enumerate(kf.cast(each, dtype) for each in known):
            functions[f"second{number}"] = lambda a, b, c=value, f=table[name]: f(a, c)
            functions[f"first{number}"] = lambda a, b, c=value, f=table[name]: f(c, a)
        schedule = elementwise(functions, dtype, len(edges), 4)
        expected = evaluate(schedule.workload, [edges, edges])
        for pair in zip(run(schedule, [edges, edges]), expected, strict=True):
            assert_close(*pair, 0, name, [edges])


@pytest.mark.parametrize(
    ("function", "dtype", "a", "b", "expected"),
    [
        (operator.floordiv, "int32", [-7, 7, 5, -(2**31)], [2, -2, 0, -1], [-4, -4, 0, -(2**31)]),
        (operator.mod, "int32", [-7, 7, 5, -(2**31)], [2, -2, 0, -1], [1, -1, 0, 0]),
        (kf.truncdiv, "int8", [-7, 7, 5, -128], [2, -2, 0, -1], [-3, -3, 0, -128]),
        (kf.ceildiv, "int8", [-7, 7, 127, 6, 5], [2, 2, 2, 3, 0], [-3, 4, 64, 2, 0]),
        (operator.lshift, "int16", [1, 1, 1], [15, 16, -1], [-32768, 0, 0]),
        (operator.rshift, "int16", [-5, -5, 5], [1, 99, -1], [-3, -1, 0]),
        (operator.pow, "int32", [2, 2, -1, 0, 3], [10, -1, -3, 0, 21], [1024, 0, -1, 1, 3**21 - 2**33]),
        (lambda a, b: kf.q_multiply_shift(a, b, 1, 1), "int32", [5, -5, 3, -7], [2, 2, 3, 1], [3, -2, 2, -2]),
        (lambda a, b: kf.q_multiply_shift(a, b, 31, -1), "int32", [1001], [2**30], [1001]),
        (lambda a, b: kf.cast(a, "int8"), "float32", [-1.9, 1e9, -1e9, math.nan], None, [-1, 127, -128, 0]),
        (lambda a, b: kf.round(a), "float32", [0.5, 1.5, -2.5], None, [0, 2, -2]),
        (lambda a, b: a**3, "float32", [-2, 0.5], None, [-8, 0.125]),
        (lambda a, b: a**2.0, "int32", [2**16], None, [2.0**32]),
        (lambda a, b: kf.isnan(a), "float16", [math.nan, math.inf, 1], None, [True, False, False]),
        (lambda a, b: kf.isinf(a), "bfloat16", [math.nan, -math.inf, 1], None, [False, True, False]),
        (lambda a, b: kf.isfinite(a), "float64", [math.nan, math.inf, 1], None, [False, False, True]),
        (lambda a, b: kf.logical_and(a, b), "int8", [2, 0], [1, 1], [True, False]),
        (lambda a, b: kf.logical_or(a, kf.logical_not(b)), "int8", [0, 0], [4, 0], [False, True]),
        (lambda a, b: a + b - b, "float16", [1], [2048], [0]),
        (lambda a, b: a * a - b, "float32", [1 + 2**-12], [1 + 2**-11], [0]),
    ],
)
def test_documented_results(function, dtype, a, b, expected):
    a, b = (np.array(each, DType(dtype).numpy) for each in (a, b or a))
    assert apply(function, a, b).tolist() == expected


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_float_widens_and_every_tie_rounds(dtype, target):
    every = np.arange(2**16, dtype=np.uint16).view(dtype.numpy)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        assert_close(apply(lambda a, b: kf.cast(a, "float32"), every, target=target), wide, None)
        for source in (np.float32, np.float64):
            ties = np.append(wide[:-1].astype(source) / 2 + wide[1:] / source(2), source(65520))
            near = np.concatenate([ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf)])
            rounded = apply(lambda a, b: kf.cast(a, dtype), near, target=target)
            assert_close(rounded, near.astype(dtype.numpy), None, operands=[near])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", OWN_FUNCTIONS)
def test_errors_stay_within_the_documented_ulps(name, dtype):
    a, b = hard_inputs(name, dtype, 200)
    exact = exact_values(name, a, b)
    for target in TARGETS:
        assert largest_error(apply(formulas(dtype)[name], a, b, target), exact) <= OWN_FUNCTIONS[name]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_exact_powers_and_logarithms_come_out_exactly(dtype, target):
    def of(function, *operands):
        return apply(function, *(np.array(each, dtype) for each in operands), target=target).tolist()

    tens, twos = range(11 if dtype == "float32" else 23), range(-149, 128)
    assert of(lambda a, b: kf.exp10(a), tens) == [10.0**n for n in tens]
    assert of(lambda a, b: kf.log10(a), [10.0**n for n in tens]) == list(tens)
    assert of(lambda a, b: kf.exp2(a), twos) == [2.0**n for n in twos]
    assert of(lambda a, b: kf.log2(a), [2.0**n for n in twos]) == list(twos)
    pairs = [(x, n) for x in range(-40, 41) for n in range(1, 24) if abs(x) ** n < 2**24]
    assert of(kf.pow, *zip(*pairs, strict=True)) == [x**n for x, n in pairs]
    assert of(kf.pow, [n * n for n in range(200)], [0.5] * 200) == list(range(200))
    assert of(lambda a, b: kf.cos(a), [0]) == of(lambda a, b: kf.cosh(a), [0]) == [1]


@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.FLOAT64])
def test_the_shorter_sequences_of_softplus_give_the_same_bits(dtype):
    x = np.append(edge_values(dtype), np.linspace(-30, 30, 501, dtype=dtype.numpy))
    stepwise = apply(lambda a, b: kf.log1p(a), apply(lambda a, b: kf.exp(a), -np.abs(x)))
    assert_close(apply(lambda a, b: kf.log1p(kf.exp(-abs(a))), x), stepwise, None)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_odd_functions_keep_the_sign_of_zero(dtype):
    names = ["sin", "tan", "sinh", "tanh", "asin", "atan", "asinh", "atanh", "log1p"]
    zeros = np.array([0.0, -0.0], dtype)
    for result in run(elementwise({name: formulas(dtype)[name] for name in names}, dtype, 2, 2), [zeros] * 2):
        assert_close(result, zeros, None)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_limits_are_reached_exactly_and_never_passed(dtype, target):
    x = np.append(np.linspace(0, 50, 4001), [1e30, np.inf]).astype(dtype)
    for function in (kf.erf, kf.tanh, kf.sigmoid):
        y = apply(lambda a, b, function=function: function(a), x, target=target)
        assert y.max() == 1 and (y[x > 40] == 1).all()
    ends = np.array([0, -np.inf, -1e30, 1e30], dtype)
    assert apply(lambda a, b: kf.exp(a), ends, target=target).tolist() == [1, 0, 0, np.inf]


@pytest.mark.parametrize(
    "target",
    [
        "llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64",
        "llvm -mtriple=x86_64-linux-gnu -mcpu=skylake-avx512",
        "llvm -mtriple=aarch64-linux-gnu",
        "llvm -mtriple=armv7-linux-gnueabihf -mattr=+neon",
        "llvm -mtriple=riscv64-linux-gnu -mattr=+v",
    ],
)
def test_half_floats_and_own_functions_call_nothing(target):
    for dtype in FLOATS:
        # A half float's functions are those of float32. A few functions have all the parts of the others.
        functions = OWN_FUNCTIONS if "avx512" in target else ["tanh", "erf", "sin", "pow", "acos", "asinh"]
        names = [*(["exp"] if dtype in HALVES else functions), "add", "maximum"]
        names += [f"cast_{other}" for other in FLOATS]
        # One vector, and one scalar after it.
        schedule = elementwise({name: formulas(dtype)[name] for name in names}, dtype, 5, 4)
        assert undefined_symbols(kf.build(schedule, target).code) <= {"_GLOBAL_OFFSET_TABLE_"}
