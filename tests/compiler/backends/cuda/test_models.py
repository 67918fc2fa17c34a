"""Whole models for a GPU, alone and split with the CPU, in simulation. KERNELFARM_GRAPHS sets how many."""

import functools
import os
import random

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.runtime.cuda import assembling
from kernelfarm.tuner import compiling
from support import small_networks
from support.random_graphs import RandomGraph

H100 = "nvidia/h100"
remembered_choice = functools.cache(compiling.first_choice)


def sites(module):
    return [step.site for step in module.plan.steps]


@pytest.mark.parametrize("is_split", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [pytest.param("resnet18", marks=pytest.mark.slow), "minilm"])
def test_a_small_network_is_right_and_spills_nothing(name, is_split, monkeypatch):
    monkeypatch.setattr(compiling, "first_choice", remembered_choice)
    make, pins = small_networks.NETWORKS[name]
    network, options = make(), {"on_cpu": pins * is_split, "threads": 2}
    simulated = kf.compile(network.model, H100, simulate=True, **options)
    network.assert_right(simulated, network.inputs)
    if network.model.sizes:
        network.assert_right(simulated, small_networks.tokens(1))
        with pytest.raises(kf.ArgumentError, match="/embeddings/Gather"):
            simulated(network.inputs | {"input_ids": network.inputs["input_ids"] + 100})
    real = kf.compile(network.model, H100, **options)
    assert sites(real) == sites(simulated)
    assert set(sites(real)) == ({"gpu", "cpu", "gpu to cpu", "cpu to gpu"} if is_split else {"gpu"})
    assert assembling.unpack(real.code)[1]
    assert {launch.spilled_bytes for launch in real.kernels[0].launches} == {0}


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
