"""A compiled model: calling it, storing it, and looking into it."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm import nn
from support.small_models import EXPECTED, W, X, two_layers


def test_threads_share_a_module_and_may_ask_for_more_threads_than_were_planned():
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda scale: two_layers()(X * scale, threads=1 + scale), range(16))
    assert all((result == EXPECTED * scale).all() for scale, result in enumerate(results))


def test_a_false_assertion_is_an_error_on_every_path():
    module = two_layers()
    for call in (module, module.time, module.profile, lambda x: module.time(x, flush=True)):
        assert (module(X) == EXPECTED).all()  # The next call can take the fast path.
        with pytest.raises(kf.ArgumentError, match="must be below 100"):
            call(X + 200)


def test_the_plan_and_the_profile_list_the_steps():
    plan, profile = two_layers().plan, two_layers().profile(X, seconds=0)
    assert [step.kernel for step in profile.steps] == [step.kernel for step in plan.steps]
    assert "relu" in plan.steps[1].nodes and "relu" in str(plan) and "GFLOP/s" in str(profile)
    assert sum(step.share for step in profile.steps) == pytest.approx(1)
    assert plan.weight_bytes == W.nbytes  # Both layers pack the weight alike, and neither reads it raw.


def test_awkward_names_work_and_a_model_without_weights_is_version_1():
    out, other = kf.placeholder((3,), name="out"), kf.placeholder((3,), name="input.1")
    threads = kf.placeholder((2, 3), name="threads")
    module = kf.compile(kf.Model([out, other, threads], [nn.subtract(out, other), threads]))
    given = {"out": X[0, :3], "input.1": X[1, :3], "threads": X[:2, :3]}
    assert (kf.Module.from_bytes(module.to_bytes())(given)[0] == X[0, :3] - X[1, :3]).all()
    assert module.to_bytes()[8] == 1


def test_weights_survive_storing_pickling_binding_and_saving_over_their_own_file(tmp_path):
    two_layers().save(path := tmp_path / "layers.kfm")
    loaded = kf.load(path)
    loaded.save(path)
    assert path.read_bytes() == two_layers().to_bytes() and loaded.plan == two_layers().plan
    kf.build(kf.ops.matmul(2, 2, 2)).save(path)
    for module in (loaded, pickle.loads(pickle.dumps(loaded)), kf.Module.from_bytes(loaded.to_bytes())):
        assert (module(X) == EXPECTED).all() and (module.bind(x=X)() == EXPECTED).all()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        lambda data: data[: -W.nbytes - 1] + bytes([data[-W.nbytes - 1] ^ 1]) + data[-W.nbytes :],
    ],
)
def test_damaged_weights_are_refused(tmp_path, damage):
    (path := tmp_path / "layers.kfm").write_bytes(damage(two_layers().to_bytes()))
    for read in (lambda: kf.load(path), lambda: kf.Module.from_bytes(path.read_bytes())):
        with pytest.raises(kf.ArgumentError, match="is damaged"):
            read()


def test_format_version_2_still_loads():
    stored = kf.load(Path(__file__).parents[2] / "fixtures" / "module-v2.kfm")
    assert (len(stored.plan.steps), stored.plan.weight_bytes) == (3, W.nbytes)
    if kf.Target.parse("native").triple == stored.target.triple:
        assert (stored(X) == EXPECTED).all()


def test_inputs_and_outputs_may_have_no_elements(tmp_path):
    from onnx import parser

    text = """<ir_version: 8, opset_import: ["": 17]>
    hollow (float[0, 3] none, float[2, 3] x) => (float[0, 3] nothing, float[2, 3] y) {
        nothing = Relu(none)
        y = Concat<axis = 0>(none, x)
    }"""
    module = kf.compile(kf.Model.from_onnx(parser.parse_model(text)))
    for _ in range(2):  # The second call takes the fast path.
        nothing, y = module(np.zeros((0, 3), np.float32), X[:2, :3].copy())
        assert nothing.shape == (0, 3) and (y == X[:2, :3]).all()
    module.save(tmp_path / "hollow.o")
    assert "kf_hollow_none_elements 0" in (tmp_path / "hollow.h").read_text()
