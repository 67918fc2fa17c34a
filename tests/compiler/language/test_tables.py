import math
import re

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.compiler.reference import evaluate
from kernelfarm.runtime.dtypes import DType
from support.gpu_schedules import SM_90

MATRIX = [[1, 0, -1], [0.5, 1, 0.25]]


def transform(matrix=MATRIX):
    x, table, k = kf.placeholder((3, 40), name="x"), kf.table(matrix, name="G"), kf.reduce_axis(3)
    y = kf.compute((2, 40), lambda i, j: kf.sum(kf.where(table[i, k] == 0, 0, table[i, k] * x[k, j]), k), "y")
    return kf.Workload([x], [y])


def codebook(values):
    codes, table = kf.placeholder(70, "int8", "codes"), kf.table(values)
    return kf.Workload([codes], [kf.compute(70, lambda i: table[codes[i]], "y")])


@pytest.mark.parametrize("unrolled", [False, True])
def test_a_table_folds_where_its_index_is_unrolled(unrolled):
    s = kf.Schedule(transform())
    i, j, k = s.loops("y")
    s.reorder(j, i, k)
    for loop in (i, k) * unrolled:
        s.unroll(loop)
    module, x = kf.build(s, "llvm -mtriple=aarch64-linux-gnu"), np.arange(120, dtype="float32").reshape(3, 40)
    assert ("kf.table" in module.source("ll")) != unrolled
    if unrolled:
        assert len(re.findall(r"\bf(?:mul|madd)\b", module.source("asm"))) == 2
    assert (kf.build(s)(x) == np.array(MATRIX) @ x).all()


@pytest.mark.parametrize("dtype", DType)
@pytest.mark.parametrize("length", [3, 40])
def test_an_index_from_data_is_clamped(dtype, length):
    values = (np.arange(length) * 5 % 7).astype(dtype.numpy)
    workload, codes = codebook(values), np.arange(-10, 60, dtype=np.int8)
    expected = values[codes.clip(0, length - 1)]
    assert (evaluate(workload, [codes])[0] == expected).all()
    assert (kf.compile(workload)(codes) == expected).all()
    assert kf.Workload.from_json(workload.to_json()) == workload


def test_tables_on_a_gpu():
    x, codes = np.arange(120, dtype="float32").reshape(3, 40), np.arange(-10, 60, dtype=np.int8)
    for workload, given in ((transform(), x), (codebook([2.5, -1, 7]), codes)):
        assert kf.compile(workload, SM_90).kernels[0].launches
        assert (kf.compile(workload, SM_90, simulate=True)(given) == evaluate(workload, [given])[0]).all()


def test_the_hash_covers_the_values_and_not_the_name():
    assert len({codebook(values) for values in ([0.0, 1], [-0.0, 1], [0, 1], [math.nan, 1], [0.0, 1])}) == 4
    odd = codebook(np.array([-math.nan, math.inf, -0.0], "float16"))
    assert kf.Workload.from_json(odd.to_json()) == odd


def test_two_tables_in_a_model_stay_apart():
    x, first, second = kf.placeholder(3, name="x"), kf.table([1.0, 2, 3]), kf.table([4.0, 5, 6])
    scaled = kf.compute(3, lambda i: x[i] * first[i])
    y = kf.nn.add(kf.compute(3, lambda i: scaled[i] + second[i]), first)
    assert kf.compile(kf.Model([x], [y]))(np.ones(3, "float32")).tolist() == [6, 9, 12]


def test_the_checker_passes_right_code_with_a_table():
    result = kf.tune(transform(), trials=2)
    assert math.isfinite(result.best_seconds)


def test_dtypes_and_constant_indices():
    dtypes = [kf.table(each).dtype for each in ([1], [1, 2.0], [True], [2**40], [2**63], np.ones(1))]
    assert dtypes == ["int32", "float32", "bool", "int64", "uint64", "float64"]
    assert float(kf.table(MATRIX)[1, 2]) == 0.25


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: kf.table([[1, 2], [3]]), "box of numbers"),
        (lambda: kf.table(["1"]), "box of numbers"),
        (lambda: kf.table([]), "at least 1"),
        (lambda: kf.table(3), "needs a dimension"),
        (lambda: kf.table(np.zeros(5000)), "at most 4096"),
        (lambda: kf.table([300], "uint8"), "300, which is not in uint8"),
        (lambda: kf.table([math.nan], "int8"), "not in int8"),
        (lambda: kf.compute(4, lambda i: kf.table([1, 2, 3], name="t")[i]), r"reads t\[i\] outside t"),
        (lambda: kf.compute(4, lambda i: kf.table([1, 2, 3], name="t")[-1]), "outside t"),
    ],
)
def test_refusals(define, message):
    with pytest.raises(kf.DefinitionError, match=message):
        define()
