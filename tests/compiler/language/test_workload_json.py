import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import kernelfarm as kf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kernelfarm.compiler import limits
from support.operator_cases import CASES

FIXTURE = Path(__file__).parents[2] / "fixtures" / "workload-v1.json"
# Databases find their records by this, so it may never change.
FIXTURE_HASH = "84284cca12d3d7ec130f6cef66be695c54413dc38a2babcc9cf23550d7e7c901"


def every_kind_of_node(prefix="", scale=0.1):
    table = kf.placeholder((5, 4), "float16", prefix + "table", constant=True)
    rows = kf.placeholder(3, "uint8", prefix + "rows")
    k = kf.reduce_axis((1, 7), prefix + "k")
    picked = kf.compute(
        (3, 7),
        lambda i, j: kf.if_then_else(
            j >= 3, kf.cast(table[rows[i], j - 3], "float32"), -kf.infinity("float32")
        ),
        prefix + "picked",
    )
    total = kf.compute(
        6,
        lambda i: kf.sum(kf.exp(picked[(i + k) // 2 % 3, k] * scale), k, init=kf.reinterpret(i, "float32")),
        prefix + "total",
    )
    best = kf.compute(3, lambda i: kf.argmax(picked[i, k], k), prefix + "best")
    return kf.Workload([table, rows], [total, best], prefix + "sample")


def test_the_first_version_still_loads_with_its_hash():
    loaded = kf.Workload.from_json(FIXTURE.read_text())
    assert loaded.structural_hash == every_kind_of_node().structural_hash == FIXTURE_HASH
    inputs = np.arange(20, dtype=np.float16).reshape(5, 4) % 7, np.array([0, 1, 200], np.uint8)
    assert kf.build(loaded)(*inputs)[1].tolist() == [6, 5, 6]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_operators_round_trip(case):
    workload = case.workload()
    assert kf.Workload.from_json(workload.to_json()).to_json() == workload.to_json()


def test_a_workload_pickles():
    assert pickle.loads(pickle.dumps(every_kind_of_node())) == every_kind_of_node()


def test_the_hash_ignores_names_and_nothing_else():
    assert every_kind_of_node("other ") == every_kind_of_node() != every_kind_of_node(scale=0.2)
    assert len({case.workload() for case in CASES}) == len(CASES)


def test_the_family_hash_ignores_sizes_too():
    assert kf.ops.matmul(8).family_hash == kf.ops.matmul(9).family_hash != kf.ops.softmax().family_hash


@pytest.mark.parametrize("hash_seed", ["1", "2"])
def test_the_hash_is_the_same_in_another_process(hash_seed):
    script = "import kernelfarm as kf; print(kf.ops.conv2d(groups=2).structural_hash)"
    environment = os.environ | {"PYTHONHASHSEED": hash_seed}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.strip() == kf.ops.conv2d(groups=2).structural_hash


def test_text_as_an_editor_saves_it():
    text = "\ufeff" + json.dumps(json.loads(FIXTURE.read_text()), indent=2).replace("\n", "\r\n")
    assert kf.Workload.from_json(text) == kf.Workload.from_json(text.encode()) == every_kind_of_node()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("saved.json", "not JSON. For a file, pass its contents"),
        (Path("saved.json"), "loaded from JSON text"),
        ('{"format"', "damaged"),
        ("[" * 10**5, "damaged"),
        (" " * (limits.JSON_BYTES + 1), "past the limit"),
        ('{"format": "kernelfarm trace", "version": 1}', "not a kernelfarm workload"),
        ('{"format": "kernelfarm workload", "version": 3}', "Upgrade"),
    ],
    ids=range(7),
)
def test_other_text_is_refused(text, message):
    with pytest.raises(kf.ArgumentError, match=message):
        kf.Workload.from_json(text)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("sum", "'SUM' is not a kind of reduction"),
        ("multiply", "not an operation"),
        ("names", "'names' is missing"),
    ],
)
def test_damage_is_named_in_plain_words(word, message):
    with pytest.raises(kf.ArgumentError, match=message):
        kf.Workload.from_json(kf.ops.matmul(2, 2, 2).to_json().replace(f'"{word}"', f'"{word.upper()}"'))


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


WORDS = ["load", "index", "holds", "constant", "add", "select", "cast", "prod", "any", "//", "bool", "int64"]
JUNK = st.recursive(
    st.integers(-1, 8) | st.sampled_from(WORDS) | st.sampled_from([None, True, 0.5, 1e999, 2**70, "", {}]),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=3,
)


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(st.randoms(use_true_random=True), st.lists(JUNK, min_size=1, max_size=2))
def test_a_damaged_document_is_refused_or_is_a_sound_workload(random, replacements):
    document = json.loads(FIXTURE.read_text())
    for junk in replacements:
        container, key = random.choice(list(places(document)))
        container[key] = json.loads(json.dumps(junk))
        if random.random() < 0.1:
            del container[key]
    try:
        workload = kf.Workload.from_json(json.dumps(document))
    except kf.Error:
        return
    assert kf.Workload.from_json(workload.to_json()) == workload
    kf.build(workload)
