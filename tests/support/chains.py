"""Chains of layers, as one workload and layer by layer, for the search's tests and benchmarks/chains.py.

A layer is a function of its input and of `weight(*shape)`, which makes a constant input.
"""

import itertools

import kernelfarm as kf


def stencil(x, weight):
    def mean(i, j):
        return (x[i, j + 1] + x[i + 1, j] + x[i + 1, j + 1] + x[i + 1, j + 2] + x[i + 2, j + 1]) * 0.2

    return kf.compute((x.shape[0] - 2, x.shape[1] - 2), mean)


def convolution(x, weight):
    return kf.nn.relu(kf.nn.conv(x, weight(x.shape[1], x.shape[1], 3, 3), pad=1))


def pointwise(x, weight):
    return kf.nn.relu(kf.nn.conv(x, weight(x.shape[1], x.shape[1], 1, 1)))


def depthwise(x, weight):
    return kf.nn.conv(x, weight(x.shape[1], 1, 3, 3), pad=1, groups=x.shape[1])


def max_pool(x, weight):
    return kf.nn.max_pool(x, 3, stride=1, pad=1)


def average_pool(x, weight):
    return kf.nn.avg_pool(x, 3, stride=1, pad=1)


def dense(x, weight):
    return kf.nn.dense(x, weight(x.shape[1], x.shape[1]), weight(x.shape[1]), activation="gelu")


def layer_norm(x, weight):
    return kf.nn.layer_norm(x, weight(x.shape[1]), weight(x.shape[1]))


def softmax(x, weight):
    return kf.nn.softmax(x)


def residual(x, weight):
    return kf.nn.add(x, pointwise(depthwise(x, weight), weight))


def branches(x, weight):
    return kf.nn.add(pointwise(x, weight), max_pool(x, weight))


#: Each chain's layers, which it repeats, and its input's shape for a given length.
CHAINS = {
    "stencils": ([stencil], lambda length: (40 + 2 * length, 44 + 2 * length)),
    "large stencils": ([stencil], lambda length: (700 + 2 * length, 900 + 2 * length)),
    "convolutions": ([convolution], lambda length: (1, 16, 28, 28)),
    "pools": ([max_pool, average_pool], lambda length: (1, 16, 56, 56)),
    "dense": ([dense], lambda length: (32, 192)),
    "mixed images": ([convolution, max_pool, depthwise, pointwise], lambda length: (1, 24, 20, 20)),
    "mixed rows": ([dense, layer_norm, dense, softmax], lambda length: (48, 128)),
    "forks and joins": ([residual, branches], lambda length: (1, 32, 28, 28)),
}


def _workload(layers, shape):
    """`layers` are pairs of a position in the chain, which names the weights, and a layer."""
    inputs = [result := kf.placeholder(shape, name="x")]
    for position, layer in layers:
        names = (f"weight{position}_{number}" for number in itertools.count())

        def weight(*shape, names=names):
            inputs.append(kf.placeholder(shape, name=next(names), constant=True))
            return inputs[-1]

        result = layer(result, weight)
    return kf.Workload(inputs, [result])


def whole_chain(name, length):
    layers, shape = CHAINS[name]
    return _workload(zip(range(length), itertools.cycle(layers)), shape(length))


def layers_alone(name, length):
    layers, shape = CHAINS[name][0], CHAINS[name][1](length)
    for layer in zip(range(length), itertools.cycle(layers)):
        yield (workload := _workload([layer], shape))
        shape = workload.outputs[0].shape
