import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.compiler.language.expression import nodes
from kernelfarm.compiler.language.softmax_exp import NonPositiveExp
from support.element_cases import assert_close

A, B = kf.placeholder((4, 6), name="A"), kf.placeholder((4, 6), name="B")
K, SHORT = kf.reduce_axis(6), kf.reduce_axis((1, 6))


def is_marked(tensor):
    return any(isinstance(node, NonPositiveExp) for node in nodes(*tensor.expressions))


@pytest.mark.parametrize(
    ("peak", "argument", "expected"),
    [
        (lambda i: kf.max(A[i, K], K), lambda p, i, j: A[i, j] - p[i], True),
        (lambda i: kf.max(A[i, K] * 2, K, init=0), lambda p, i, j: A[3 - i, j // 2] * 2 - p[3 - i], True),
        (lambda i: kf.max(A[i, SHORT], SHORT), lambda p, i, j: A[i, j % 5 + 1] - p[i], True),
        (lambda i: kf.max(A[i, SHORT], SHORT), lambda p, i, j: A[i, j] - p[i], False),
        (lambda i: kf.max(A[i, K // 2], K), lambda p, i, j: A[i, j] - p[i], False),
        (lambda i: kf.min(A[i, K], K), lambda p, i, j: A[i, j] - p[i], False),
        (lambda i: kf.max(A[i, K], K), lambda p, i, j: B[i, j] - p[i], False),
        (lambda i: kf.max(A[i, K], K), lambda p, i, j: A[i, j] - p[3 - i], False),
        (lambda i: kf.max(A[i, K], K), lambda p, i, j: A[i, j] - p[i * i % 4], False),
        (lambda i: kf.max(A[i, K], K), lambda p, i, j: p[i] - A[i, j], False),
        (lambda i: kf.max(A[i, K] * 2, K), lambda p, i, j: A[i, j] * 3 - p[i], False),
        (lambda i: kf.max(A[i, K] + K, K), lambda p, i, j: A[i, j] + (5 - j) - p[i], False),
    ],
)
def test_only_a_term_less_its_own_maximum_is_marked(peak, argument, expected):
    peaks = kf.compute(4, peak)
    assert is_marked(kf.compute((4, 6), lambda i, j: kf.exp(argument(peaks, i, j)))) == expected


@pytest.mark.parametrize("workload", [kf.ops.softmax(3, 9, dtype="float16"), kf.ops.attention(causal=True)])
def test_the_mark_survives_saving_and_scheduling(workload):
    loaded = kf.Workload.from_json(workload.to_json())
    schedule = kf.Schedule(loaded)
    (powers,) = filter(is_marked, loaded.tensors)
    schedule.compute_inline(powers)
    assert "decaying_exp" in kf.build(schedule).source()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_it_changes_no_bit(dtype):
    edges = [0, -np.inf, np.finfo(dtype).min, -1e-30]
    values = np.concatenate([edges, np.linspace(-800, 0, 10**5), np.arange(-2200, 0) * np.log(2) / 2])
    data, k = kf.placeholder(len(values), dtype), kf.reduce_axis(len(values))
    peak = kf.compute((), lambda: kf.max(data[k], k))
    marked = kf.compute(data.shape, lambda i: kf.exp(data[i] - peak[()]))
    plain = kf.compute(data.shape, lambda i: kf.exp(data[i]))
    assert is_marked(marked) and not is_marked(plain)
    module = kf.build(kf.Workload([data], [marked, plain]))
    assert_close(*module(values.astype(dtype)), None)
    values[-1] = np.nan
    assert np.isnan(module(values.astype(dtype))[0]).all()
