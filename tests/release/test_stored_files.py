"""What a release stores opens whole today, and the commands that read it answer in the same shape."""

import json
import pickle
import shutil

import kernelfarm as kf
import numpy as np
import pytest
from catalogue import CALLS, operator_of, workload_of
from pickles import inputs_for, observe, restricted
from read_files import read

MATMUL = ["matmul", "m=16", "n=24", "k=8"]
FORMATS = [
    "database",
    "exported records",
    "CPU module",
    "CUDA module",
    "simulated module",
    "workload",
    "trace",
]


@pytest.fixture(scope="module")
def tuned_calls(release):
    corrected = [call for call in CALLS if operator_of(call) in release["corrected"]]
    return ["matmul(16, 24, 8)", "softmax(8, 64)", *corrected]


@pytest.fixture(scope="module")
def stored(released, tuned_calls, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    released.run("write_files.py", folder, *tuned_calls)
    return folder


@pytest.fixture
def copy(stored, tmp_path):
    """Opening a file may migrate it, so each reader gets a copy of its own."""
    return lambda name: shutil.copytree(stored, tmp_path / name)


@pytest.fixture(scope="module")
def readings(released, stored, tmp_path_factory):
    folder = shutil.copytree(stored, tmp_path_factory.mktemp("read") / "copy")
    return released.run("read_files.py", stored), observe(read(folder))


@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_gives_what_it_gave_the_release(readings, kind):
    old, new = (each[kind] for each in readings)
    assert old
    assert restricted(new, old) == old


def test_records_are_found_by_the_operators_of_today(copy, tuned_calls):
    database = kf.Database(copy("today") / "tuned.db")
    assert [call for call in tuned_calls if database.best(workload_of(call)) is None] == []


def test_pickles_open_whole(released, tmp_path):
    released.run("pickles.py", tmp_path / "pickles")
    opened = {}
    for name, (data, seen) in pickle.loads((tmp_path / "pickles").read_bytes()).items():
        opened[name], expected = pickle.loads(data), json.loads(seen)
        assert restricted(observe(opened[name]), expected) == expected, name
    if opened["module"].target.triple == kf.Target.parse("native").triple:
        [data, _] = inputs_for(opened["workload"].inputs)
        expected = kf.build(opened["workload"])(data, np.arange(8, dtype=np.float32))
        np.testing.assert_allclose(opened["bound module"](data), expected, rtol=1e-5)


def fields(value, path=""):
    """The path and the type of everything in a JSON value. A null says nothing of its field's type."""
    found = {path}
    if isinstance(value, dict):
        return found.union(*(fields(each, f"{path}.{key}") for key, each in value.items()))
    if isinstance(value, list):
        return found.union(*(fields(each, f"{path}[]") for each in value))
    return (
        found
        if value is None
        else found | {f"{path}: {'number' if type(value) in (int, float) else type(value)}"}
    )


@pytest.mark.parametrize(
    "command",
    [
        ["build", *MATMUL, "--db", "tuned.db", "-o", "built.kfm"],
        ["show", *MATMUL, "--db", "tuned.db", "--as", "trace"],
        ["run", "cpu.kfm", "--kernel", "matmul"],
        ["report", "--db", "tuned.db", "-o", "report.html"],
        ["targets"],
    ],
    ids=lambda command: command[0],
)
def test_a_command_keeps_its_json_fields(released, today, copy, command):
    old = json.loads(released.kernelfarm(*command, "--json", folder=copy("released")))
    new = json.loads(today.kernelfarm(*command, "--json", folder=copy("today")))
    assert fields(old) - fields(new) == set()


def test_tuning_resumes_from_a_released_database_and_keeps_its_json_fields(released, today, copy):
    command = ["tune", *MATMUL, "--db", "tuned.db", "--threads", "1", "--trials", "2", "--json"]
    old = json.loads(released.kernelfarm(*command, folder=copy("released")))
    new = json.loads(today.kernelfarm(*command, folder=copy("today")))
    assert new["results"][0]["resumed"] == old["results"][0]["resumed"] > 0
    # The keys of these two are data: the causes that came up, and the names of devices.
    counts = {"failures": {}, "devices": {}}
    assert fields(old | counts) - fields(new) == set()
