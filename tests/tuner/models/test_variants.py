"""A tune races the variants of a model's kernels, and its database keeps the winner."""

import kernelfarm as kf
import numpy as np
from kernelfarm.compiler.variants import choices
from kernelfarm.tuner.models import variants


def network():
    x, w = kf.placeholder((1, 16, 12, 12), name="x"), kf.placeholder((16, 16, 3, 3))
    weight = np.random.default_rng(0).normal(0, 0.1, w.shape).astype(np.float32)
    y = kf.nn.relu(kf.nn.conv2d(kf.nn.relu(x), w, pad=1))
    return kf.Model([x], [kf.nn.mean(y, axis=(2, 3))], weights={w: weight})


def kernels(module):
    return [step.kernel for step in module.plan.steps]


def test_the_winner_of_a_race_is_tuned_stored_and_compiled(tmp_path, monkeypatch):
    monkeypatch.setattr(choices, "_SHORTLIST", 100)
    # Whatever the times are, some other variant then beats the estimate's favourite.
    monkeypatch.setattr(variants, "_CLEAR_GAIN", 1e9)
    model, db = network(), tmp_path / "records.db"
    result = kf.tune(model, trials=6, threads=1, db=db)
    assert kernels(result.module) != kernels(kf.compile(model, threads=1))
    assert kernels(result.module) == kernels(kf.compile(model, db=db))
    image = np.random.default_rng(1).standard_normal((1, 16, 12, 12), np.float32)
    np.testing.assert_allclose(result.module(image), model._graph.evaluate([image])[0], atol=1e-5)
