"""Random workloads whose results are exact in any loop order.

Integers wrap, which is associative. Floats hold only whole numbers or NaN, and a bound on each value's size
keeps every sum within the dtype's precision.
"""

import math
from typing import NamedTuple

import kernelfarm as kf
import numpy as np
from kernelfarm.compiler.language.expression import Expression
from kernelfarm.compiler.language.sizes import capacity, is_sized
from kernelfarm.runtime.dtypes import DType

INPUT_BOUND = 7
_SIZES = [1, 2, 3, 3, 4, 5, 5, 7, 7, 8, 11, 13, 16, 17, 19, 37, 67]
_DTYPES = [*[DType.INT32] * 8, *[DType.FLOAT32] * 10, *DType]
_EXACT_UP_TO = {DType.BFLOAT16: 2**8, DType.FLOAT16: 2**11, DType.FLOAT32: 2**24, DType.FLOAT64: 2**30}
_MOST_ELEMENTS = 1200


class Term(NamedTuple):
    value: Expression
    bound: float  # Only a float's matters.


def random_workload(random):
    return _library_workload(random) if random.random() < 0.15 else Graph(random).workload()


def random_inputs(workload, random):
    numbers, arrays = np.random.default_rng(random.getrandbits(32)), []
    for tensor in workload.inputs:
        low, high = (0, 1) if tensor.dtype == "bool" else (-INPUT_BOUND, INPUT_BOUND)
        array = np.asarray(numbers.integers(low, high + 1, tensor.shape)).astype(tensor.dtype.numpy)
        if tensor.dtype.is_float and array.size > 20 and random.random() < 0.1:
            array.flat[random.randrange(array.size)] = math.nan
        arrays.append(array)
    return arrays


def _library_workload(random):
    m, n, k = (random.choice(_SIZES[:-1]) for _ in range(3))
    dtype = random.choice(["float32", "float32", "int8", "uint8", "int16", "float16"])
    image = [random.randint(1, 2), random.choice([2, 4]), random.choice([5, 7]), random.choice([5, 11, 19])]
    window = {"kernel": random.choice([2, 3]), "stride": random.randint(1, 2), "pad": random.randint(0, 1)}
    return random.choice(
        [
            lambda: kf.ops.matmul(m, n, k, dtype=dtype),
            lambda: kf.ops.quantized_matmul(m, n, k, scale=0.3),
            lambda: kf.ops.dense(m, n, k, activation="relu", dtype=dtype),
            lambda: kf.ops.conv2d(*image, 6, **window, groups=random.randint(1, 2), dtype=dtype),
            lambda: kf.ops.depthwise_conv2d(*image, **window, dilation=random.randint(1, 2), dtype=dtype),
            lambda: kf.ops.max_pool2d(*image, **window, dtype=dtype),
        ]
    )()


class Graph:
    def __init__(self, random):
        self.random = random
        self.dtype = random.choice(_DTYPES)
        self.bounds = {}

    def extents(self, count):
        return self.random.choices(_SIZES, k=count)

    def workload(self):
        random = self.random
        latest = self.new_input(self.extents(random.choice([1, 1, 2, 2, 2, 3])))
        for _ in range(random.choice([1, 2, 2, 3, 3, 4])):
            latest = self.new_stage(latest if random.random() < 0.85 else random.choice(list(self.bounds)))
        inputs = [tensor for tensor in self.bounds if tensor.body is None]
        stages = [tensor for tensor in self.bounds if tensor.body is not None]
        outputs = [tensor for tensor in stages if tensor is latest or random.random() < 0.12]
        return kf.Workload(inputs, outputs)

    def new_input(self, shape):
        dtype = self.dtype if self.random.random() < 0.9 else self.random.choice(_DTYPES)
        name, constant = f"I{len(self.bounds)}", self.random.random() < 0.25
        tensor = kf.placeholder(_shrunk(shape), dtype, name, constant=constant and not is_sized(*shape))
        self.bounds[tensor] = INPUT_BOUND
        return tensor

    def new_stage(self, source):
        """A stage whose axes come from walking each dimension of `source` in some pattern."""
        random = self.random
        while True:
            walks = [random.choice(_WALKS)(random, size) for size in source.shape]
            extents = [extent for spatial, _ in walks for extent in spatial]
            extents += self.extents(random.random() < 0.25)
            if math.prod(map(capacity, extents)) <= _MOST_ELEMENTS and len(extents) <= 4:
                break
        order = random.sample(range(len(extents)), len(extents)) if random.random() < 0.3 else None
        order = order or list(range(len(extents)))
        bounds = []

        def element(*index):
            own, reduced = iter([index[order.index(axis)] for axis in range(len(order))]), []

            def reduce_over(extent, start=0):
                reduced.append(kf.reduce_axis((start, start + extent), f"k{len(reduced)}"))
                return reduced[-1]

            place = [walk(*(next(own) for _ in spatial), reduce_over) for spatial, walk in walks]
            term = self.read(source, place)
            for _ in range(random.choice([0, 1, 1, 1, 2])):
                term = self.combined(term, self.operand([*index, *reduced], source, place), index)
            if random.random() < 0.2:
                term = self.changed(term)
            term = self.reduced(term, reduced, index) if reduced else term
            bounds.append(term.bound)
            return term.value

        stage = kf.compute([extents[axis] for axis in order], element, f"S{len(self.bounds)}")
        self.bounds[stage] = bounds[0]
        return stage

    def read(self, tensor, place):
        """An element, or a constant where the place lies outside the tensor."""
        inside = [
            (index >= 0) & (index < size)
            for index, size in zip(place, tensor.shape, strict=True)
            if hasattr(index, "form")
        ]
        element = tensor[tuple(place)]
        fill = kf.cast(self.random.choice([0, 0, 1]), tensor.dtype)
        return Term(kf.if_then_else(kf.logical_and(True, *inside), element, fill), self.bounds[tensor])

    def operand(self, axes, source, place):
        random, choice = self.random, self.random.random()
        if choice < 0.25:
            return self.read(source, [index + random.choice([0, 0, 1, -1, 2]) for index in place])
        if choice < 0.6 and axes:
            chosen = random.sample(axes, random.randint(1, min(len(axes), 3)))
            tensor = self.new_input([_extent(axis) for axis in chosen])
            return self.read(tensor, [axis - axis.form.low for axis in chosen])
        if choice < 0.7 and axes:
            return Term(self.index(axes, 5) + 0 * axes[0], 7)
        tensor = random.choice(list(self.bounds))
        return self.read(tensor, [self.index(axes, size, gathers=True) for size in tensor.shape])

    def index(self, axes, size, gathers=False):
        random = self.random
        if not axes:
            return random.randrange(size)
        a, b = random.choice(axes), random.choice(axes)
        if gathers and random.random() < 0.2:
            table = random.choice(list(self.bounds))
            found = self.read(table, [self.index(axes, extent) for extent in table.shape]).value
            dtype = random.choice(["int32", "int32", "int8", "uint8", "int64", "uint64"])
            return random.choice([kf.cast(found, dtype), kf.minimum(kf.maximum(a - 1, 0), size - 1)])
        patterns = [a, a, a] if gathers else []
        return random.choice(
            [*patterns, a % size, (a + 2 * b) % size, (a - b) // 2 % size, random.randrange(size)]
        )

    def combined(self, first, second, index):
        random = self.random
        dtype = first.value.dtype if first.value.dtype != "bool" else DType.INT32
        if dtype.bits < 32 and dtype.is_integer and random.random() < 0.5:
            dtype = DType.INT32
        (a, a_bound), (b, b_bound) = self.converted(first, dtype), self.converted(second, dtype)
        test = self.index(index, 3) < 1 if random.random() < 0.5 else a < b
        options = [Term(a + b, a_bound + b_bound), Term(a - b, a_bound + b_bound)]
        options += [Term(a * b, a_bound * b_bound)] * 3
        options += [
            Term(each, max(a_bound, b_bound)) for each in (kf.maximum(a, b), kf.if_then_else(test, a, b))
        ]
        if dtype.is_integer:
            options.append(Term(random.choice([a ^ b, a // b, a % b, a >> b]), 0))
        chosen = random.choice(options)
        return chosen if _is_exact(chosen) else options[6]

    def changed(self, term):
        if term.value.dtype.is_float and self.random.random() < 0.5:
            # At whole numbers, this is nowhere near a tie.
            return Term(kf.round(4 * kf.tanh(term.value)), 4)
        return self.converted(term, self.random.choice(_DTYPES))

    def converted(self, term, dtype):
        if term.value.dtype is dtype:
            return term
        if dtype.is_float and not (term.value.dtype.is_float and term.bound <= _EXACT_UP_TO[dtype]):
            return Term(kf.cast(kf.cast(term.value, "int32") % 11, dtype), 11)
        return Term(kf.cast(term.value, dtype), term.bound)

    def reduced(self, term, axes, index):
        random = self.random
        kind = random.choice([*["sum"] * 10, "max", "max", "min", "prod", "argmax", "argmin", "any", "all"])
        if kind.startswith("arg") and len(axes) > 1:
            kind = kind.removeprefix("arg")
        init = Term(None, 0)
        if random.random() < 0.2:
            tensor = random.choice(list(self.bounds))
            init = self.read(tensor, [self.index(index, size) for size in tensor.shape])
            init = self.converted(init, term.value.dtype)
        count = math.prod(axis.variable.capacity for axis in axes) if kind == "sum" else 1
        bound = term.bound * count + init.bound
        if kind == "prod" or not _is_exact(Term(term.value, bound)):
            # An odd factor loses no information as the product wraps.
            term = Term(kf.cast(term.value, "int32") | int(kind == "prod"), 0)
            init = init if init.value is None else self.converted(init, DType.INT32)
        return Term(getattr(kf, kind)(term.value, random.sample(axes, len(axes)), init=init.value), bound)


def _is_exact(term):
    return term.bound <= _EXACT_UP_TO.get(term.value.dtype, math.inf)


def _shrunk(shape):
    shape = list(shape)
    while math.prod(map(capacity, shape)) > _MOST_ELEMENTS:
        shape[shape.index(max(shape, key=capacity))] //= 2
    return shape


def _extent(axis):
    return next((variable.extent for variable in axis.form.variables), 1)


# A walk gives the extents of the spatial axes that it needs, and a function from those axes to an index.


def _plain(random, size):
    return [size], lambda i, reduce_over: i


def _reversed(random, size):
    return [size], lambda i, reduce_over: size - 1 - i


def _padded(random, size):
    before, after = random.randint(0, 3), random.randint(0, 2)
    return [before + size + after], lambda i, reduce_over: i - before


def _strided(random, size):
    stride = random.randint(2, 3)
    return [-(-size // stride)], lambda i, reduce_over: i * stride


def _repeated(random, size):
    times = random.randint(2, 3)
    return [size * times], lambda i, reduce_over: i // times


def _rotated(random, size):
    shift = random.randint(1, 5)
    return [size], lambda i, reduce_over: (i + shift) % size


def _folded(random, size):
    width = random.randint(2, 5)
    return [-(-size // width), width], lambda i, j, reduce_over: i * width + j


def _summed(random, size):
    return [], lambda reduce_over: reduce_over(size)


def _windowed(random, size):
    taps, stride, pad = random.randint(2, 4), random.randint(1, 2), random.randint(0, 1)
    steps = (size + 2 * pad - taps) // stride + 1
    steps = steps if capacity(steps) > 0 else 1
    return [steps], lambda i, reduce_over: i * stride + reduce_over(taps, -pad)


_WALKS = [
    *[_plain] * 7,
    *[_summed, _windowed] * 2,
    _summed,
    _reversed,
    _padded,
    _strided,
    _repeated,
    _rotated,
    _folded,
]
