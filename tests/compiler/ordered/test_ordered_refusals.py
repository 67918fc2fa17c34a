"""What an ordered stage and its schedule may not be."""

import json

import kernelfarm as kf
import numpy as np
import pytest
from support.manual import run_examples
from support.ordered_cases import CASES

x, rows = kf.placeholder((6, 8), name="x"), kf.placeholder((6,), "int32", name="rows")
u, k = kf.reduce_axis(6, "u"), kf.reduce_axis(8, "k")


def stage(function, shape=(6, 8)):
    return kf.compute(shape, function, "y")


def carry():
    return kf.compute((6, 8), lambda t, h: kf.previous(x[0, h]), "before")


def after(before, function=lambda before, t, h: before[t, h]):
    return stage(lambda t, h: kf.recur(function(before, t, h) + x[t, h], t))


def leaking():
    before = carry()
    return kf.Model([x], [after(before), kf.nn.relu(before)])


def sharing():
    before = carry()
    return kf.Workload([x], [after(before), kf.nn.relu(after(before))])


@pytest.mark.parametrize(
    ("define", "cause"),
    [
        (lambda: stage(lambda i, j: kf.scan(x[i, j], j) + 1), "result of kf.scan"),
        (lambda: stage(lambda i, j: kf.sum(kf.scan(x[i, k], j), k)), "result of kf.scan"),
        (lambda: stage(lambda i, j: kf.scan(x[i, j], j + 1)), "one of its own indices"),
        (lambda: stage(lambda i, j: kf.scan(x[i, j], 1)), "is not one"),
        (lambda: stage(lambda i, j: kf.scan(x[i, j], j, combine="mean")), "combine cannot be"),
        (lambda: stage(lambda i, j: kf.scatter(x[u, j], u, at=rows[u], init=0)), "needs as many integers"),
        (lambda: stage(lambda i, j: kf.scatter(x[i, j], u, at=[rows[u], j], init=0)), "only its init"),
        (lambda: stage(lambda i, j: kf.scatter(x[u, j], u, at=[x[u, 0], j], init=0)), "integers"),
        (lambda: stage(lambda i, j: kf.scatter(x[u, j], u, at=[rows[u], j], init=None)), "needs an init"),
        (lambda: stage(lambda i, j: kf.scatter(x[0, j], i, at=[0, j], init=0)), "kf.scatter cannot run over"),
        (
            lambda: stage(lambda i, j: -kf.scatter(x[u, j], u, at=[rows[u], j], init=0)),
            "result of kf.scatter",
        ),
        (lambda: stage(lambda i, j: x[i, kf.argsort(x[i, k], k, rank=j)]), "result of kf.argsort"),
        (lambda: stage(lambda i, j: kf.argsort(x[i, k], k, rank=j + 1)), "one of its own indices"),
        (lambda: stage(lambda i, j: kf.argsort(x[i, k] * x[i, j], k, rank=j)), "cannot depend on the rank"),
        (lambda: stage(lambda i, j: kf.argsort(x[u, 0], u, rank=j)), "8 ranks of only 6"),
        (lambda: stage(lambda t, h: kf.recur(carry()[t, h], h)), "its first index"),
        (lambda: after(carry(), lambda before, t, h: before[5 - t, h]), "keep to one step"),
        (
            lambda: after(carry(), lambda before, t, h: before[t, h] + carry()[t, h]),
            "one stage of kf.previous",
        ),
        (lambda: after(carry(), lambda before, t, h: kf.nn.cumsum(before, axis=0)[t, h]), "scan the steps"),
        (lambda: after(carry(), lambda before, t, h: kf.nn.sort(before)[0][t, h]), "cannot scatter, sort"),
        (lambda: stage(lambda t, h: kf.recur(carry()[t, h], t), (6, 4)), "must be alike"),
        (leaking, "needed outside of a recurrence"),
        (sharing, "two recurrences"),
        (lambda: kf.nn.top_k(x, 9), "k must be from 1 to 8"),
        (lambda: kf.nn.scatter(x, rows, kf.nn.transpose(x)), "updates must have shape"),
        (lambda: kf.nn.scatter_elements(x, x, x), "integer dtype"),
        (lambda: kf.nn.histogram(x, 4, low=1, high=1), "less than high"),
        (lambda: kf.nn.histogram(x, 4, low=-1e308, high=1e308), "too wide"),
        (lambda: kf.nn.recurrence(3, [x], lambda state: [state]), "step must take t and 1 state"),
        (lambda: kf.nn.lstm(kf.nn.unsqueeze(x, 0), x, x), "recurrent_weight must have shape"),
        (lambda: kf.nn.recurrence(3, [x], lambda t, state: [rows]), "must first return states like"),
    ],
)
def test_a_bad_definition_is_refused(define, cause):
    with pytest.raises(kf.DefinitionError, match=cause):
        define()


def scan():
    return stage(lambda i, j: kf.scan(x[i, j], j))


def scatter():
    return stage(lambda i, j: kf.scatter(x[u, j], u, at=[rows[u], j], init=0))


def sort():
    return stage(lambda i, j: kf.argsort(x[i, k], k, rank=j))


def recurrence():
    return after(carry(), lambda before, t, h: before[t, 7 - h])


@pytest.mark.parametrize(
    ("define", "steps", "cause"),
    [
        (scan, lambda s, i, j: s.parallel(j), "scan_in_blocks"),
        (scan, lambda s, i, j: s.bind(j, "threadIdx.x"), "it is ordered"),
        (scan, lambda s, i, j: s.reorder(*reversed(s.split(j, 4))), "must stay in that order"),
        (scan, lambda s, i, j: s.fuse(i, j), "with a loop that is not"),
        (scan, lambda s, i, j: s.compute_inline("y"), "it is a scan"),
        (scan, lambda s, i, j: s.scan_in_blocks("y", 8), "from 2 to 7"),
        (scan, lambda s, i, j: s.count_ranks("y"), "not a sort"),
        (scatter, lambda s, u, i, j: s.parallel(u), "it is ordered"),
        (scatter, lambda s, u, i, j: s.rfactor(u), "do not combine"),
        (scatter, lambda s, u, i, j: s.accumulate_at(u), "no register tile"),
        (scatter, lambda s, u, i, j: s.prefetch("y", u), "depends on data"),
        (scatter, lambda s, u, i, j: s.compute_at("y", s.loops("copy")[0]), "must stay at the root"),
        (sort, lambda s, i, j, k: s.reorder(j, i), "must be innermost"),
        (sort, lambda s, i, j, k: s.scan_in_blocks("y", 2), "not a scan"),
        (recurrence, lambda s, t, h: s.reorder(h, t), "inside each step"),
        (recurrence, lambda s, t, h: s.bind(h, "blockIdx.x"), "in one block"),
        (recurrence, lambda s, t, h: s.compute_root("before"), "stored in each step"),
        (recurrence, lambda s, t, h: s.compute_at("before", s.split(t, 2)[0]), "computed in each step"),
        (recurrence, lambda s, t, h: s.cache_write("y"), "holds the state"),
        (recurrence, lambda s, t, h: s.double_buffer("before"), "cannot run ahead"),
    ],
)
def test_a_schedule_that_breaks_the_order_is_refused(define, steps, cause):
    schedule = kf.Schedule(kf.Workload([x, rows], [kf.nn.copy(define())]))
    with pytest.raises(kf.ScheduleError, match=cause):
        steps(schedule, *schedule.loops("y"))


@pytest.mark.parametrize("define", [scan, scatter, sort, recurrence])
def test_a_damaged_file_is_refused_or_loads_as_something_that_runs(define):
    saved = json.loads(kf.Workload([x, rows], [define()]).to_json())
    node, refused = saved["tensors"][-1]["body"][-1], 0
    changes = [(0, name) for name in ("recur", "previous", "scatter", "argsort", "running_min", "add")]
    for position, value in changes + [(position, 0) for position in range(2, len(node))]:
        old, node[position] = node[position], value
        try:
            workload = kf.Workload.from_json(json.dumps(saved))
        except kf.Error:
            refused += 1
        else:
            kf.build(workload)(np.ones(x.shape, "float32"), np.arange(6, dtype="int32"))
        node[position] = old
    assert refused >= 4


def test_the_code_of_a_recurrence_does_not_grow_with_its_length():
    def size(length):
        inputs = [kf.placeholder(shape) for shape in ((length, 2, 8), (32, 8), (32, 8))]
        return len(kf.build(kf.Workload(inputs, kf.nn.lstm(*inputs))).code)

    assert size(100_000) < 1.1 * size(100)


def test_a_model_keeps_a_recurrence_and_its_step_in_one_kernel():
    calls = kf.Model(*CASES["gru"].tensors())._partition.calls
    assert sum(any(each.is_ordered for each in call.workload.tensors) for call in calls) == 1


def test_the_examples_in_the_manual_run():
    run_examples("ordered.md")
