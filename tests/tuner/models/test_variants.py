"""A tune races the variants of a model's kernels, and its database keeps the winner."""

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.compiler.variants import choices
from kernelfarm.tuner.checking.models import Verdict
from kernelfarm.tuner.models import variants
from kernelfarm.tuner.models.measuring import ModelTiming
from kernelfarm.tuner.records.variants import Variants


class Documents(dict):
    def set_document(self, kind, key, run, content):
        self[key] = content

    def documents(self, kind, key, decode):
        return {key: decode(self[key])} if key in self else {}


def network():
    x, w = kf.placeholder((1, 16, 4, 4), name="x"), kf.placeholder((16, 16, 3, 3))
    weight = np.random.default_rng(0).normal(0, 0.1, w.shape).astype(np.float32)
    y = kf.nn.relu(kf.nn.conv2d(kf.nn.relu(x), w, pad=1))
    return kf.Model([x], [kf.nn.mean(y, axis=(2, 3))], weights={w: weight})


def kernels(module):
    return [step.kernel for step in module.plan.steps]


@pytest.mark.slow
def test_the_winner_of_a_race_is_tuned_stored_and_compiled(tmp_path, monkeypatch):
    monkeypatch.setattr(choices, "_SHORTLIST", 100)
    # Whatever the times are, some other variant then beats the estimate's favourite.
    monkeypatch.setattr(variants, "_CLEAR_GAIN", 1e9)
    model, db = network(), tmp_path / "records.db"
    result = kf.tune(model, trials=2, threads=1, db=db)
    assert kernels(result.module) != kernels(kf.compile(model, threads=1))
    assert kernels(result.module) == kernels(kf.compile(model, db=db))
    image = np.random.default_rng(1).standard_normal((1, 16, 4, 4), np.float32)
    np.testing.assert_allclose(result.module(image), model._graph.evaluate([image])[0], atol=1e-5)


def test_an_approximate_variant_needs_real_inputs_a_small_error_and_the_same_weights():
    def dense(seed):
        x, w = kf.placeholder((128, 256), name="x"), kf.placeholder((256, 256))
        weight = np.random.default_rng(seed).standard_normal(w.shape, np.float32)
        return Variants(kf.Model([x], [kf.nn.dense(x, w)], weights={w: weight})._partition, target)

    target = kf.Target.parse("llvm -mtriple=x86_64-linux-gnu -mcpu=sapphirerapids -amx=1")
    [(kernel, shortlist)] = (known := dense(0)).shortlists.items()
    assert not variants.Contest(known, {}, has_real_inputs=False).is_open
    contest = variants.Contest(known, {}, has_real_inputs=True)
    assert contest.winners(ModelTiming(Verdict(error=5e-5), steps=[2, 1])) == {kernel: kernel}
    chosen = contest.winners(ModelTiming(Verdict(error=1e-5), steps=[2, 1]))
    assert chosen == {kernel: shortlist.approximate}

    assert variants.Contest(known, {kernel: kernel}, has_real_inputs=True).is_open
    assert not variants.Contest(known, chosen, has_real_inputs=True).is_open

    known.store(records := Documents(), 1, 2, chosen)
    assert dense(0).stored(records, 2) == chosen
    assert dense(1).stored(records, 2) == {} == dense(0).stored(records, 1)


def test_a_strict_run_settles_nothing_for_another():
    target = kf.Target.parse("native")
    strict, plain = (Variants(each._partition, target) for each in (network().strict(), network()))
    strict.store(records := Documents(), 1, 2, chosen := {kernel: kernel for kernel in strict.shortlists})
    assert strict.stored(records, 2) == chosen
    assert plain.stored(records, 2) == {}
