import json
from pathlib import Path

import kernelfarm as kf
import pytest
from kernelfarm.tuner.search import Search, first_choice
from kernelfarm.tuner.search.points import Points
from kernelfarm.tuner.spaces import Declarations

AVX2, SM_90 = kf.Target.parse("x86-64-avx2"), kf.Target.parse("cuda -arch=sm_90")
WORKLOADS = {
    "conv2d": kf.ops.conv2d(1, 16, 14, 14, 32),
    "reduce": kf.ops.reduce((1 << 20,)),
    "transpose": kf.ops.transpose((600, 500)),
    "softmax": kf.ops.softmax(64, 256),
    "matmul": kf.ops.matmul(64, 64, 1024, dtype="float16"),
}
# Random points of the first release's spaces, on two threads.
RELEASED = json.loads((Path(__file__).parents[2] / "fixtures" / "decisions.json").read_text())


def as_tuples(value):
    return tuple(map(as_tuples, value)) if isinstance(value, list) else value


@pytest.mark.parametrize("case", RELEASED, ids=lambda case: f"{case['operator']} on {case['target']}")
def test_stored_decisions_keep_their_names_and_options(case):
    decisions = {name: as_tuples(value) for name, value in case["decisions"].items()}
    points = Points(WORKLOADS[case["operator"]], None, kf.Target.parse(case["target"]), 2)
    assert points.at(decisions).decisions == decisions


@pytest.mark.parametrize(
    ("operator", "target", "major"),
    [("matmul", AVX2, "2.axes"), ("matmul", SM_90, "2.mma"), ("transpose", SM_90, "1.staged")],
)
def test_the_rules_declare_their_major_decisions(operator, target, major):
    points = Points(WORKLOADS[operator], None, target, 1)
    points.at({})
    assert points.major == {major}


def test_each_option_of_a_major_decision_is_among_the_first_trials():
    def space(s):
        for name in ("first", "style", "last"):
            s.annotate("C", name, s.sample_choice(list("abcd"), name=name))
        return Declarations(major={"style"})

    proposed = Search(kf.ops.matmul(4, 4, 4), AVX2, threads=1, space=space).propose(4)
    assert [each.trace.decisions for each in proposed] == [
        {"first": "a", "style": style, "last": "a"} for style in "abcd"
    ]


@pytest.mark.parametrize("target", [AVX2, SM_90], ids=["cpu", "gpu"])
def test_a_table_of_indices_is_prepared_once_if_it_is_reused_and_otherwise_inlined(target):
    def first_choice_for(rows):
        x = kf.placeholder((rows, 4096))
        table = kf.compute(4096, lambda j: kf.exp(kf.cast(j, "float32") / 4096), name="table")
        workload = kf.Workload([x], [kf.compute(x.shape, lambda i, j: x[i, j] * table[j])])
        return first_choice(workload, target, 1)

    assert first_choice_for(1).stage("table").location == "inlined"
    reused = first_choice_for(1024)
    assert reused.trace.decisions["1.at"] == "root"
    assert "prepared once" in str(reused)
