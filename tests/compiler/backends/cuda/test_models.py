"""Whole models for a GPU, alone and split with the CPU, in simulation. KERNELFARM_GRAPHS sets how many."""

import functools
import os
import random

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm import nn
from kernelfarm.tuner import compiling
from support import small_networks
from support.random_graphs import RandomGraph

H100 = "nvidia/h100"


def sites(module):
    return [step.site for step in module.plan.steps]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "precision", "is_split"),
    [
        ("resnet18", None, True),
        ("resnet18", "float16", False),
        ("minilm", None, False),
        ("minilm", "float16", True),
    ],
)
def test_a_small_network_is_right_and_spills_nothing(name, precision, is_split, monkeypatch):
    monkeypatch.setattr(compiling, "first_choice", functools.cache(compiling.first_choice))
    make, pins = small_networks.NETWORKS[name]
    network, options = make(), {"on_cpu": pins * is_split, "threads": 2}
    model = network.model.with_precision(precision) if precision else network.model
    simulated = kf.compile(model, H100, simulate=True, **options)
    network.assert_right(simulated, network.inputs, precision)
    if model.sizes:
        network.assert_right(simulated, small_networks.tokens(1), precision)
        with pytest.raises(kf.ArgumentError, match="/embeddings/Gather"):
            simulated(network.inputs | {"input_ids": network.inputs["input_ids"] + 100})
    real = kf.compile(model, H100, **options)
    assert sites(real) == sites(simulated)
    assert set(sites(real)) == ({"gpu", "cpu", "gpu to cpu", "cpu to gpu"} if is_split else {"gpu"})
    assert {launch.spilled_bytes for launch in real.kernels[0].launches} == {0}
    assert ("mma.sync" in real.source("ptx")) == bool(precision)


@pytest.mark.parametrize("seed", range(int(os.environ.get("KERNELFARM_GRAPHS", 6))))
def test_random_graphs_equal_the_reference(seed):
    """Every other one has random nodes on the CPU, and every third has sizes and state."""
    graph, draw = RandomGraph(seed, 6, sized=seed % 3 == 2), random.Random(seed)
    pins = [node for node in sorted(graph.model._partition_for("cuda").nodes) if draw.random() < 0.25]
    target = "nvidia/t4" if seed % 5 == 4 else H100
    module = kf.compile(graph.model, target, simulate=True, on_cpu=pins * (seed % 2), threads=1)
    graph.assert_right(module(*map(np.copy, graph.inputs)))
    for _ in range(2 * bool(graph.sizes)):
        graph.draw_call()
        graph.assert_right(module(*map(np.copy, graph.inputs), **graph.call_sizes))


def classifier():
    x, w = kf.placeholder((4, 64), name="x"), kf.placeholder((64, 64), name="w")
    scores = nn.softmax(nn.dense(nn.relu(x, name="positive"), w, name="logits"), name="scores")
    return kf.Model([x], [scores], weights={w: np.ones(w.shape, np.float32)})


def test_a_kernel_that_the_gpu_cannot_run_goes_to_the_cpu_with_its_weights(caplog):
    module = kf.compile(classifier(), "cuda -arch=sm_80 -max-shared-memory-per-block=64", simulate=True)
    assert "kernel logits runs on the CPU" in caplog.text
    assert sites(module) == ["gpu", "gpu to cpu", "cpu", "cpu to gpu", "gpu"]
    assert (module.plan.weight_bytes, module.plan.gpu_weight_bytes) == (4 * 64 * 64, 0)
    assert (module(np.ones((4, 64), np.float32)) == 1 / 64).all()


def test_neighbours_on_the_cpu_have_no_copy_between_them():
    plan = kf.compile(classifier(), H100, on_cpu=["pos*", "logits"]).plan
    assert [step.site for step in plan.steps] == ["gpu to cpu", "cpu", "cpu", "cpu to gpu", "gpu"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_cpu": "logit"}, "no node 'logit' to run on the CPU. The nearest: logits"),
        ({"on_cpu": 3}, "on_cpu must be a node's name or a list of names, not 3"),
        ({"on_cpu": "*", "pools": {"cpu": None}}, "pool 'cpu' is for the steps on the CPU"),
        ({"target": "cuda -arch=sm_90 -host-target=nvidia/t4"}, "-host-target must be a CPU"),
    ],
)
def test_misuse_is_explained(options, message):
    with pytest.raises(kf.Error, match=message):
        kf.compile(classifier(), **{"target": H100} | options)
