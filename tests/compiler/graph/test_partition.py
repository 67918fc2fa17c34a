"""Which stages share a kernel, and that the kernels together compute the model."""

import sys

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm import nn
from support.random_graphs import RandomGraph, by_kernels


class Network:
    """Makes weights as they are asked for, and checks the partition of whatever is built on them."""

    def __init__(self, *shape):
        self.random, self.weights = np.random.default_rng(0), {}
        self.x = kf.placeholder(shape, name="x")

    def weight(self, *shape, low=-1):
        tensor = kf.placeholder(shape)
        self.weights[tensor] = np.asarray(self.random.uniform(low, 1, shape) / shape[-1] ** 0.5, np.float32)
        return tensor

    def dense(self, x, features):
        return nn.dense(x, self.weight(features, x.shape[-1]), self.weight(features))

    def conv(self, x, filters, kernel=3, **options):
        channels = x.shape[1] // options.get("groups", 1)
        y = nn.conv2d(x, self.weight(filters, channels, kernel, kernel), pad=kernel // 2, **options)
        mean, scale, bias = (self.weight(filters) for _ in range(3))
        return nn.batch_norm(y, mean, self.weight(filters, low=0.5), scale, bias)

    def partition(self, *outputs):
        model = kf.Model([self.x], outputs, weights=self.weights)
        inputs = [self.random.standard_normal(self.x.shape, np.float32)]
        for actual, expected in zip(by_kernels(model, inputs), model._graph.evaluate(inputs), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-4 * abs(expected).max())
        return model._partition


def reductions(call):
    return sum(tensor.reduction is not None for tensor in call.workload.tensors)


@pytest.mark.parametrize("first", range(0, 100, 25))
def test_the_kernels_of_random_graphs_compute_the_graph(first):
    for seed in range(first, first + 25):
        graph = RandomGraph(seed)
        graph.assert_right(by_kernels(graph.model, graph.inputs))
        for workload in graph.model._partition.workloads:
            assert kf.Workload.from_json(workload.to_json()) == workload, seed


def test_a_residual_network_is_one_kernel_a_layer_with_channels_last():
    net = Network(1, 3, 10, 12)
    y = nn.relu(net.conv(net.x, 16))
    for _ in range(3):
        y = nn.relu(nn.add(y, net.conv(nn.relu(net.conv(y, 16, groups=16)), 16, kernel=1)))
    partition = net.partition(net.dense(nn.flatten(nn.global_avg_pool(y), start=1), 5))
    assert [reductions(call) for call in partition.calls] == [1] * 9
    assert [call.output.shape for call in partition.calls[:7]] == [(10, 12, 16)] * 7
    assert list(partition.workloads.values()) == [1, 3, 3, 1, 1]
    assert {origin.operator for origin in partition.calls[2].origins} == {"conv", "batch_norm", "add", "relu"}


def test_batch_norm_folds_into_the_weights():
    net = Network(1, 8, 5, 5)
    partition = net.partition(net.conv(net.x, 8))
    assert sorted(each.size for each in partition.weights.values()) == [8, 8 * 8 * 9]
    assert partition.calls[0].workload.operations == 8 * 25 * (2 * 8 * 9 + 1)


def test_a_weight_that_two_layers_share_is_not_scaled_into_two():
    net = Network(4, 16)
    weight, y = net.weight(16, 16), net.x
    for _ in range(2):
        y = nn.multiply(nn.dense(y, weight), net.weight(16))
    assert sum(each.size == 256 for each in net.partition(y).weights.values()) == 1


def test_a_pointwise_convolution_is_the_kernel_of_a_dense_layer():
    image, rows = Network(1, 3, 4, 5), Network(20, 7)
    by_pixel = image.conv(image.conv(image.conv(image.x, 16), 24, kernel=1), 8)
    by_row = rows.dense(rows.dense(rows.dense(rows.x, 16), 24), 8)
    assert image.partition(by_pixel).calls[1].workload == rows.partition(by_row).calls[1].workload


def layer_norm_by_nodes(x, weight, bias):
    centred = nn.subtract(x, nn.mean(x, axis=-1, keepdims=True))
    variance = nn.mean(nn.power(centred, 2), axis=-1, keepdims=True)
    return nn.add(
        nn.multiply(nn.divide(centred, nn.elementwise(kf.sqrt, nn.add(variance, 1e-5))), weight), bias
    )


@pytest.mark.parametrize("norm", [nn.layer_norm, layer_norm_by_nodes])
@pytest.mark.parametrize("batch", [1, 2])
def test_an_encoder_layer_has_no_kernel_for_a_view_or_an_activation(norm, batch):
    net = Network(batch, 6, 16)
    y = net.dense(net.x, 16)
    for _ in range(2):
        query, key, value = (
            nn.transpose(nn.reshape(net.dense(y, 16), (batch, 6, 2, 8)), (0, 2, 1, 3)) for _ in range(3)
        )
        scores = nn.matmul(nn.multiply(query, 0.35), nn.transpose(key, (0, 1, 3, 2)))
        heads = nn.transpose(nn.matmul(nn.softmax(scores), value), (0, 2, 1, 3))
        y = norm(nn.add(y, net.dense(nn.reshape(heads, y.shape), 16)), net.weight(16), net.weight(16))
        y = norm(nn.add(y, net.dense(nn.gelu(net.dense(y, 32)), 16)), net.weight(16), net.weight(16))
    partition = net.partition(y)
    assert [reductions(call) for call in partition.calls] == [1, *[1, 4, 1, 2, 1, 1, 2] * 2]
    # The first layer; the merged projections; attention; the one after it; the two wide layers; the norm.
    assert len(partition.workloads) == 7


def test_a_reshape_costs_no_kernel_and_an_output_that_is_an_input_costs_one():
    net = Network(2, 3, 4)
    flat = nn.reshape(net.dense(nn.reshape(net.x, (4, 6)), 8), (2, 16), name="flat")
    assert len(net.partition(flat).calls) == 1
    partition = net.partition(flat, net.x, nn.flatten(flat, name="again"))
    assert len(partition.calls) == 3
    assert len(set(partition.outputs.values())) == 3


def test_work_on_weights_is_done_ahead_and_a_broadcast_is_never_stored():
    net = Network(8)
    table = nn.softmax(nn.slice(net.weight(100, 8), 0, 4))
    vast = nn.broadcast_to(net.weight(8), (10**9, 8))
    model = kf.Model([net.x], [nn.add(nn.add(net.x, table), nn.slice(vast, 5, 9))], weights=net.weights)
    [call] = model._partition.calls
    assert reductions(call) == 0
    assert sorted(each.size for each in model._partition.weights.values()) == [8, 32]


def test_forks_and_joins_do_not_double_an_expression():
    net = Network(5)
    y = net.x
    for _ in range(60):
        y = nn.subtract(nn.tanh(y), nn.sigmoid(y))
    assert sum(call.workload.operations for call in net.partition(y).calls) == 5 * 60 * 3


def test_the_work_of_partitioning_grows_with_the_stages():
    def function_calls(layers):
        net = Network(3, 8)
        y = net.x
        for _ in range(layers):
            y = nn.reshape(nn.transpose(nn.add(y, nn.relu(net.dense(nn.layer_norm(y), 8)))), y.shape)
        model, calls = kf.Model([net.x], [y], weights=net.weights), []
        sys.setprofile(lambda *_: calls.append(None))
        try:
            assert len(model._partition.calls) >= layers
        finally:
            sys.setprofile(None)
        return len(calls)

    assert function_calls(60) < 3.2 * function_calls(20)


def test_a_decoder_step_neither_scales_nor_repeats_its_cache():
    net = Network(2, 10, 8)
    query, scale = nn.reshape(nn.slice(net.x, 0, 3, axis=1), (6, 1, 8)), net.weight(1)
    cache = nn.reshape(nn.broadcast_to(nn.unsqueeze(net.x, 1), (2, 3, 10, 8)), (6, 10, 8))
    scores = nn.matmul(nn.multiply(query, scale), nn.multiply(scale, nn.transpose(cache, (0, 2, 1))))
    partition = net.partition(nn.matmul(nn.softmax(scores), cache))
    assert [call.output.shape for call in partition.calls] == [(2, 3, 8), (6, 8)]


@pytest.mark.parametrize(("dtype", "normal", "subnormal"), [("float32", -80, -100), ("float64", -700, -720)])
def test_a_softmax_in_a_model_has_no_subnormal_weights(dtype, normal, subnormal):
    x = kf.placeholder((2, 4), dtype, name="x")
    scores = np.array([[0, normal, subnormal, -np.inf], [0, np.nan, subnormal, 0]], dtype)
    weights = kf.compile(kf.Model([x], [nn.softmax(x)]), threads=1)(scores)
    np.testing.assert_allclose(weights, [[1, np.exp(normal), 0, 0], [np.nan] * 4], rtol=1e-5)


@pytest.mark.parametrize(("width", "is_split"), [(2, False), (4, True), (10, True), (16, False)])
def test_groups_that_fill_no_whole_vectors_get_an_axis(width, is_split):
    net = Network(1, 6, 5, 5)
    partition = net.partition(net.conv(nn.relu(net.conv(net.x, 3 * width, groups=3)), 8, kernel=1))
    assert sorted(partition.calls[0].output.shape) == sorted(
        [5, 5, 3, width] if is_split else [5, 5, 3 * width]
    )


def test_a_pixel_shuffle_leaves_its_convolution_the_filters_innermost():
    net = Network(1, 3, 5, 6)
    blocks = nn.reshape(net.conv(net.x, 32), (8, 2, 2, 5, 6))
    partition = net.partition(nn.reshape(nn.transpose(blocks, (0, 3, 1, 4, 2)), (8, 10, 12)))
    assert [call.output.shape for call in partition.calls] == [(5, 6, 32), (8, 5, 2, 6, 2)]


def test_an_infinite_scale_is_not_folded_into_the_weights():
    x, weight, divisor = kf.placeholder((2, 2), name="x"), kf.placeholder((2, 2)), kf.placeholder((2,))
    weights = {weight: np.float32([[2, -1], [2, -1]]), divisor: np.float32([0, 2])}
    model = kf.Model([x], [nn.divide(nn.dense(x, weight), divisor)], weights=weights)
    assert kf.compile(model, threads=1)(np.ones((2, 2), np.float32)).tolist() == [[np.inf, 0.5]] * 2


def test_an_input_that_several_layers_read_is_converted_once():
    net = Network(1, 16, 10, 12)
    shared = nn.relu(net.x)
    partition = net.partition(nn.mean(nn.add(net.conv(shared, 24), net.conv(shared, 24, 5)), axis=(2, 3)))
    assert partition.calls[0].output.shape == (10, 12, 16)
