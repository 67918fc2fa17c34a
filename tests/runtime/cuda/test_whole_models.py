"""Whole models through the driver. support/gpus.py says what stands for the GPU."""

import functools
import gc
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm import nn
from kernelfarm.runtime.cuda.driver import open_gpu
from kernelfarm.runtime.cuda.models import replaying
from kernelfarm.runtime.cuda.running import bytes_of
from kernelfarm.tuner.models import run
from support import small_networks
from support.gpus import double
from support.lab import Lab
from support.random_graphs import RandomGraph
from support.small_models import EXPECTED, W, X, check_decoding, decoded, decoder, two_layers

OLDEST = "cuda -arch=sm_75"
ROWS = np.arange(24, dtype=np.float32).reshape(6, 4) % 5
MIXING = np.roll(np.eye(4, dtype=np.float32), 1, axis=0)


def fresh(module):
    """A copy that has not met an earlier test's stand-in."""
    return kf.Module.from_bytes(module.to_bytes())


def chain_model():
    """Five layers, each of which turns the columns by one place."""
    x, w = kf.placeholder((kf.size("n", most=6), 4), name="x"), kf.placeholder((4, 4), name="w")
    y = x
    for number in range(5):
        y = nn.dense(y, w, name=f"layer{number}")
    return kf.Model([x], [y], weights={w: MIXING}, name="chain")


@functools.cache
def chain(on_cpu=None):
    return kf.compile(chain_model(), OLDEST, on_cpu=on_cpu)


def turned(rows):
    return np.roll(rows, 5, axis=1)


def queued(call):
    """The launches, the graphs made and the graphs replayed, of one call."""
    double().log.clear()
    call()
    log = double().log
    launches = sum(name.startswith("gpu_") for name in log)
    return launches, log.count("cuGraphInstantiateWithFlags"), log.count("cuGraphLaunch")


@pytest.mark.parametrize("on_cpu", [None, "relu", "*"])
def test_a_model_is_right_and_a_false_assertion_is_an_error_on_every_path(on_cpu, gpu):
    module = fresh(two_layers(OLDEST, on_cpu))
    for call in (module, module.time, module.profile, lambda x: module.time(x, flush=True)):
        assert (module(X) == EXPECTED).all()
        with pytest.raises(kf.ArgumentError, match="must be below 100"):
            call(X + 200)
    profile = module.profile(X, seconds=0)
    assert [step.site for step in profile.steps] == [step.site for step in module.plan.steps]
    assert all(step.seconds > 0 for step in profile.steps) and module.time(X, seconds=0).median > 0


def test_weights_go_up_once_and_only_those_that_the_gpu_reads(stand_in):
    module = fresh(two_layers(OLDEST))
    for each in (module, module, module.bind()):
        each(X)
    assert double().uploaded == W.nbytes + 3 * X.nbytes
    double().uploaded = 0
    fresh(chain("*"))(ROWS)
    assert double().uploaded == 2 * ROWS.nbytes
    del module, each
    gc.collect()
    assert not double().memory.valid.any()


def test_sizes_that_come_again_are_replayed_as_one_graph(stand_in, monkeypatch):
    monkeypatch.setattr(replaying, "_KEPT", 2)
    module = fresh(chain())

    def call(rows):
        x = ROWS[:rows] + len(double().log)
        return queued(lambda: np.testing.assert_array_equal(module(x), turned(x)))

    first, second, later = (5, 0, 0), (5, 1, 1), (0, 0, 1)
    assert [call(rows) for rows in (6, 6, 6, 2, 6, 2, 2)] == [
        first,
        second,
        later,
        first,
        later,
        second,
        later,
    ]
    assert [call(rows) for rows in (0, 0, 3, 2)] == [first, second, first, first]


def test_with_tensors_that_move_only_their_own_steps_are_launched_apart(stand_in):
    loaded, card = fresh(chain()), open_gpu(0)
    fixed = loaded._at([6])
    with card.current():
        stream, tensors = card.new_stream(), [card.allocate(ROWS.nbytes) for _ in range(4)]
        card.upload(int(tensors[0]), bytes_of(ROWS))
    calls = (list(map(int, tensors[start : start + 2])) for start in range(3))
    counts = [queued(functools.partial(fixed._loaded.enqueue, each, int(stream))) for each in calls]
    assert counts == [(5, 0, 0), (5, 1, 1), (2, 0, 1)] and "cuStreamSynchronize" not in double().log
    with card.current(int(stream)):
        card.download(bytes_of(result := np.empty_like(ROWS)), int(tensors[-1]))
    assert (result == turned(turned(turned(ROWS)))).all()


def test_a_caller_may_capture_a_model_unless_it_has_steps_on_the_cpu(gpu):
    whole, split, card = fresh(two_layers(OLDEST)), fresh(two_layers(OLDEST, "relu")), open_gpu(0)

    def enqueue(module):
        module._loaded.enqueue(list(map(int, tensors)), card._queue.stream)

    with card.current():
        tensors = [card.allocate(X.nbytes) for _ in range(2)]
        card.upload(int(tensors[0]), bytes_of(X))
        for module in (whole, whole, split):
            enqueue(module)
        graph = card.capture(lambda: enqueue(whole))
        card.upload(int(tensors[0]), bytes_of(2 * X))
        card.replay(graph)
        card.download(bytes_of(result := np.empty_like(X)), int(tensors[1]))
        with pytest.raises(kf.ArgumentError, match="has steps on the CPU"):
            card.capture(lambda: enqueue(split))
    assert (result == 2 * EXPECTED).all()


@pytest.mark.parametrize("on_cpu", [None, "layer2"])
def test_a_model_takes_and_returns_tensors_on_the_caller_s_stream(on_cpu, cuda):
    torch = pytest.importorskip("torch")
    layer, expected = fresh(chain(on_cpu)).to_torch(), ROWS
    with cuda.new_stream():
        x = cuda.put(torch.from_numpy(ROWS))
        for _ in range(4):
            x, expected = layer(x), turned(expected)
        assert x.is_cuda and (x.cpu().numpy() == expected).all()


@pytest.mark.parametrize("on_cpu", [None, "layer2"])
def test_threads_share_a_model(on_cpu, gpu):
    module = fresh(chain(on_cpu))
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda count: module(ROWS[: count % 3] + count, threads=1 + count), range(9))
    assert all((each == turned(ROWS[: count % 3] + count)).all() for count, each in enumerate(results))


@pytest.mark.parametrize("on_cpu", [None, pytest.param("longer", marks=pytest.mark.slow)])
def test_a_decoder_keeps_its_state(on_cpu, gpu):
    check_decoding(fresh(decoder(OLDEST, on_cpu)))


def test_the_state_stays_on_the_gpu(stand_in):
    step, ids = fresh(decoder(OLDEST)).with_state(), np.array([[1, 2]])
    step(ids)
    double().uploaded = double().downloaded = 0
    assert ((total := step(ids)) == decoded(ids, ids)).all()
    # The one byte is the assertion's result.
    assert (double().uploaded, double().downloaded) == (ids.nbytes, total.nbytes + 1)


def test_a_stored_model_of_format_version_2_still_runs(gpu):
    module = kf.load(Path(__file__).parents[2] / "fixtures" / "gpu-model-v2.kfm")
    assert (module(ROWS[:5]) == turned(ROWS[:5])).all()


def test_the_steps_on_the_cpu_must_suit_this_one(stand_in):
    module = kf.compile(chain_model(), f"{OLDEST} -host-target=raspberry-pi-5", on_cpu="layer0")
    with pytest.raises(kf.TargetError, match="the architecture or the operating system differs"):
        module(ROWS)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("KERNELFARM_GRAPHS", 3))))
def test_random_graphs_equal_the_reference(seed, gpu):
    """Two in three have random nodes on the CPU, and every other one has sizes and state."""
    graph, draw = RandomGraph(seed, 5, sized=seed % 2), random.Random(seed)
    pins = [node for node in sorted(graph.model._partition_for("cuda").nodes) if draw.random() < 0.25]
    module = fresh(kf.compile(graph.model, open_gpu(0).target, on_cpu=pins * bool(seed % 3), threads=1))
    for _ in range(2):
        graph.assert_right(module(*map(np.copy, graph.inputs), **getattr(graph, "call_sizes", {})))
    if graph.sizes:
        graph.draw_call()
        graph.assert_right(module(*map(np.copy, graph.inputs), **graph.call_sizes))


@pytest.mark.slow
def test_a_lab_runs_and_tunes_a_model_on_its_gpu(gpu, tmp_path, monkeypatch):
    if gpu:  # The stand-in would take a minute over the probes.
        monkeypatch.setattr(run, "RooflineProbes", lambda *arguments: None)
    options = {"db": tmp_path / "gpu.db", "on_cpu": "layer2"}
    with Lab(tmp_path) as lab:
        lab.start_device("gpu", "--cuda", "0", **gpu)
        with lab.client.lease("gpu") as device:
            check_decoding(device.load(decoder(OLDEST)))
        result = kf.tune(chain_model(), trials=3, tracker=lab.address, key="gpu", **options)
    assert (result.module(ROWS) == turned(ROWS)).all() and result.best_seconds > 0
    assert result.module.plan.is_split and [kernel.trials for kernel in result.kernels] == [3]
    assert kf.compile(chain_model(), open_gpu(0).target, **options).code == result.module.code


@pytest.mark.gpu
@pytest.mark.parametrize("name", small_networks.NETWORKS)
def test_a_small_network_is_right_on_a_real_gpu(name, real_gpu):
    make, pins = small_networks.NETWORKS[name]
    network = make()
    for on_cpu, precision in ((None, None), (pins, None), (None, "float16")):
        model = network.model.with_precision(precision) if precision else network.model
        module = kf.compile(model, open_gpu(0).target, on_cpu=on_cpu)
        for _ in range(3):  # Launched, captured and replayed.
            network.assert_right(module, network.inputs, precision)
