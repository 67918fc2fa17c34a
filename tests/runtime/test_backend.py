"""A new kind of target needs its own code and one registration, and nothing else in the runtime."""

import json
import pickle
import subprocess
import sys
from dataclasses import dataclass

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.cli import targets
from kernelfarm.runtime.backend import BACKENDS
from kernelfarm.runtime.dtypes import DType
from kernelfarm.runtime.module.manifest import Kernel, Parameter


@dataclass(frozen=True, kw_only=True)
class AbacusTarget(kf.Target):
    kind: str = "abacus"
    triple: str = "abacus"
    cpu: str = "wood"
    rods: int

    def __post_init__(self):
        object.__setattr__(self, "features", ())


class AbacusKernel:
    """Its code is the name of a NumPy function."""

    def __init__(self, code):
        self.fast_calls = []
        self._function = getattr(np, code.decode())

    def run(self, inputs, outputs, threads):
        self._function(*inputs, *outputs)

    def time(self, inputs, *, threads, flush, seconds):
        return kf.Timing((seconds,), emulated=flush)


class AbacusRuntime:
    target_class = AbacusTarget
    hardware_fields = ("rods",)

    def parse_target(self, options):
        return AbacusTarget(rods=int(options["rods"]))

    def load(self, contents, bound):
        return AbacusKernel(contents.code)

    def source(self, contents, form):
        return f"{form}: {contents.code.decode()}"

    def export(self, contents, path):
        path.write_bytes(contents.code)


def test_a_registered_kind_is_parsed_stored_loaded_called_timed_and_exported(monkeypatch, tmp_path, capsys):
    with pytest.raises(kf.TargetError, match="'abacus' is not a target"):
        kf.Target.parse("abacus -rods=13")
    monkeypatch.setitem(BACKENDS, "abacus", f"{__name__}:AbacusRuntime")

    target = kf.Target.parse("abacus -rods=13")
    a, b, c = (Parameter(name, (3,), DType.INT32) for name in "abc")
    kf.Module(target, (Kernel("f", "f", (a, b), (c,)),), b"subtract", "").save(tmp_path / "f.kfm")
    module = kf.load(tmp_path / "f.kfm")
    assert module.target == AbacusTarget(rods=13)

    x, y = np.array([[5, 7, 9], [1, 2, 3]], "int32")
    assert module(x, y).tolist() == pickle.loads(pickle.dumps(module.bind(b=y)))(x).tolist() == [4, 5, 6]
    with pytest.raises(kf.ArgumentError, match="must have shape"):
        module(x, y[:2])
    assert module.time(x, y, seconds=2, flush=True) == kf.Timing((2,), emulated=True)
    assert module.source("beads") == "beads: subtract"
    module.save(tmp_path / "f.o")
    assert (tmp_path / "f.o").read_bytes() == b"subtract"

    targets.command("abacus -rods=13", as_json=True)
    assert json.loads(capsys.readouterr().out)["targets"][0]["rods"] == 13


@pytest.mark.parametrize(("tag", "other"), [("raspberry-pi-5", "cuda"), ("nvidia/h100", "cpu")])
def test_reading_a_target_loads_neither_another_back_end_nor_a_heavy_library(tag, other):
    program = f"import sys, kernelfarm; kernelfarm.Target.parse({tag!r}); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"numpy", "llvmlite", f"kernelfarm.runtime.{other}"} & set(loaded)
