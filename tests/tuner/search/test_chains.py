import itertools
import math

import kernelfarm as kf
import pytest
from kernelfarm.compiler.analysis.bounds import infer_bounds
from kernelfarm.compiler.schedule.internals import stages_of
from kernelfarm.tuner.search import first_choice
from kernelfarm.tuner.search.points import Points
from kernelfarm.tuner.search.stagewise import Stagewise
from kernelfarm.tuner.spaces import search_backend
from kernelfarm.tuner.spaces.fusion import find_fusion
from kernelfarm.tuner.spaces.groups import find_roots
from support.chains import layers_alone, whole_chain
from support.schedule_cases import assert_right

AVX2, SM_90 = kf.Target.parse("x86-64-avx2"), kf.Target.parse("cuda -arch=sm_90")


def cycles(schedule, target=AVX2, threads=1):
    return search_backend(target).estimate(schedule, threads).cycles


def loads_made(schedule):
    """How many elements a call loads. It grows with recomputation, by inlining or by overlapping regions."""
    return sum(
        len({(load.tensor, load.forms) for load in placement.loads})
        * math.prod(each.extent for each in (*placement.enclosing, *placement.variables.values()))
        for placement in infer_bounds(schedule.workload, stages_of(schedule)).values()
        if not placement.prepared
    )


def recomputation(schedule):
    return loads_made(schedule) / loads_made(kf.Schedule(schedule.workload))


@pytest.mark.parametrize("how", ["inlined", "by rows", "by elements", "nested"])
@pytest.mark.parametrize("length", [5, 10])
def test_the_estimate_grows_with_the_work_that_is_repeated(how, length):
    workload = whole_chain("stencils", length)
    schedule, stages = kf.Schedule(workload), workload.tensors[:0:-1]
    for reader, stage in itertools.pairwise(stages):
        rows, columns = schedule.loops(reader if how == "nested" else stages[0])
        schedule.compute_at(stage, {"inlined": "inlined", "by elements": columns}.get(how, rows))
    repeated = recomputation(schedule)
    assert repeated > 2
    assert cycles(schedule) / cycles(kf.Schedule(workload)) > repeated / 2


@pytest.mark.parametrize(
    "name", ["stencils", "convolutions", "pools", "dense", "mixed rows", "forks and joins"]
)
@pytest.mark.parametrize("threads", [1, 4])
def test_the_default_choices_repeat_no_arithmetic(name, threads):
    workload = whole_chain(name, 8)
    points, copies = Points(workload, None, AVX2, threads), find_fusion(workload).copies
    schedule = points.schedule(points.at({}))
    for tensor, placement in infer_bounds(workload, stages_of(schedule)).items():
        if tensor in workload.tensors and tensor not in copies:
            computed = math.prod(placement.region) * math.prod(each.extent for each in placement.enclosing)
            # The margin is for the last block along an axis, which is counted whole.
            assert computed <= 1.5 * math.prod(tensor.shape), tensor


@pytest.mark.parametrize(
    ("name", "length", "target", "threads"),
    [
        ("stencils", 20, AVX2, 1),
        ("stencils", 6, AVX2, 2),
        ("convolutions", 5, AVX2, 1),
        ("dense", 6, AVX2, 2),
        ("mixed rows", 4, AVX2, 1),
        ("forks and joins", 2, AVX2, 1),
        ("stencils", 5, SM_90, 1),
        ("convolutions", 2, SM_90, 1),
    ],
    ids=lambda value: getattr(value, "kind", None),
)
def test_a_chain_is_scheduled_as_well_as_its_layers_one_by_one(name, length, target, threads):
    workload, estimate = whole_chain(name, length), search_backend(target).estimate
    openings = list(Stagewise(workload, points := Points(workload, None, target, threads)).openings())
    layers = list(layers_alone(name, length))
    alone = {layer: estimate(first_choice(layer, target, threads), threads).busy for layer in set(layers)}
    # Arithmetic is compared, as the estimate takes a small kernel's data to stay in the cache between calls.
    assert min(point.estimate.busy for point in openings) < 1.02 * sum(alone[layer] for layer in layers)
    assert openings[0].estimate.cycles <= openings[1].estimate.cycles
    if target is AVX2:
        assert recomputation(points.schedule(openings[0])) < 2
        assert openings[0].estimate.cycles < cycles(kf.Schedule(workload)) / 2


def test_a_long_chain_is_searched_in_short_pieces(monkeypatch):
    backend, sizes = type(search_backend(AVX2)), []
    estimate = backend.estimate
    monkeypatch.setattr(
        backend, "estimate", lambda *given: sizes.append(len(given[1].stages)) or estimate(*given)
    )
    assert recomputation(first_choice(whole_chain("stencils", 32), AVX2, 1)) < 2
    assert sum(size > 5 for size in sizes) == 2
    assert len(sizes) < 32 * 30


def test_stencils_too_large_for_the_caches_are_fused_where_that_pays():
    x = kf.placeholder((4002, 2048))
    down = kf.compute((4000, 2048), lambda i, j: x[i, j] + x[i + 1, j] + x[i + 2, j], name="down")
    across = kf.compute((4000, 2046), lambda i, j: down[i, j] + down[i, j + 1] + down[i, j + 2])
    assert first_choice(kf.Workload([x], [across]), AVX2, 1).stage("down").location != "root"


@pytest.mark.parametrize(
    ("name", "groups"), [("stencils", 4), ("convolutions", 4), ("mixed rows", 4), ("pools", 4)]
)
def test_each_layer_is_a_group(name, groups):
    workload = whole_chain(name, 4)
    assert len(find_roots(workload, find_fusion(workload))) == groups


@pytest.mark.parametrize("name", ["stencils", "forks and joins"])
def test_the_first_choice_for_a_chain_gives_the_right_answer(name):
    assert_right(first_choice(whole_chain(name, 2), kf.Target.parse("native"), 2))


def test_an_output_in_the_middle_of_a_chain_is_kept():
    chain = whole_chain("stencils", 4)
    workload = kf.Workload(chain.inputs, [chain.tensors[2], *chain.outputs])
    assert_right(first_choice(workload, kf.Target.parse("native"), 1))


@pytest.mark.parametrize("target", ["llvm -mtriple=x86_64-linux-gnu -mcpu=znver3", "raspberry-pi-5"])
def test_large_stencils_fuse_with_little_recomputation(target):
    schedule = first_choice(whole_chain("large stencils", 2), kf.Target.parse(target), 1)
    assert schedule.stages[1].location not in ("root", "inlined") and recomputation(schedule) < 1.15
