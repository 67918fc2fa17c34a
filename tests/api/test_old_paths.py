"""What release 0.1 exported or pickled is still found under the name that it had then."""

import importlib
import json
import pickle
import pkgutil
import subprocess
import sys
from pathlib import Path

import kernelfarm as kf
import pytest
from kernelfarm import rpc
from kernelfarm._moved import MOVED, destinations
from pickles import observe, restricted

PICKLES = pickle.loads((Path(__file__).parents[1] / "fixtures" / "pickles-0.1.pickle").read_bytes())


@pytest.mark.parametrize("old", MOVED)
def test_every_moved_name_leads_to_the_object_of_today(old):
    parent, _, child = f"kernelfarm.{old}".rpartition(".")
    # The import binds this name in the parent, which must not be using it for something else.
    taken = vars(importlib.import_module(parent)).get(child)
    module = importlib.import_module(f"kernelfarm.{old}")
    assert taken is None or taken is module
    for name, (home, new_name) in destinations(module.__name__).items():
        assert getattr(module, name) is getattr(importlib.import_module(home), new_name)
    assert not hasattr(module, "never_there")


def test_old_imports_work_in_a_fresh_process_and_load_nothing_until_used():
    program = """
import sys
import kernelfarm.tuner.report, kernelfarm.runtime.target
assert "numpy" not in sys.modules
from kernelfarm.tuner.search.rules import *
from kernelfarm.runtime.module import Module
assert callable(kernelfarm.tuner.report.render) and callable(CpuSpace) and Module is kernelfarm.Module
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_module_that_never_existed_is_not_found():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("kernelfarm.tuner.report.never_there")


def test_a_backend_is_found_by_its_old_name():
    old = pkgutil.resolve_name("kernelfarm.devices.cpu:CpuBackend")
    assert old is pkgutil.resolve_name(importlib.import_module("kernelfarm.devices").Hardware().backend)


@pytest.mark.parametrize("name", PICKLES)
def test_a_pickle_from_release_0_1_opens_whole(name):
    data, seen = PICKLES[name]
    expected = json.loads(seen)
    assert restricted(observe(pickle.loads(data)), expected) == expected


def test_a_released_failure_of_a_device_opens_as_one():
    expected = rpc.Failure(rpc.Cause.CRASH, "it crashed", "SIGSEGV")
    released = kf.Failure("", "")
    vars(released).update(vars(expected))
    assert pickle.loads(pickle.dumps(released)) == expected
    assert pickle.loads(pickle.dumps(kf.Failure("lost"))) == kf.Failure("lost")


def test_an_unpickled_workload_is_the_one_of_today():
    assert pickle.loads(PICKLES["schedule"][0]).workload == kf.ops.matmul(4, 8, 8)
