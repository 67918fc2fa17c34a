"""Products on matrix tiles. Where the processor has none, the same loops run on its vector unit."""

import random

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm import nn
from kernelfarm.compiler.reference import evaluate
from kernelfarm.compiler.variants.choices import shortlist
from kernelfarm.compiler.variants.matrices import Matrices, with_matrices
from kernelfarm.compiler.variants.products import find_product
from kernelfarm.tuner.search import first_choice
from kernelfarm.tuner.search.points import Points

WITH_TILES = kf.Target.parse("llvm -mtriple=x86_64-linux-gnu -mcpu=sapphirerapids -amx=1")
NATIVE = kf.Target.parse("native")


def dense(data, weight, total, rows=70, columns=40, terms=100):
    x, w = kf.placeholder((rows, terms), data), kf.placeholder((columns, terms), weight, constant=True)
    k = kf.reduce_axis(terms)
    y = kf.compute(
        (rows, columns), lambda i, j: kf.sum(kf.cast(x[i, k], total) * kf.cast(w[j, k], total), axis=k)
    )
    return kf.Workload([x, w], [nn.relu(y)])


def strided_convolution():
    x, w = kf.placeholder((15, 13, 12), "uint8"), kf.placeholder((33, 3, 3, 12), "int8", constant=True)
    window = dy, dx, c = kf.reduce_axis(3), kf.reduce_axis(3), kf.reduce_axis(12)

    def element(i, j, f):
        return kf.sum(
            kf.cast(x[2 * i + dy, 2 * j + dx, c], "int32") * kf.cast(w[f, dy, dx, c], "int32"), axis=window
        )

    return kf.Workload([x, w], [kf.compute((7, 6, 33), element)])


CASES = {
    "tdpbusd": (strided_convolution, 0),
    "tdpbsud": (lambda: dense("int8", "uint8", "int32", terms=64), 0),
    "tdpbf16ps": (lambda: dense("float32", "float32", "float32"), 2e-5),
}


def on_tiles(workload):
    return with_matrices(Matrices.of(find_product(workload)))


@pytest.mark.parametrize("instruction", CASES)
def test_a_variant_compiles_to_its_instruction_and_says_that_it_needs_tiles(instruction):
    module = kf.build(first_choice(on_tiles(CASES[instruction][0]()), WITH_TILES, 1), WITH_TILES)
    assert instruction in module.source("asm")
    with pytest.raises(kf.TargetError, match="no matrix tiles"):
        kf.Target.parse(WITH_TILES.identity).check_runs(module.target)


def test_other_code_needs_no_tiles_and_the_identity_is_the_same():
    without = kf.Target.parse("llvm -mtriple=x86_64-linux-gnu -mcpu=sapphirerapids")
    assert without.identity == WITH_TILES.identity
    without.check_runs(kf.build(kf.ops.matmul(4, 4, 4), WITH_TILES).target)


@pytest.mark.parametrize("instruction", CASES)
def test_a_variant_computes_its_kernel(instruction):
    make, error = CASES[instruction]
    direct, generator = make(), np.random.default_rng(0)
    inputs = [
        generator.uniform(-128, 256, each.shape).astype(np.int16).astype(each.dtype.numpy)
        for each in direct.inputs
    ]
    inputs = [each * generator.random(each.shape, np.float32) if error else each for each in inputs]
    [expected] = evaluate(direct, inputs)
    points = Points(on_tiles(direct), None, NATIVE, 2)
    for point in [points.at({}), points.at_random(random.Random(1))][: 1 + NATIVE.matrix_tiles]:
        actual = kf.build(points.schedule(point), threads=2)(*inputs)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=error * expected.max())


def test_split_floats_are_never_trusted_and_integers_are():
    floats = shortlist(own := dense("float32", "float32", "float32", 128, 256, 256), WITH_TILES)
    assert floats.trusted == (own,) and floats.approximate == on_tiles(own)
    assert shortlist(own, WITH_TILES, is_strict=True).approximate is None
    integers = dense("uint8", "int8", "int32", 128, 256, 256)
    assert shortlist(integers, WITH_TILES, is_strict=True).trusted[0] == on_tiles(integers)
