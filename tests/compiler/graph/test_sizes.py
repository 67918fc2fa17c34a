"""Models with run-time sizes and state: what their kernels are, and that one module serves every size."""

import os

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm import nn
from kernelfarm.compiler.graph.linking.linker import link_model
from kernelfarm.compiler.language.sizes import extent_at
from support.random_graphs import RandomGraph, by_kernels
from support.random_kernels.guarded import run_guarded

BATCH, LENGTH = kf.size("batch", most=4, usual=2), kf.size("length", most=20, usual=7)
PAST = kf.size("past", most=30, usual=9)
WEIGHT = kf.placeholder((16, 16), name="w")
WEIGHTS = {WEIGHT: np.random.default_rng(0).standard_normal((16, 16), np.float32) / 4}


@pytest.mark.parametrize("seed", range(int(os.environ.get("KERNELFARM_GRAPHS", 12))))
def test_random_graphs_equal_the_reference_between_guard_pages(seed):
    """Searching takes most of the time, so most graphs keep their plain schedules."""
    graph = RandomGraph(seed, operators=2 + seed % 4, sized=True)
    partition = graph.model._partition
    if seed % 16 == 0:
        module = kf.compile(graph.model, threads=2)
    else:
        schedules = {each: kf.Schedule(each) for each in partition.workloads}
        module = link_model(partition, schedules, kf.Target.parse("native"), threads=2)
    for _ in range(3):
        graph.draw_call()
        expected = graph.expected()
        for outputs in run_guarded(module, graph.inputs, 2, graph.call_sizes):
            graph.assert_right(outputs, expected)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1000, 1040))
def test_the_kernels_of_longer_random_graphs_compute_the_graph(seed):
    graph = RandomGraph(seed, sized=True)
    for _ in range(3):
        graph.assert_right(by_kernels(graph.model, graph.inputs))
        graph.draw_call()


def test_a_flattened_batch_and_length_costs_nothing_and_is_one_axis_of_rows():
    x = kf.placeholder((BATCH, LENGTH, 16), name="x")
    normal = nn.layer_norm(x)
    rows = nn.relu(nn.dense(nn.reshape(normal, (-1, 16)), WEIGHT))
    assert rows.shape == (LENGTH * BATCH, 16)
    y = nn.softmax(nn.add(nn.reshape(rows, x.shape), normal), axis=1)
    _, dense, _ = kf.Model([x], [y], weights=WEIGHTS)._partition.calls
    assert dense.sizes == (BATCH * LENGTH,) and dense.workload.outputs[0].capacity == (80, 16)


@pytest.mark.parametrize("shape", [(BATCH, 16), (BATCH, LENGTH, 16), (BATCH, LENGTH, 3, 16)])
def test_pieces_are_written_into_their_concatenation_at_any_size(shape):
    x = kf.placeholder(shape, name="x")
    first = nn.dense(nn.layer_norm(x), WEIGHT)
    whole = nn.concat([first, nn.relu(nn.dense(first, WEIGHT))], axis=-1)
    model = kf.Model([x], [nn.softmax(whole)], weights=WEIGHTS)
    assert len(model._partition.places) == 2 and len(model._partition.calls) == 4
    assert {len(call.workload.sizes) for call in model._partition.calls[1:3]} == {1}
    module = kf.compile(model, threads=2)
    for sizes in ({"batch": 1, "length": 1}, {"batch": 3, "length": 5}, {"batch": 4, "length": 20}):
        array = np.random.default_rng(0).standard_normal([extent_at(n, sizes) for n in shape], np.float32)
        for outputs in run_guarded(module, [array], 2, sizes):
            np.testing.assert_allclose(outputs, model._graph.evaluate([array]), atol=1e-5)


def test_a_cache_is_appended_to_by_the_kernel_that_makes_the_new_part():
    cache, x = kf.placeholder((2, PAST, 16), name="cache"), kf.placeholder((2, LENGTH, 16), name="x")
    longer = nn.concat([cache, nn.tanh(x)], axis=1, name="longer")
    y = nn.attention(x, longer, longer, causal=True, offset=PAST)
    append, attend = kf.Model([x, cache], [y, longer], state={cache: longer})._partition.calls
    assert append.workload.updates and append.output in attend.inputs


def test_a_cache_may_gain_a_part_that_only_an_accepted_call_keeps_from_being_negative():
    cache, x = kf.placeholder(PAST, name="cache"), kf.placeholder(LENGTH, name="x")
    longer = nn.concat([cache, nn.slice(x, 1)], name="longer")
    step = kf.compile(kf.Model([x, cache], [longer], state={cache: longer})).with_state()
    for values in ([1, 2, 3], [4], [5, 6]):
        step(np.float32(values))
    with pytest.raises(kf.ArgumentError, match="length >= 1"):
        step(np.float32([]))
    assert step.state["cache"].tolist() == [2, 3, 6]


def test_states_that_need_each_other_s_old_values_are_swapped_through_a_copy():
    a, b = (kf.placeholder(3, name=name) for name in "ab")
    new_a, new_b = nn.add(b, 1, name="new_a"), nn.multiply(a, 2, name="new_b")
    step = kf.compile(kf.Model([a, b], [new_a, new_b], state={a: new_a, b: new_b})).with_state()
    assert [step() for _ in range(3)] == [()] * 3
    assert {name: value[0] for name, value in step.state.items()} == {"a": 3, "b": 2}


@pytest.mark.parametrize(
    ("operator", "lengths"),
    [
        (lambda x: nn.max_pool(x, 3, stride=2, pad=1, ceil_mode=True), range(1, 8)),
        (lambda x: nn.avg_pool(x, 3, stride=3, pad=1, ceil_mode=True, count_padding=False), range(1, 8)),
        (lambda x: nn.avg_pool(x, 2, stride=2, ceil_mode=True), range(2, 8)),
        (lambda x: nn.adaptive_avg_pool(x, 3), [1, 4, 11]),
        (lambda x: nn.pad(x, [0, 0, (2, 3)], mode="reflect"), [1, 2, 9]),
        (lambda x: nn.pad(x, [0, 0, (0, x.shape[2])], mode="wrap"), [1, 5]),
        (lambda x: nn.resize(x, scale=2, mode="linear"), [1, 5]),
        (lambda x: nn.resize(x, scale=0.5, mode="cubic", antialias=True), [2, 7]),
        (lambda x: nn.resize(x, scale=2, mode="linear", coordinates="align_corners"), [1, 5]),
        (lambda x: nn.resize(x, 6, mode="cubic", coordinates="pytorch_half_pixel"), [1, 5, 13]),
        (lambda x: nn.resize(x, x.shape[2] + 1, coordinates="asymmetric", rounding="floor"), [1, 5]),
        (lambda x: nn.slice(x, -2, None, step=-3, axis=2), [2, 3, 9]),
        (lambda x: nn.argmax(x, axis=(1, 2)), [1, 5]),
        (lambda x: nn.einsum("bci,bcj->ij", x, x), [1, 5]),
    ],
)
def test_an_operator_gives_at_each_size_what_it_gives_when_defined_for_that(operator, lengths):
    def result(length, array):
        x = kf.placeholder((1, 2, length), name="x")
        return kf.Model([x], [operator(x)])._graph.evaluate([array])[0]

    for length in lengths:
        array = np.random.default_rng(length).standard_normal((1, 2, length), np.float32)
        np.testing.assert_allclose(result(LENGTH, array), result(length, array), atol=1e-5, strict=True)


def test_a_long_mean_is_summed_in_blocks_at_any_size():
    x = kf.placeholder(kf.size("n", most=1 << 25), name="x")
    module = kf.compile(kf.Model([x], [nn.mean(x)]), threads=1)
    assert [module(np.ones(count, np.float32)) for count in (1, 4097, 20_000_000)] == [1, 1, 1]


def test_a_slice_assumes_only_what_leaves_each_size_its_range():
    x = kf.placeholder((LENGTH, 2), name="x")
    with pytest.raises(kf.DefinitionError, match="Narrow length with least="):
        nn.slice(x, 0, 5)
    last = kf.compile(kf.Model([x], [nn.slice(x, -1)]))
    assert last(np.float32([[1, 2], [3, 4]])).tolist() == [[3, 4]]
    with pytest.raises(kf.ArgumentError, match="needs length >= 1"):
        last(np.zeros((0, 2), np.float32))


@pytest.mark.parametrize(
    ("shape", "make", "message"),
    [
        ((4,), lambda x: nn.concat([x, x]), "Make that dimension of the input a kf.size"),
        ((PAST,), lambda x: nn.slice(x, step=2), "same shape"),
        ((4,), lambda x: nn.cast(x, "int32"), "same dtype"),
    ],
)
def test_state_that_no_next_call_could_take_is_refused(shape, make, message):
    x = kf.placeholder(shape, name="x")
    with pytest.raises(kf.DefinitionError, match=message):
        kf.Model([x], [y := make(x)], state={x: y})


def test_attention_computes_whole_vectors_at_any_length_and_reads_nothing_past_it():
    length = kf.size("length", most=80, usual=64)
    tensors = [kf.placeholder((2, length, 8), name=name) for name in "qkv"]
    model = kf.Model(tensors, [nn.attention(*tensors)])
    module = kf.compile(model, threads=1)
    for count in (2, 17, 37, 63, 70):
        inputs = list(np.random.default_rng(count).standard_normal((3, 2, count, 8), np.float32))
        for outputs in run_guarded(module, inputs, 1, {"length": count}):
            np.testing.assert_allclose(outputs, model._graph.evaluate(inputs), atol=1e-5)
