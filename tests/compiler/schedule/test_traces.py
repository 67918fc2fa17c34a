import json
import pickle
import re
from pathlib import Path

import kernelfarm as kf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kernelfarm.compiler.schedule.instruction import KINDS
from support.schedule_cases import SCHEDULES, assert_right, blur, packed_matmul, sliding_blur

FIXTURES = Path(__file__).parents[2] / "fixtures"


def flattened_convolution():
    s = kf.Schedule(kf.ops.conv2d(1, 5, 4, 4, 3, dtype="float16"))
    s.flatten_product(s.loops("output_wide")[4], (4, 8, 16))
    return s


REPLAYED = [*SCHEDULES, flattened_convolution]


@pytest.mark.parametrize("make", REPLAYED)
def test_a_trace_replays_from_json_python_and_pickle(make):
    s = make()
    loaded = kf.Trace.from_json(s.trace.to_json())
    assert loaded == s.trace and str(loaded) == str(s.trace)
    typed = kf.Schedule(s.workload)
    exec(str(loaded), {"s": typed})
    for again in (loaded.apply(s.workload), typed, pickle.loads(pickle.dumps(s))):
        assert again.trace == s.trace
        assert str(kf.lower(again)) == str(kf.lower(s))


def test_those_traces_use_every_primitive_for_cpus():
    built_in = {name for name, kind in KINDS.items() if kind.apply.__module__.startswith("kernelfarm")}
    # The random kernels replay those for GPUs, for ordered stages and for joint reductions.
    # keep_for has tests of its own.
    others = {
        name
        for name in built_in
        if KINDS[name].apply.__module__.endswith(("binding", "ordering", "joining", "blocking", "ranging"))
    }
    assert {step.kind for make in REPLAYED for step in make().trace.steps} == built_in - others


def test_traces_of_version_1_still_replay():
    saved = json.loads((FIXTURES / "traces-v1.json").read_text())
    for make in SCHEDULES:
        assert_right(kf.Trace.from_json(json.dumps(saved[make.__name__])).apply(make().workload))


def test_a_trace_replays_on_a_renamed_workload():
    s = sliding_blur()
    again = kf.Trace.from_json(s.trace.to_json()).apply(blur(names=("blurred", "image", "across")))
    assert again.trace == s.trace
    assert again.stage("image").location.name == "y_outer"
    assert_right(again)


def test_unused_pure_steps_are_dropped_and_decisions_are_kept():
    s = kf.Schedule(blur())
    s.loops("across")
    s.sample_choice([1, 2], name="unused", decision=2)
    s.unroll(s.stages[2].loops[1])
    assert str(s.trace).splitlines() == [
        's.sample_choice([1, 2], name="unused", decision=2)',
        'y, x = s.loops("blurred")',
        "s.unroll(x)",
    ]
    assert s.trace.decisions == {"unused": 2}


def test_sampling_follows_the_seed_and_offers_only_what_is_legal():
    def sample(seed):
        s = kf.Schedule(blur(12, 30), seed=seed)
        sizes = s.sample_tile_sizes(s.loops("blurred")[1], 3, max_innermost=6)
        s.vectorize(s.split(s.loops("blurred")[1], sizes[2])[1])
        place = s.sample_compute_location("across")
        s.compute_at("across", place)
        return sizes, getattr(place, "name", place)

    drawn = [sample(seed) for seed in range(60)]
    assert drawn == [sample(seed) for seed in range(60)]
    assert all(a * b * c == 30 and c <= 6 for (a, b, c), _ in drawn)
    assert {place for _, place in drawn} == {"root", "inlined", "y", "x_outer"}


def test_a_trace_that_does_not_fit_names_its_step():
    with pytest.raises(kf.ScheduleError, match=r"step \d+ of the trace \(\w+\) does not fit"):
        packed_matmul().trace.apply(blur())


@pytest.mark.parametrize("save", [lambda text: "\ufeff" + text, lambda text: text.encode("utf-16")])
def test_a_trace_loads_as_an_editor_may_have_saved_it(save):
    trace = packed_matmul().trace
    text = json.dumps(json.loads(trace.to_json()), indent=2).replace("\n", "\r\n")
    assert kf.Trace.from_json(save(text)) == trace


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("saved.json", "not JSON. For a file, pass its contents"),
        (Path("saved.json"), "loaded from JSON text"),
        ('{"format"', "damaged"),
        ("[" * 100_000, "damaged"),
        (" " * (17 << 20), "past the limit"),
        (blur().to_json(), "not a kernelfarm trace"),
        ('{"format": "kernelfarm trace", "version": 99}', "version 99"),
        (
            '{"format": "kernelfarm trace", "version": 1, "steps": [["os.system", {}, null]]}',
            "not registered",
        ),
    ],
    ids=["name", "path", "cut", "deep", "large", "workload", "newer", "foreign"],
)
def test_what_is_not_a_trace_is_refused(text, message):
    with pytest.raises(kf.Error, match=message):
        kf.Trace.from_json(text)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (["split", {"SUM": 4}, None], "in step 1, split: it has no argument 'SUM'"),
        (["unroll", {"loop": {"result": [7, 0]}}, None], "in step 1, unroll: .* refers to nothing"),
        (["unroll", {}, None], "in step 1, unroll: missing a required argument: 'loop'"),
        ("SUM", "step 1 is not an instruction"),
    ],
)
def test_a_damaged_step_is_named(step, message):
    with pytest.raises(kf.ArgumentError, match=message):
        kf.Trace.from_json(json.dumps({"format": "kernelfarm trace", "version": 1, "steps": [step]}))


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


JUNK = st.sampled_from(
    [None, True, -1, 0, 1, 3, 2**70, 1.5, "", "C", [], [[]], [0, 1], {}, {"result": [0, 0]}]
)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_a_damaged_trace_is_refused_or_still_lowers(data):
    s = data.draw(st.sampled_from(SCHEDULES))()
    document = parent = json.loads(s.trace.to_json())
    *path, last = data.draw(st.sampled_from(list(places(document))[1:]))
    for key in path:
        parent = parent[key]
    parent[last] = data.draw(JUNK)
    try:
        trace = kf.Trace.from_json(json.dumps(document))
        str(trace), trace.decisions
        program = kf.lower(trace.apply(s.workload))
    except kf.Error as error:
        assert str(error) and not re.search("(Key|Index|Type|Value|Attribute)Error", str(error))
    else:
        assert program.body


@pytest.mark.parametrize("dtype", [np.float64, np.dtype("float64")])
def test_numpy_values_are_stored_as_plain_ones(dtype):
    s = kf.Schedule(kf.ops.matmul(4, 4, 4))
    s.set_layout(s.cache_read("B", "C", dtype=dtype), np.argsort([5, 2]))
    assert str(kf.Trace.from_json(s.trace.to_json())).splitlines() == [
        'B_cache = s.cache_read("B", "C", dtype="float64")',
        "s.set_layout(B_cache, [1, 0])",
    ]
