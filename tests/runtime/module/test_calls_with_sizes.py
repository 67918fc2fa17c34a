"""One module serves every size: what a call reads from its arrays, refuses, and leaves in place."""

import pickle
import threading
import tracemalloc
from pathlib import Path

import kernelfarm as kf
import numpy as np
import pytest
import torch
from support.small_sized import appending, integers, layer, shifted_range, stepping


@pytest.fixture(scope="module")
def dense():
    return kf.build(layer())


def test_one_module_serves_sizes_in_any_order_and_survives_a_file(dense, tmp_path):
    dense.save(tmp_path / "layer.kfm")
    weight = integers(8, 24)
    for module in (dense, kf.load(tmp_path / "layer.kfm"), pickle.loads(pickle.dumps(dense))):
        # The third call of a size is checked in native code, which must then decline the next size.
        for batch, rows in [(2, 5)] * 4 + [(5, 2), (0, 3), (3, 0), (6, 40), (1, 1), (2, 5)]:
            x = integers(batch, rows, 8)
            np.testing.assert_array_equal(module(x, weight), x @ weight, strict=True)
    assert "x: float32[batch, rows, 8]" in repr(dense)


def test_a_stored_module_with_sizes_and_an_update_still_loads():
    stored = kf.load(Path(__file__).parents[2] / "fixtures" / "sized-module-v2.kfm")
    assert [(size.name, size.most) for size in stored.kernels[0].sizes] == [("past", 28), ("count", 4)]
    if kf.Target.parse("native").triple == stored.target.triple:
        rows = integers(3, 5, 16)
        np.testing.assert_array_equal(stored(rows[:, :3], rows[:, 3:])[0], rows)


def test_threads_may_call_with_different_sizes_at_once(dense):
    weight, wrong = integers(8, 24), []
    bound = dense.bind(w=weight)

    def call(rows):
        x = integers(2, rows, 8)
        wrong.extend(rows for _ in range(300) if not np.array_equal(bound(x), x @ weight))

    threads = [threading.Thread(target=call, args=(rows,)) for rows in (3, 7, 11)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


@pytest.mark.parametrize(
    ("x", "out", "message"),
    [
        ((7, 3, 8), None, "dimension 0 of input x gives batch = 7, which is past its capacity of 6"),
        ((2, 41, 8), None, "dimension 1 of input x gives rows = 41, which is past its capacity of 40"),
        ((2, 3), None, r"input x of layer must have shape \[batch, rows, 8\], not \[2, 3\]"),
        ((2, 3, 9), None, r"input x of layer must have shape \(2, 3, 8\), not \(2, 3, 9\)"),
        ((2, 3, 8), (2, 4, 24), "input x gives rows = 3, but dimension 1 of output y is 4"),
    ],
)
def test_wrong_shapes_are_refused_by_name(dense, x, out, message):
    with pytest.raises(kf.ArgumentError, match=message):
        dense(integers(*x), integers(8, 24), out=out and integers(*out))


def test_two_inputs_that_disagree_are_both_named():
    n = kf.size("n", most=9)
    a, b = kf.placeholder(n, name="a"), kf.placeholder(2 * n + 1, name="b")
    module = kf.build(kf.Workload([b, a], [kf.compute((), lambda: a[n - 1] + b[2 * n])], "ends"))
    assert module(np.arange(7, dtype="float32"), np.arange(3, dtype="float32")) == 8
    with pytest.raises(
        kf.ArgumentError, match=r"input a gives n = 3, but .* input b is 9, and not 2 \* n \+ 1 = 7"
    ):
        module(integers(9), integers(3))
    with pytest.raises(kf.ArgumentError, match="ends needs n >= 1, but dimension 0 of input a gives n = 0"):
        module(integers(1), integers(0))


def test_a_size_that_no_input_gives_is_passed_by_name_or_read_from_out():
    module = kf.build(shifted_range())
    for _ in range(3):
        assert module(count=3, offset=5).tolist() == [5, 6, 7]
    assert module(offset=np.int64(1), out=np.empty(2, "int32")).tolist() == [1, 2]
    for sizes, message in [
        ({}, "no array's shape gives size count, offset"),
        ({"count": 3}, "no array's shape gives size offset"),
        ({"count": 3, "offset": 5.0}, "must be a whole number"),
        ({"count": -1, "offset": 5}, "count=-1 gives count = -1, which is below its least"),
        ({"count": 3, "ofset": 5}, "offset"),
    ]:
        with pytest.raises(kf.ArgumentError, match=message):
            module(**sizes)


def peak_bytes(call):
    call()
    tracemalloc.start()
    call()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def test_prefix_views_are_used_in_place_and_other_layouts_are_copied(dense):
    weight, source = integers(8, 24), np.full((9, 50, 8), np.nan, "float32")
    source[:6, :39] = integers(6, 39, 8)
    x, target = source[:6, :39], np.full((6, 45, 24), -1, "float32")
    assert peak_bytes(lambda: dense(x, weight, out=target[:, :39])) < x.nbytes / 2
    np.testing.assert_array_equal(target[:, :39], x @ weight)
    assert (target[:, 39:] == -1).all()
    for other in (
        x[::2],
        x[:, ::2],
        x[::-1],
        x[:, 1:2],
        x[1:2],
        x[:, :6].transpose(1, 0, 2),
        torch.from_numpy(x),
    ):
        np.testing.assert_array_equal(dense(other, weight), np.asarray(other) @ weight)


def test_a_repeated_view_does_not_make_another_layout_pass_for_it(dense):
    weight, wide, wider = integers(8, 24), integers(3, 9, 8), integers(3, 11, 8)
    for x in (
        [wide[:, :4]] * 4 + [wider[:, :4]] * 4 + [wide[:, :4].copy()] * 4 + [wide[:, 1:5], wide[:, :8:2]]
    ):
        np.testing.assert_array_equal(dense(x, weight), x @ weight)


def test_timing_and_profiles_follow_the_size(dense):
    x, weight = integers(6, 40, 8)[:2, :5], integers(8, 24)
    assert dense.time(x, weight, seconds=0.01, flush=True).median > 0
    assert dense.profile(x, weight, seconds=0).steps[0].operations == 2 * x.size * 24


def test_a_bound_input_fixes_its_sizes(dense):
    x, weight = integers(2, 3, 8), integers(8, 24)
    np.testing.assert_array_equal(dense.bind(x=x)(weight), x @ weight)
    with pytest.raises(kf.ArgumentError, match=r"at most \[6, 40, 8\], not \[7, 3, 8\]"):
        dense.bind(x=integers(7, 3, 8))


def test_a_cache_is_appended_to_where_it_lies():
    module, rows = kf.build(appending()), integers(3, 30, 16)
    cache, past = np.full((3, 32, 16), np.nan, "float32"), 0
    for count in (0, 4, 1, 1, 4):
        _, total = module(
            cache[:, :past],
            rows[:, past : past + count],
            out=(cache[:, : past + count], np.empty(3, "float32")),
        )
        past += count
        np.testing.assert_array_equal(total, rows[:, :past].sum((1, 2)))
    np.testing.assert_array_equal(cache[:, :past], rows[:, :past])
    assert np.isnan(cache[:, past:]).all()
    # With nowhere to grow, the result is a new array.
    longer, _ = module(rows[:, :2].copy(), rows[:, 2:5])
    np.testing.assert_array_equal(longer, rows[:, :5])


def test_an_update_of_the_same_shape_overwrites_its_input_unless_out_is_given():
    module, state, matrix = kf.build(stepping()), integers(5), integers(5, 5)
    first, before = state @ matrix, state.copy()
    np.testing.assert_array_equal(module(state, matrix, out=np.empty(5, "float32")), first)
    module.time(state, matrix, seconds=0)
    np.testing.assert_array_equal(state, before)
    strided = np.repeat(state, 2)[::2]
    for array in (state, strided):
        for _ in range(3):
            assert module(array, matrix) is array
        np.testing.assert_array_equal(array, first @ matrix @ matrix)
    before.flags.writeable = False
    with pytest.raises(
        kf.ArgumentError, match="updates input state in place, so that must be a writable array"
    ):
        module(before, matrix)
    with pytest.raises(kf.ArgumentError, match="cannot be bound"):
        module.bind(state=state)
