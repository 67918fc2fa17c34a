"""Sizes that are known only at run time, as far as definitions go."""

import itertools
import json
import math
import pickle
import random
from pathlib import Path

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.compiler.language.linear import Linear, Variable
from kernelfarm.compiler.language.proofs import implies, lower_bound
from kernelfarm.compiler.language.sizes import extent_at, factors_of
from kernelfarm.compiler.reference import evaluate
from support.small_sized import appending

n, m = kf.size("n", most=12, usual=5), kf.size("m", most=7, usual=3)


def mean_of_rows(rows=n, columns=m, name="x"):
    x, k = kf.placeholder((rows, columns), name=name), kf.reduce_axis(columns)
    return kf.Workload([x], [kf.compute(rows, lambda i: kf.sum(x[i, k], k) / columns, "mean")], "mean")


def of_vector(shape, element, extent=n):
    x = kf.placeholder(extent, name="x")
    return kf.Workload([x], [kf.compute(shape, lambda *index: element(x, *index), "y")])


def test_arithmetic_on_sizes_gives_sizes_that_compare_as_written():
    assert (n + 1, 2 * n, n * m) == (1 + n, n * 2, m * n)
    assert kf.size("n", most=12, usual=5) == n
    assert n**2 == n * n
    assert n != m
    assert n != 0
    assert n != 5
    assert len({n, n + 0, m, 5}) == 3
    assert (n + 3) - n == 3
    assert type((n + 3) - n) is int
    assert [(each.most, each.usual) for each in (n + m, (n - 3) // 2 + 1, n * m)] == [
        (19, 8),
        (5, 2),
        (84, 15),
    ]
    assert factors_of(math.prod((n, 4, m + 1, 3))) == (12, (m + 1, n))
    assert extent_at(n - 3, {"n": 1}) == 0
    assert pickle.loads(pickle.dumps((n + 1) * m)) == (n + 1) * m


def test_inside_a_stage_a_comparison_of_sizes_tests_their_values():
    tests = [n == 0, n == 3, n != 3, n != 12, n < 4]
    workload = of_vector(5, lambda x, i: sum((i == place) & test for place, test in enumerate(tests)))
    for size in (0, 3, 12):
        expected = [size == 0, size == 3, size != 3, size != 12, size < 4]
        assert evaluate(workload, [np.zeros(size, "float32")])[0].tolist() == expected


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: kf.size("n", most=4, usual=5), "least <= usual <= most"),
        (lambda: kf.size("n", most=0), "usual >= 1"),
        (lambda: kf.size("n", most=2.5), "must be an integer"),
        (lambda: range(n), "only known when the kernel runs"),
        (lambda: bool(n < 4), "Python cannot branch"),
        (lambda: kf.placeholder(kf.minimum(n, 4)), "must be an integer or a size"),
        (lambda: kf.placeholder(n - 12), "at least 1"),
        (lambda: kf.placeholder(n * 2**30), "can pass the limit"),
        (lambda: kf.placeholder(n, constant=True), "cannot be constant"),
        (lambda: mean_of_rows(n, kf.size("n", most=3)), "a size named n"),
        (lambda: mean_of_rows(name="m"), "a size named m"),
        (lambda: of_vector(n, lambda x, i: x[i + 1]), r"index 0 is 1 at i0 = 0, n = 1"),
        (lambda: of_vector(n, lambda x, i: x[2 * i]), "outside x"),
        (lambda: of_vector(n, lambda x, i: x[i * i]), "outside x"),
        (lambda: of_vector(12, lambda x, i: x[i]), "outside x"),
    ],
)
def test_refusals(define, message):
    with pytest.raises(kf.DefinitionError, match=message):
        define()


@pytest.mark.parametrize(
    ("shape", "element", "conditional"),
    [
        (n, lambda x, i: x[n - 1 - i], False),
        (n // 2, lambda x, i: x[2 * i + 1], False),
        (((n - 3) // 2 + 1, 3), lambda x, i, r: x[2 * i + r], False),
        (2 * n, lambda x, i: x[i // 2], False),
        (n, lambda x, i: x[0], True),
        (n + 2, lambda x, i: kf.where((i >= 1) & (i <= n), x[i - 1], 0), True),
        (n + m, lambda x, i: kf.where(i < m, 0, x[i - m]), True),
    ],
)
def test_loads_are_proven_in_bounds_at_every_size(shape, element, conditional):
    workload = of_vector(shape, element)
    (load,) = workload.outputs[0].loads
    assert None not in load.forms
    assert (load.conditional, workload.requirements) == (conditional, ())


@pytest.mark.parametrize(
    ("fallback", "expected"),
    [(lambda i: 7, [2, 2, 2]), (lambda i: -1, [0, 0, 0]), (lambda i: 2 * i, [0, 2, 2])],
)
def test_a_gather_stays_clamped_at_a_size_where_its_index_reads_no_data(fallback, expected):
    table, positions = kf.placeholder((3,), name="table"), kf.placeholder((n,), "int32", "positions")
    picked = kf.compute((3,), lambda i: table[kf.if_then_else(i < n, positions[i], fallback(i))], "picked")
    workload, inputs = kf.Workload([table, positions], [picked]), [np.arange(3, dtype="f"), np.zeros(0, "i")]
    assert evaluate(workload.at({"n": 0}), inputs)[0].tolist() == expected
    assert kf.build(kf.Schedule(workload))(*inputs).tolist() == expected


def test_a_load_that_only_some_sizes_allow_becomes_a_requirement():
    last, first_m = of_vector((), lambda x: x[n - 1]), of_vector(m, lambda x, i: x[i])
    assert [last.allows({"n": size}) for size in (0, 1, 12, 13)] == [False, True, True, False]
    assert [first_m.allows({"n": 4, "m": size}) for size in (0, 4, 5)] == [True, True, False]
    with pytest.raises(kf.ArgumentError, match="has no size 'm'"):
        last.allows({"m": 0})
    with pytest.raises(kf.ArgumentError, match="must map names to values"):
        last.at(3)
    with pytest.raises(kf.ArgumentError, match="needs n >= 1"):
        last.at({"n": 0})
    with pytest.raises(kf.ArgumentError, match="needs m <= n"):
        evaluate(first_m, [np.zeros(2, "float32")], {"m": 3})
    at_least_one = kf.size("n", most=9, least=1)
    assert not of_vector((), lambda x: x[0], at_least_one).requirements


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("is_guarded", [False, True])
def test_a_requirement_survives_saving_when_another_use_of_the_load_depends_on_data(order, is_guarded):
    def element(x, i):
        load = x[i + 1]
        plain = kf.where(i < 2, load, 0) if is_guarded else load
        first, second = [kf.where(x[0] > 0, load, 0), plain][::order]
        return first + second

    workload = of_vector(4, element)
    loaded = kf.Workload.from_json(workload.to_json())
    for each in (workload, loaded):
        assert next(size for size in range(13) if each.allows({"n": size})) == (3 if is_guarded else 5)
    assert loaded == workload


def test_proofs_and_lower_bounds_agree_with_trying_every_point():
    draw = random.Random(0)
    size, axes = next(iter(m.form.variables)), [Variable("i", m + 1), Variable("j", m // 2)]
    points = [
        {size: value, axes[0]: i, axes[1]: j}
        for value in range(8)
        for i, j in itertools.product(range(value + 1), range(value // 2))
    ]

    def form():
        plain = Linear.combine(
            [(each.form, draw.randint(-2, 2)) for each in (size, *axes)], draw.randint(-3, 6)
        )
        return draw.choice([plain, plain, plain // 2 + axes[0].form, plain % 3 - axes[1].form])

    proven = 0
    for _ in range(400):
        fact, need = form(), form()
        assert all(lower_bound(need).evaluate(point) <= need.evaluate(point) for point in points)
        if implies([fact], need):
            proven += need.low < 0
            assert all(need.evaluate(point) >= 0 for point in points if fact.evaluate(point) >= 0)
    assert proven > 40


def test_the_hash_covers_capacity_and_usual_size_but_no_names():
    renamed = mean_of_rows(kf.size("z", most=12, usual=5), kf.size(most=7, usual=3))
    others = [
        (kf.size("n", most=13, usual=5), m),
        (kf.size("n", most=12, usual=6), m),
        (m, n),
        (n, n),
        (12, 7),
    ]
    assert renamed == mean_of_rows()
    assert len({mean_of_rows(), *(mean_of_rows(*sizes) for sizes in others)}) == 6


def test_a_workload_with_sizes_is_saved_and_loaded():
    workload = mean_of_rows((n + 1) * m, (m - 1) // 2 + n)
    loaded = kf.Workload.from_json(workload.to_json())
    assert loaded == workload
    assert loaded.sizes == workload.sizes
    assert loaded.inputs[0].shape == workload.inputs[0].shape
    assert [json.loads(each.to_json())["version"] for each in (workload, workload.at({}))] == [2, 1]


def test_a_saved_workload_keeps_its_hash():
    """Databases find their records by it."""
    loaded = kf.Workload.from_json((Path(__file__).parents[2] / "fixtures" / "workload-v2.json").read_text())
    assert loaded == appending()
    assert loaded.structural_hash == "accedae17cfbd84f92e85d54c2c2f39d6e454e89fc3675e5549e10abfad1ffbc"


def test_fixing_the_sizes_gives_the_workload_that_numbers_would():
    assert mean_of_rows().at({"n": 9}) == mean_of_rows(9, 3)
    assert mean_of_rows().operations == mean_of_rows(5, 3).operations
    other = kf.size("n", most=12, usual=1)
    assert mean_of_rows().at({"n": other, "m": m}) == mean_of_rows(other, m)
    with pytest.raises(kf.ScheduleError, match="has no elements"):
        kf.lower(mean_of_rows().at({"n": 0}))
    with pytest.raises(kf.ArgumentError, match="has no size 'rows'"):
        mean_of_rows().at({"rows": 1})


@pytest.mark.parametrize("shape", [(0, 3), (4, 0), (1, 1), (12, 7)])
def test_the_reference_reads_sizes_from_its_inputs(shape):
    x, k, r = kf.placeholder((n, m), name="x"), kf.reduce_axis(m), kf.reduce_axis(n)
    flat = kf.compute(n * m, lambda i: x[i // m, i % m], "flat")
    total = kf.compute(n, lambda i: kf.sum(x[i, k], k, init=1.0), "total")
    best = kf.compute((), lambda: kf.argmax(x[r, k], [r, k]), "best")
    data = np.random.default_rng(0).random(shape, "float32")
    results = evaluate(kf.Workload([x], [flat, total, best]), [data])
    np.testing.assert_array_equal(results[0], data.ravel())
    np.testing.assert_allclose(results[1], 1 + data.sum(1), 1e-6)
    assert not data.size or results[2] == data.argmax()
