"""Random models with forks, joins, views and shared weights. A seed settles everything about one."""

import math
import random

import kernelfarm as kf
import numpy as np
from kernelfarm import nn
from kernelfarm.compiler.graph.sized.state import only_appends
from kernelfarm.compiler.language.sizes import capacity, extent_at, is_sized, value_at
from kernelfarm.compiler.reference import evaluate
from kernelfarm.runtime.module.sizes import read_sizes

_LARGEST = 6000  # elements


class RandomGraph:
    """`model`, and `inputs` to call it with. Its values stay near 1, so one tolerance suits all.

    With `sized`, some extents are run-time sizes and some inputs are state. `draw_call` gives new inputs.
    """

    def __init__(self, seed, operators=10, sized=False):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.weights, self.given, self.state, self.sizes = {}, {}, {}, []
        shape = self.random.choice(
            [(1, 8, 6, 4), (2, 3, 5, 5), (1, 6, 16), (2, 4, 12), (6, 8), (1, 16, 3, 4)]
        )
        if sized:
            axes = [axis for axis in range(len(shape)) if (axis, len(shape)) not in ((1, 4), (1, 2), (2, 3))]
            varying = self.random.sample(axes, self.random.randint(1, len(axes)))
            shape = [
                self.size(extent + 2) if axis in varying else extent for axis, extent in enumerate(shape)
            ]
        self.tensors = [self.input(shape)]
        steps = [getattr(self, name) for name in dir(self) if name.startswith("_draw")]
        steps += [self._flattened, self._flattened, self._cache, self._memory] * sized
        while len(self.tensors) <= operators:
            # Mostly a chain, and sometimes a fork from further back.
            x = self.tensors[-1] if self.random.random() < 0.75 else self.random.choice(self.tensors)
            try:
                y = self.random.choice(steps)(x)
            except kf.DefinitionError:
                if not is_sized(*x.shape):
                    raise
                continue  # It needs a weight along a sized axis, or a shape that sizes cannot give.
            if y is not None and y is not x and math.prod(y.capacity) <= _LARGEST * (1 + 3 * sized):
                self.tensors.append(y)
        extra = self.random.sample([*self.tensors, *self.weights], self.random.randint(0, 2))
        results = {each.name: each for each in (*extra, self.tensors[-1], *self.state.values())}
        self.model = kf.Model(
            list(self.given), list(results.values()), weights=self.weights, state=self.state
        )
        self.inputs = list(self.given.values())
        if sized:
            self.draw_call(usual=True)

    def draw_call(self, usual=False):
        """Draw sizes that the model allows, often at an end of their range, and inputs that have them."""
        for _ in range(100):
            values = {
                each.name: self.random.choice([each.least, 1, each.most, *range(each.least, each.most + 1)])
                for each in self.sizes * (not usual)
            }
            if all(value_at(form, values) >= 0 for form in self.model._graph.requirements):
                break
        else:
            values = {}
        self.call_sizes = {each.name: values.get(each.name, each.usual) for each in self.sizes}
        self.inputs = [
            array[tuple(slice(extent_at(extent, values)) for extent in tensor.shape)].copy()
            for tensor, array in self.given.items()
        ]

    def size(self, most):
        usual, least = self.random.randint(max(most // 2, 1), most), self.random.choice([0, 0, 1])
        self.sizes.append(kf.size(f"n{len(self.sizes)}", least=least, most=most, usual=usual))
        return self.sizes[-1]

    def expected(self):
        """By the reference, from the graph as it was defined."""
        return self.model._graph.evaluate(self.inputs)

    def assert_right(self, outputs, known=None):
        outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
        for actual, expected in zip(outputs, known or self.expected(), strict=True):
            largest = abs(expected).max(initial=1, where=np.isfinite(expected))
            np.testing.assert_allclose(actual, expected, atol=2e-4 * largest, strict=True)

    def input(self, shape, values=None):
        if values is None:
            values = self.numbers.standard_normal(list(map(capacity, shape)), np.float32)
        tensor = kf.placeholder(shape, values.dtype, name=f"input{len(self.given)}")
        self.given[tensor] = values
        return tensor

    def weight(self, *shape, low=-1.0):
        if is_sized(*shape):
            raise kf.DefinitionError("a weight has a fixed shape")
        alike = [each for each in self.weights if each.shape == shape and self.weights[each].min() >= low]
        if alike and self.random.random() < 0.4:
            return self.random.choice(alike)
        tensor = kf.placeholder(shape, name=f"weight{len(self.weights)}")
        values = self.numbers.uniform(low, 1, shape) / math.sqrt(math.prod(shape[1:]))
        self.weights[tensor] = np.asarray(values, np.float32)
        return tensor

    def axis(self, x):
        return self.random.randrange(len(x.shape))

    def _draw_activation(self, x):
        return self.random.choice([nn.relu, nn.gelu, nn.silu, nn.tanh])(x)

    def _draw_arithmetic(self, x):
        other = self.weight(*(extent if self.random.random() < 0.3 else 1 for extent in x.shape))
        operands = self.random.sample([x, other], 2)
        return self.random.choice([nn.add, nn.subtract, nn.multiply])(*operands)

    def _draw_residual(self, x):
        alike = [each for each in self.tensors if math.prod(each.shape) == math.prod(x.shape)]
        return nn.add(x, nn.reshape(self.random.choice(alike), x.shape))

    def _draw_gate(self, x):
        return nn.multiply(x, nn.sigmoid(nn.mean(x, axis=self.axis(x), keepdims=True)))

    def _draw_dense(self, x):
        features = self.random.choice([1, 4, 8, 12, 16])
        y = nn.dense(x, self.weight(features, x.shape[-1]), self.random.choice([None, self.weight(features)]))
        return nn.divide(y, self.weight(features, low=0.5)) if self.random.random() < 0.3 else y

    def _draw_convolution(self, x):
        if not 3 <= len(x.shape) <= 4:
            return None
        channels, kernel = x.shape[1], self.random.choice([1, 3])
        groups = self.random.choice([1, 1, channels, math.gcd(channels, 2)])
        filters = groups * self.random.choice([1, 8] if groups > 2 else [2, 8])
        window = (kernel,) * (len(x.shape) - 2)
        stride = self.random.choice([1, 1, 2])
        if self.random.random() < 0.15:
            weight = self.weight(channels, filters // groups, *window)
            return nn.conv_transpose(x, weight, stride=stride, groups=groups)
        weight = self.weight(filters, channels // groups, *window)
        y = nn.conv(x, weight, self.weight(filters), stride=stride, pad=kernel // 2, groups=groups)
        if self.random.random() < 0.5:
            return y
        mean, scale, bias = (self.weight(filters) for _ in range(3))
        return nn.batch_norm(y, mean, self.weight(filters, low=0.5), scale, bias)

    def _draw_pool(self, x):
        pool = self.random.choice([nn.max_pool, nn.avg_pool])
        return pool(x, 3, stride=self.random.choice([1, 2]), pad=1) if 3 <= len(x.shape) <= 4 else None

    def _draw_norm(self, x):
        kind = self.random.randrange(4)
        if kind == 0 and len(x.shape) > 2:
            return nn.group_norm(x, groups=math.gcd(x.shape[1], 2), epsilon=0.1)
        if kind == 1:
            return nn.softmax(x, axis=self.axis(x))
        return self.random.choice([nn.layer_norm, nn.rms_norm])(x, self.weight(x.shape[-1]), epsilon=0.1)

    def _draw_attention(self, x):
        if len(x.shape) != 3:
            return None
        (batch, length, width), heads = x.shape, self.random.choice([1, 2])
        merged = nn.dense(x, self.weight(3 * heads * 4, width), self.weight(3 * heads * 4))
        query, key, value = (
            nn.transpose(nn.reshape(each, (batch, length, heads, 4)), (0, 2, 1, 3))
            for each in nn.split(merged, 3, axis=2)
        )
        if self.random.random() < 0.5:
            mixed = nn.attention(query, key, value, causal=self.random.random() < 0.5)
        else:
            mixed = nn.matmul(nn.softmax(nn.matmul(query, nn.transpose(key, (0, 1, 3, 2)))), value)
        return nn.reshape(nn.transpose(mixed, (0, 2, 1, 3)), (batch, length, -1))

    def _draw_transpose(self, x):
        return nn.transpose(x, self.random.sample(range(len(x.shape)), len(x.shape)))

    def _draw_reshape(self, x):
        if is_sized(*x.shape):
            first, last = sorted([self.axis(x), self.axis(x)])
            parts = self.random.sample(x.shape[first : last + 1], last + 1 - first)
            cut = self.random.randint(0, len(parts))
            return nn.reshape(x, (*x.shape[:first], *parts[:cut], -1, *x.shape[last + 1 :]))
        shape, left = [], math.prod(x.shape)
        for _ in range(self.random.randint(0, 3)):
            shape.append(self.random.choice([each for each in range(1, 17) if left % each == 0]))
            left //= shape[-1]
        return nn.reshape(x, self.random.sample([*shape, left], len(shape) + 1))

    def _draw_slice(self, x):
        axis, step = self.axis(x), self.random.choice([1, 2, -1])
        if is_sized(x.shape[axis]):
            return nn.slice(x, self.random.choice([None, 1, -1]), None, step=step, axis=axis)
        return nn.slice(x, self.random.randrange(x.shape[axis]), None, step=step, axis=axis)

    def _draw_repeat(self, x):
        axis = self.axis(x)
        copies = nn.broadcast_to(nn.unsqueeze(x, axis + 1), (*x.shape[: axis + 1], 2, *x.shape[axis + 1 :]))
        return nn.flatten(copies, start=axis, end=axis + 1)

    def _draw_concat(self, x):
        other = self.random.choice([each for each in self.tensors if each.shape == x.shape])
        return nn.concat([x, nn.relu(other)], axis=self.axis(x))

    def _draw_pad(self, x):
        widths = [(self.random.randint(0, 1), self.random.randint(0, 1)) for _ in x.shape]
        return nn.pad(x, widths, mode=self.random.choice(["constant", "edge"]))

    def _draw_gather(self, x):
        axis = self.axis(x)
        return nn.gather(x, self.input((5,), self.numbers.integers(0, x.capacity[axis], 5)), axis=axis)

    def _flattened(self, x):
        """As exporters write a dense layer: on rows, between two reshapes."""
        rows = nn.reshape(x, (-1, x.shape[-1]))
        for _ in range(self.random.randint(1, 2)):
            rows = self.random.choice([self._draw_dense, self._draw_activation, self._draw_norm])(rows)
        return nn.reshape(rows, (*x.shape[:-1], -1))

    def _cache(self, x):
        axis = self.axis(x)
        past = self.input([self.size(5) if each == axis else n for each, n in enumerate(x.shape)])
        self.state[past] = nn.concat([past, x], axis=axis, name=f"{past.name}_new")
        return self.random.choice([self.state[past], self.state[past], past])

    def _memory(self, x):
        old = self.input(x.shape)
        read = self.random.choice([old, nn.slice(old, step=-1, axis=self.axis(x)), nn.softmax(old)])
        self.state[old] = nn.add(read, x, name=f"{old.name}_new")
        return self.random.choice([self.state[old], nn.multiply(old, self.state[old])])


def by_kernels(model, inputs):
    """Each kernel by the reference, in turn. State is written over its old value, as it is in a call."""
    partition, graph = model._partition, model._graph
    sizes = dict(
        zip((each.name for each in model.sizes), read_sizes(partition.signature, inputs), strict=True)
    )
    values = {**partition.weights, **dict(zip(partition.inputs, map(np.copy, inputs), strict=True))}
    replaced = {partition.outputs[each]: graph.updates.get(each.name) for each in partition.outputs}
    for piece, place in partition.places.items():
        shape = [extent_at(extent, sizes) for extent in place.whole.shape]
        whole = values.setdefault(place.whole, np.zeros(shape, piece.dtype.numpy))
        span = slice(place.start, place.start + piece.shape[place.dimension])
        values[piece] = whole[(*[slice(None)] * place.dimension, span)]
    for call in partition.calls:
        own = {
            size.name: extent_at(value, sizes)
            for size, value in zip(call.workload.sizes, call.sizes, strict=True)
        }
        shapes = [[extent_at(extent, own) for extent in each.shape] for each in call.workload.inputs]
        arrays = [values[each].reshape(shape) for each, shape in zip(call.inputs, shapes, strict=True)]
        [result] = evaluate(call.workload, arrays, own)
        if call.output in partition.places:
            values[call.output][...] = result.reshape(values[call.output].shape)
        else:
            values[call.output] = result
        if (old := replaced.get(call.output)) and not only_appends(call.workload):
            values[old][...] = np.nan
    return [
        values[tensor].reshape([extent_at(extent, sizes) for extent in output.shape])
        for output, tensor in partition.outputs.items()
    ]
