import functools
import math
import re
from random import Random

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.compiler import limits
from kernelfarm.compiler.language.linear import Linear, Variable
from kernelfarm.compiler.reference import evaluate
from support.random_kernels.guarded import run_guarded

A = kf.placeholder(8, name="A")
N = kf.placeholder(8, "int8", "N")
K = kf.reduce_axis(8)
STAGE = kf.compute(8, lambda i: A[i], "stage")


def element(dtype):
    return kf.placeholder((), dtype)[()]


def computed(shape, function, **arrays):
    """The result of `function(*index, **tensors)`, on which the kernel and the reference must agree."""
    tensors = {name: kf.placeholder(array.shape, array.dtype, name) for name, array in arrays.items()}
    stage = kf.compute(shape, lambda *index: function(*index, **tensors))
    workload, inputs = kf.Workload(list(tensors.values()), [stage]), list(arrays.values())
    (expected,) = evaluate(workload, inputs)
    for (actual,) in run_guarded(kf.build(workload), inputs, threads=1):
        np.testing.assert_array_equal(actual, expected, strict=True)
    return expected.tolist()


REFUSALS = {
    "Did you mean float32": lambda: kf.placeholder(4, "flot32"),
    "at least 1": lambda: kf.placeholder((4, 0)),
    "must be an integer, but is 2.5": lambda: kf.placeholder((4, 2.5)),
    "must be an integer, but is array": lambda: kf.placeholder(np.array([2, 3])),
    "a tensor's name must be printable": lambda: kf.placeholder(4, name="a\nb"),
    "an axis must be printable": lambda: kf.reduce_axis(4, ""),
    "axis r runs from 5 to 0": lambda: kf.reduce_axis((5, 0), "r"),
    "needs a function of 2 indices": lambda: kf.compute((4, 4), lambda i: 0),
    "expected a scalar expression": lambda: kf.compute(4, lambda i: A),
    "but got slice": lambda: A[1:3],
    "takes 1 indices, not 2": lambda: A[0, 0],
    "an index of A must be an integer": lambda: A[A[0]],
    "is not a sequence": lambda: list(A),
    "cannot branch on it": lambda: max(A[0], A[1]),
    "cannot stand for a Python number": lambda: math.exp(A[0]),
    "/ is not defined on int8": lambda: N[0] / 2,
    "exp is not defined on int8": lambda: kf.exp(N[0]),
    "shift_left is not defined on float32": lambda: A[0] << 1,
    "add is not defined on bool": lambda: (A[0] > 0) + (A[1] > 0),
    "300 does not fit in int8": lambda: N[0] + 300,
    "does not fit in 64 bits": lambda: A[0] + 2**64,
    "holds both int8 and uint64": lambda: N[0] + element("uint64"),
    "cannot reinterpret float32 as int8": lambda: kf.reinterpret(A[0], "int8"),
    "int32 has no infinity": lambda: kf.infinity("int32"),
    "takes integers": lambda: kf.q_multiply_shift(A[0], 1, 31, 0),
    "stage s uses axis k": lambda: kf.compute((), lambda: kf.sum(A[K], K) + A[K], "s"),
    "uses axis k": lambda: kf.compute((), lambda: kf.sum(A[K], K, init=A[K])),
    "kf.sum cannot reduce over i": lambda: kf.compute(8, lambda i: kf.sum(A[i], i)),
    "kf.max cannot reduce over [k, k]": lambda: kf.max(A[K], [K, K]),
    "For two values, use kf.maximum": lambda: kf.max(A[0], 0),
    "index 0 is 8 at i = 7": lambda: kf.compute(8, lambda i: A[i + 1]),
    "index 0 is -1.": lambda: kf.compute((), lambda: A[-1]),
    "index 0 is 9 at i = 3": lambda: kf.compute(4, lambda i: A[i * i]),
    "index 0 is -1 at i = 1": lambda: kf.compute(8, lambda i: kf.if_then_else(i > 0, A[i - 2], 0)),
    "A is read, but is not among": lambda: kf.Workload([N], [STAGE]),
    "has no outputs": lambda: kf.Workload([A], []),
    "an output must come from kf.compute": lambda: kf.Workload([A], [A]),
    "an input must come from kf.placeholder": lambda: kf.Workload([STAGE], [STAGE]),
    "2 inputs or outputs named stage": lambda: kf.Workload([A], [STAGE, STAGE]),
}


def chain(step, start, length):
    return functools.reduce(lambda value, _: step(value), range(length), start)


def tree(depth):
    return tree(depth - 1) + tree(depth - 1) if depth else A[0]


PAST_LIMITS = {
    "17 dimensions": lambda: kf.placeholder((1,) * 17),
    "past the limit of 2147483647": lambda: kf.placeholder(2**31),
    "GiB a tensor": lambda: kf.placeholder((2**20, 2**20)),
    "nested more than 2000 deep": lambda: chain(lambda x: x + 1, A[0], 10**6),
    "more than 20000 operations": lambda: kf.compute((), lambda: tree(13)),
    "nests // and %": lambda: kf.compute(999, lambda i: chain(lambda x: (x * 7 + 1) % 1009, i, 10**6)),
    "can pass 2**62": lambda: kf.compute(8, lambda i: chain(lambda x: x * 1000, i, 10**6)),
    "* int64(i) does not fit in 64": lambda: kf.compute(50_000, lambda i: A[i * i * i * i * i % 7]),
    "1 << int64(i) does not fit in 64": lambda: kf.compute(64, lambda i: A[(1 << i) // 3 % 8]),
    "more than 100 other reductions": lambda: chain(lambda x: kf.sum(x + A[K], K), 0, 10**6),
    "2001 tensors": lambda: kf.Workload([A], [chain(lambda t: kf.compute(8, lambda i: t[i]), A, 2000)]),
}


@pytest.mark.parametrize("message", REFUSALS | PAST_LIMITS)
def test_refusals_name_the_cause_and_the_users_line(message):
    with pytest.raises(kf.DefinitionError, match=re.escape(message)) as caught:
        (REFUSALS | PAST_LIMITS)[message]()
    assert "test_language.py:" in str(caught.value)


def test_an_expression_at_the_depth_limit_prints_saves_and_runs():
    depth = limits.EXPRESSION_DEPTH - 1
    stage = kf.compute(8, lambda i: chain(lambda x: x + 1, A[i], depth))
    workload = kf.Workload.from_json(kf.Workload([A], [stage]).to_json())
    assert str(stage.body).count("+") == depth
    assert kf.build(workload)(np.zeros(8, np.float32))[0] == depth


def test_shared_operands_cost_nothing_extra():
    doubled = computed(1, lambda i, a: chain(lambda x: x + x, a[i], 100), a=np.ones(1))
    assert doubled == [2.0**100]
    assert len(str(chain(lambda x: x + x, A[0], 100))) < 10_000


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ("int8", "uint8", "int16"),
        ("int32", "uint32", "int64"),
        ("int64", "float16", "float16"),
        ("float16", "bfloat16", "float32"),
        ("float32", "float64", "float64"),
        ("bool", "uint8", "uint8"),
        ("float16", 0.1, "float16"),
        ("float32", np.float64(0.1), "float32"),
        ("int8", 3, "int8"),
        ("int8", 0.5, "float32"),
        ("int8", np.int16(3), "int16"),
        ("bool", 1, "int32"),
    ],
)
def test_promotion(a, b, expected):
    x, y = element(a), element(b) if isinstance(b, str) else b
    assert (x * y).dtype == (y * x).dtype == expected


def test_python_numbers_keep_their_precision_until_they_meet_a_dtype():
    assert computed((), lambda a: a[()] * kf.sqrt(2), a=np.array(1.0)) == math.sqrt(2)


def test_dtypes_may_be_spelt_in_several_ways():
    assert {kf.placeholder(1, each).dtype for each in (" Float32", np.float32, np.dtype("f4"))} == {"float32"}


def test_limits_of_dtypes():
    limits = [kf.min_value("int8"), kf.max_value("uint64"), kf.min_value("float16"), kf.infinity("bfloat16")]
    assert [each.value for each in limits] == [-128, 2**64 - 1, -65504, math.inf]


def test_the_side_not_taken_is_not_loaded():
    def ends(i, a):
        return kf.if_then_else(kf.likely((i < 2) | (i > 4)), -1, a[i - 2])

    assert computed(7, ends, a=np.arange(3)) == [-1, -1, 0, 1, 2, -1, -1]


def test_a_load_that_only_data_guards_is_clamped():
    def shifted(i, a):
        return kf.if_then_else(a[i] > 0, a[i + 1], 0)

    assert computed(3, shifted, a=np.array([0, 5, 7])) == [0, 7, 7]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64"])
def test_a_gather_never_leaves_its_tensor(dtype):
    where = np.array([np.iinfo(dtype).min, 1, 3, np.iinfo(dtype).max], dtype)
    assert computed(4, lambda i, a, where: a[where[i]], a=np.array([7, 8, 9]), where=where) == [7, 8, 9, 9]


@pytest.mark.parametrize(
    ("reduction", "values", "init", "expected"),
    [
        (kf.sum, [1, 2, 3], 10, 16),
        (kf.sum, [True, False, True], None, 2),
        (kf.prod, [2, 3, 4], -1, -24),
        (kf.min, [4, 5, 6], 2, 2),
        (kf.max, [-np.inf] * 3, None, -np.inf),
        (kf.all, [1, 2, 3], False, False),
        (kf.any, [0, 0, 0.5], None, True),
        (kf.argmax, [1, 5, 5], None, 1),
        (kf.argmax, [9, np.nan, np.nan], None, 1),
        (kf.argmin, [np.inf] * 3, None, 0),
        (kf.argmin, [3, 2, 4], 2, -1),
        (kf.argmin, [3, 2, 4], 3, 1),
    ],
)
def test_reductions(reduction, values, init, expected):
    k = kf.reduce_axis(3)
    assert computed((), lambda a: reduction(a[k], k, init=init), a=np.array(values)) == expected


@pytest.mark.parametrize("reduction", [kf.min, kf.max])
def test_a_nan_anywhere_wins_a_reduction(reduction):
    k, rows = kf.reduce_axis(3), np.where(np.eye(3), np.nan, 1).astype(np.float32)
    assert np.isnan(computed(3, lambda i, a: reduction(a[i, k], k), a=rows)).all()


def test_positions_count_in_the_axes_own_values():
    y, x = kf.reduce_axis(2), kf.reduce_axis((1, 3))
    table = np.array([[9, 1, 2], [9, 7, 3]])
    assert computed((), lambda a: kf.argmax(a[1, x], x), a=table) == 1
    assert computed((), lambda a: kf.argmax(a[y, x], [y, x]), a=table) == 4


def test_normalising_an_index_keeps_its_values_and_bounds_them():
    random, variables = Random(0), [Variable("i", 7), Variable("j", 12), Variable("k", 4)]
    points = dict(zip(variables, np.indices([7, 12, 4]), strict=True))
    for _ in range(300):
        built = [(each.form, points[each]) for each in variables] + [(Linear.of(-3), np.array(-3))]
        for _ in range(8):
            (a, x), (b, y), c = random.choice(built), random.choice(built), random.choice([2, 3, 4, 6, 12])
            options = [(a * c + b, x * c + y), (a - b, x - y), (a // c, x // c), (a % c, x % c)]
            built.append(random.choice([*options, (a // c * c + a % c, x)]))
            form, values = built[-1]
            assert (form.evaluate(points) == values).all()
            assert form.low <= values.min() and values.max() <= form.high
