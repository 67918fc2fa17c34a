"""Random models with forks, joins, views and shared weights. A seed settles everything about one."""

import math
import random

import kernelfarm as kf
import numpy as np
from kernelfarm import nn

_LARGEST = 6000  # elements


class RandomGraph:
    """`model`, and `inputs` to call it with. Its values stay near 1, so one tolerance suits all."""

    def __init__(self, seed, operators=10):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.weights, self.given = {}, {}
        shape = self.random.choice(
            [(1, 8, 6, 4), (2, 3, 5, 5), (1, 6, 16), (2, 4, 12), (6, 8), (1, 16, 3, 4)]
        )
        self.tensors = [self.input(shape)]
        steps = [getattr(self, name) for name in dir(self) if name.startswith("_draw")]
        while len(self.tensors) <= operators:
            # Mostly a chain, and sometimes a fork from further back.
            x = self.tensors[-1] if self.random.random() < 0.75 else self.random.choice(self.tensors)
            y = self.random.choice(steps)(x)
            if y is not None and y is not x and math.prod(y.shape) <= _LARGEST:
                self.tensors.append(y)
        extra = self.random.sample([*self.tensors, *self.weights], self.random.randint(0, 2))
        results = {each.name: each for each in (*extra, self.tensors[-1])}
        self.model = kf.Model(list(self.given), list(results.values()), weights=self.weights)
        self.inputs = list(self.given.values())

    def expected(self):
        """By the reference, from the graph as it was defined."""
        return self.model._graph.evaluate(self.inputs)

    def assert_right(self, outputs):
        outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
        for actual, expected in zip(outputs, self.expected(), strict=True):
            np.testing.assert_allclose(actual, expected, atol=2e-4 * max(1, abs(expected).max()), strict=True)

    def input(self, shape, values=None):
        values = self.numbers.standard_normal(shape, np.float32) if values is None else values
        tensor = kf.placeholder(shape, values.dtype, name=f"input{len(self.given)}")
        self.given[tensor] = values
        return tensor

    def weight(self, *shape, low=-1.0):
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
        shape, left = [], math.prod(x.shape)
        for _ in range(self.random.randint(0, 3)):
            shape.append(self.random.choice([each for each in range(1, 17) if left % each == 0]))
            left //= shape[-1]
        return nn.reshape(x, self.random.sample([*shape, left], len(shape) + 1))

    def _draw_slice(self, x):
        axis, step = self.axis(x), self.random.choice([1, 2, -1])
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
        return nn.gather(x, self.input((5,), self.numbers.integers(0, x.shape[axis], 5)), axis=axis)
