import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.compiler.language.magnitudes import magnitude
from kernelfarm.compiler.reference import evaluate

AVX2, DEPTH, FEATURES = "x86-64-avx2", 72, 40


def layers(data_dtype, *, rows=5, **weights):
    x, k = kf.placeholder((rows, DEPTH), data_dtype, "x"), kf.reduce_axis(DEPTH)

    given = {
        kf.placeholder(each.shape, str(each.dtype), name, constant=True): each
        for name, each in weights.items()
    }

    def layer(w):
        return kf.compute(
            (rows, FEATURES),
            lambda i, j: kf.sum(kf.cast(x[i, k], "int32") * kf.cast(w[k, j], "int32"), k),
            f"{w.name}_sums",
        )

    return kf.Model([x], list(map(layer, given)), weights=given)


def extremes(dtype, low, high):
    weights = np.random.default_rng(0).integers(low, high, (DEPTH, FEATURES), endpoint=True).astype(dtype)
    weights[:, 0], weights[:, 1] = low, high
    return weights


@pytest.mark.parametrize(
    ("data_dtype", "dtype", "bounds", "fits"),
    [
        ("uint8", "int8", (-64, 64), True),
        ("int8", "int8", (-64, 64), True),
        ("uint8", "uint8", (0, 127), True),
        ("uint8", "int8", (-65, 64), False),
        ("uint8", "int8", (-64, 65), False),
        ("int8", "uint8", (0, 128), False),
    ],
)
def test_bytes_are_summed_in_pairs_only_where_that_cannot_saturate(data_dtype, dtype, bounds, fits):
    weights = extremes(dtype, *bounds)
    model = layers(data_dtype, w=weights, rows=kf.size("rows", most=64, usual=5) if dtype == "uint8" else 5)
    assert ("vpmaddubsw" in kf.compile(model, AVX2, threads=1).source("asm")) == fits
    x = np.random.default_rng(1).integers(0, 256, (5, DEPTH)).astype(data_dtype)
    x[0], x[1] = np.iinfo(data_dtype).min, np.iinfo(data_dtype).max
    target = AVX2 if kf.Target.parse("native").has("avx2") else "native"
    np.testing.assert_array_equal(kf.compile(model, target)(x), x.astype(np.int32) @ weights)


def test_one_layer_with_wide_weights_keeps_its_like_from_the_variant():
    model = layers("uint8", small=extremes("int8", -64, 64), wide=extremes("int8", -128, 127))
    plan = kf.compile(model, AVX2).plan
    assert len({step.kernel for step in plan.steps}) == 1 and "7bit" not in plan.steps[0].kernel


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(
    "formula",
    [
        lambda x: x & 15,
        lambda x: x >> 4,
        lambda x: kf.minimum(kf.maximum(x, 3), 64),
        lambda x: kf.if_then_else(x > 99, x >> 4, x & 31),
        lambda x: kf.cast(kf.maximum(kf.cast(x, "int8"), -1), "uint8"),
        lambda x: kf.cast(x >> 1, "int32"),
    ],
)
def test_a_magnitude_is_the_largest_value_reached(formula, dtype):
    x = kf.placeholder((256,), dtype, "x")
    y = kf.compute((256,), lambda i: formula(x[i]), "y")
    (values,) = evaluate(kf.Workload([x], [y]), [np.arange(256).astype(dtype)])
    assert magnitude(y[0]) == abs(values.astype(int)).max()
