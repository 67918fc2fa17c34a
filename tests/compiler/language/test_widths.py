"""Expressions of indices give the values that Python's integers give."""

import json
import math
import operator
from contextlib import closing
from random import Random

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.compiler.reference import evaluate
from support.emulators import EMULATORS, Board

N = 50_000


class Python:
    """The language's functions, on Python's integers."""

    minimum, maximum = min, max

    def where(condition, x, y):
        return x if condition else y

    def ceildiv(x, y):
        return -(-x // y)


def workload_of(shape, function):
    return kf.Workload([], [kf.compute(shape, function, "y")])


def values_of(workload):
    assert kf.Workload.from_json(workload.to_json()) == workload
    (expected,) = evaluate(workload, [])
    np.testing.assert_array_equal(kf.build(workload)(), expected, strict=True)
    return expected.tolist()


def test_a_gather_at_a_square():
    table = kf.placeholder(N, "int32", "table")
    workload = kf.Workload([table], [kf.compute(N, lambda i: table[i * i % N])])
    result = kf.compile(workload)(np.arange(N, dtype=np.int32))
    assert result[46341] == 38281 and result.tolist() == [i * i % N for i in range(N)]


WIDE = {
    "powers": lambda i, f: i**2 + i**3 + i**4 // 7 + 3 ** (i % 35),
    "shifts": lambda i, f: (i << 40) + (1 << i % 50) + (i << i % 20),
    "minima": lambda i, f: f.minimum(i, 49_000) * 100_000 - f.maximum(i, 5) * i,
    "selects": lambda i, f: f.where(i % 2 == 0, i, -i) * i + f.where(i < 9, 3, 100_000) * i,
    "a select that folds": lambda i, f: f.where(i >= 0, 100_000, i) * i,
    "conditions": lambda i, f: (i > 3) * i * i,
    "bits": lambda i, f: (i ^ 1) * (i | 6) * (~i & 255),
    "quotients": lambda i, f: f.ceildiv(i, i % 2 + 1) * abs(i - 7) * (i % (i // 2 + 1)),
    "a sum that passes the limit": lambda i, f: i * (i % 40_000) + i * (i % 39_999),
    "large constants": lambda i, f: f.where(i * (i % 3) < 2**40, i * (i % 3) + 2**40, 0),
    "overflow on the side not taken": lambda i, f: f.where(i < 62, 1 << f.minimum(i, 99), 0),
}


@pytest.mark.parametrize("function", WIDE.values(), ids=WIDE)
def test_nothing_wraps(function):
    assert values_of(workload_of(N, lambda i: function(i, kf))) == [function(i, Python) for i in range(N)]


def test_reductions_of_indices_do_not_wrap():
    k, few = kf.reduce_axis(10**6), kf.reduce_axis((1, 21))
    assert values_of(workload_of((), lambda: kf.sum(k, k))) == sum(range(10**6))
    assert values_of(workload_of((), lambda: kf.prod(few, few))) == math.factorial(20)
    assert values_of(workload_of((), lambda: kf.max(k, k) * 10**6)) == 999_999 * 10**6


def test_a_value_wraps_past_64_bits():
    assert values_of(workload_of(70, lambda i: 1 << i))[61:65] == [2**61, 2**62, -(2**63), 0]
    assert values_of(workload_of(N, lambda i: i**5 >> 40)) == (np.arange(N) ** 5 >> 40).tolist()
    k = kf.reduce_axis((1, 31))
    assert values_of(workload_of((), lambda: kf.prod(k, k))) % 2**64 == math.factorial(30) % 2**64


HASHES = [lambda i: i**5 % 1024, lambda i: (i**3 * 1103515245 ^ i) + 7 & 1023, lambda i: i**5 >> 54 & 1023]


@pytest.mark.parametrize("hashed", HASHES)
def test_an_index_of_which_only_the_low_bits_count_may_pass_64_bits(hashed):
    table = kf.compute(1024, lambda i: i)
    assert values_of(workload_of(N, lambda i: table[hashed(i)])) == [hashed(i) for i in range(N)]


def test_a_word_of_bits_stays_32_bits_wide():
    assert values_of(workload_of(32, lambda i: kf.clz(1 << i))) == list(range(31, -1, -1))
    assert values_of(workload_of(2, lambda i: kf.reinterpret(i << 31 | 127 << 23, "float32"))) == [1, -1]
    data = kf.compute(32, lambda i: i * 0 + 1)
    flags = workload_of(32, lambda i: data[i] | 1 << i)
    assert values_of(flags)[-2:] == [2**30 + 1, 1 - 2**31] and "int64" not in flags.to_json()


def test_ranges_hold_every_value():
    random, points = Random(0), np.indices((9, 7)).astype(object)
    arithmetic = [operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.xor]

    def build(i, j):
        built = [(i - 4, points[0] - 4), (j, points[1]), (i * 9001, points[0] * 9001)]
        for _ in range(6):
            (a, x), (b, y) = random.choice(built), random.choice(built)
            choices = [(each, b, y) for each in arithmetic]
            choices += [(each, b | 1, y | 1) for each in (operator.floordiv, operator.mod)]
            choices += [(each, b & 3, y & 3) for each in (operator.lshift, operator.rshift, operator.pow)]
            operation, b, y = random.choice(choices)
            if abs(values := operation(x, y)).max() < 2**55:
                built.append((result := operation(a, b), values))
                low, high = result.span or (result.form.low, result.form.high)
                assert low <= values.min() and values.max() <= high
        expected.append(built[-1][1].tolist())
        return built[-1][0]

    expected = []
    for _ in range(150):
        assert evaluate(workload_of((9, 7), build), [])[0].tolist() == expected[-1]


def test_what_fits_in_int32_stays_there():
    k = kf.reduce_axis(60_000)
    for function in (lambda i: i * (60_000 - i), lambda i: kf.minimum(i, 9) ** 4, lambda i: kf.sum(k, k)):
        assert "int64" not in workload_of(60_000, function).to_json()


def test_a_cast_asks_for_wrapping():
    assert values_of(workload_of(N, lambda i: i.astype("uint32") ** 3))[-1] == (N - 1) ** 3 % 2**32
    assert workload_of(N, lambda i: (i * (i % 9)).astype("int32") * 10**9).outputs[0].dtype == "int32"


def test_a_stored_workload_that_wraps_loads_as_it_was_saved():
    saved = json.loads(workload_of(9, lambda i: i * i).to_json())
    saved["tensors"][0]["shape"] = [N]
    loaded = kf.Workload.from_json(json.dumps(saved))
    assert json.loads(loaded.to_json()) == saved and values_of(loaded)[46341] == 46341**2 - 2**32


def scrambled():
    workload = workload_of(N, lambda i: i * i % N + (i**3 >> i % 20) // (i + 1))
    return workload, [i * i % N + (i**3 >> i % 20) // (i + 1) for i in range(N)]


def test_nothing_wraps_on_a_gpu():
    workload, expected = scrambled()
    assert kf.build(workload, "cuda -arch=sm_90", simulate=True)().tolist() == expected


@pytest.mark.parametrize("name", ["aarch64", "armv7", "riscv64"])
def test_nothing_wraps_on_other_processors(name):
    workload, expected = scrambled()
    board = Board(EMULATORS[name].command, EMULATORS[name].target)
    with closing(board.backend):
        assert board.run(workload, [])[0].tolist() == expected
