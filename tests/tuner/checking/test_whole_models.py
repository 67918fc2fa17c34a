from dataclasses import replace

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.tuner.checking.models import ModelCheck, model_inputs


def check_of(finish, dtype="float32"):
    x, w = kf.placeholder((64, 32), dtype, name="x"), kf.placeholder((16, 32), dtype, name="w")
    weights = {w: np.random.default_rng(0).normal(size=w.shape).astype(dtype)}
    graph = kf.Model([x], [finish(kf.nn.dense(x, w))], weights=weights)._graph
    inputs = model_inputs(graph, {})
    return ModelCheck(graph, inputs), graph.evaluate(inputs)[0]


def requantised(y):
    return kf.compute(y.shape, lambda i, j: kf.nearbyint(y[i, j] * 8) / 8, name="y")


def largest_index(y):
    k = kf.reduce_axis(y.shape[1])
    return kf.compute(y.shape[:1], lambda i: kf.argmax(y[i, k], axis=k), name="label")


@pytest.mark.parametrize(("dtype", "share"), [("float32", 1e-3), ("float16", 0.02)])
def test_one_float_may_be_off_by_a_share_of_the_largest(dtype, share):
    check, right = check_of(kf.nn.relu, dtype)
    near, far = right.copy(), right.copy()
    near[3, 4] += 0.5 * share * right.max()
    far[3, 4] += 2 * share * right.max()
    verdict = check.judge([near])
    assert not verdict.failure and not verdict.unchecked
    assert verdict.error == pytest.approx(share / 2, rel=0.1)
    assert check.judge([far]).failure.cause == "wrong_output"


def test_a_flipped_rounding_is_told_and_a_wrong_output_still_fails():
    check, right = check_of(requantised)
    assert check.judge([right]).unchecked is None
    flipped = right.copy()
    flipped[0, 0] += 1 / 8
    verdict = check.judge([flipped])
    assert not verdict.failure and "y was checked only as a whole" in verdict.unchecked
    assert check.judge([right[:, ::-1].copy()]).failure
    flipped[1, 1] = np.nan
    assert check.judge([flipped]).failure
    assert "y was not checked" in check.as_case()[1]


def test_a_few_indices_may_differ_but_not_most():
    check, right = check_of(largest_index)
    tied = right.copy()
    tied[5] += 1
    assert "1 of the 64 elements of label differ" in check.judge([tied]).unchecked
    assert check.judge([right + 1]).failure


def test_random_inputs_cover_what_they_index_and_satisfy_assertions():
    ids, table = kf.placeholder((200,), "int64", name="ids"), kf.placeholder((50,), name="table")
    rows = kf.compute((200,), lambda i: table[ids[i]], name="rows")
    graph = kf.Model([ids], [rows], weights={table: np.ones(50, np.float32)})._graph
    assert 40 < model_inputs(graph, {})[0].max() < 50

    def asserting(holds):
        k = kf.reduce_axis(200)
        return replace(graph, assertions={kf.compute((), lambda: kf.all(holds(ids[k]), axis=k)): "bad ids"})

    assert model_inputs(asserting(lambda each: each < 5), {})[0].max() < 5
    with pytest.raises(kf.ArgumentError, match="refuses these inputs: bad ids"):
        model_inputs(asserting(lambda each: each < 5), {ids: np.full(200, 7)})
    with pytest.raises(kf.ArgumentError, match=r"refuses random inputs: bad ids\n.*--inputs"):
        model_inputs(asserting(lambda each: each > 60), {})
