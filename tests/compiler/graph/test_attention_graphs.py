"""Attention as exporters write it: MatMul, Softmax, IsNaN and Where, with a mask that is added."""

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.tuner.spaces.attention import find_attentions
from support.onnx_cases import by_onnxruntime, parsed

LENGTH, RANDOM = 130, np.random.default_rng(0)
SEEN = np.tri(LENGTH, dtype=bool)
LOWEST = np.finfo("float32").min
TEXT = """layer (float[1, {length}, 16] x, bool[{length}] real) => (float[1, 2, {length}, 8] y) {{
    q0 = MatMul(x, wq)  q1 = Add(q0, bq)  q2 = Reshape(q1, heads)  q3 = Transpose<perm=[0, 2, 1, 3]>(q2)
    k1 = MatMul(x, wk)  k2 = Reshape(k1, heads)  k3 = Transpose<perm=[0, 2, 3, 1]>(k2)
    v0 = MatMul(x, wv)  v1 = Add(v0, bv)  v2 = Reshape(v1, heads)  v = Transpose<perm=[0, 2, 1, 3]>(v2)
    q = Mul(q3, scale)  k = Mul(k3, scale)  scores = MatMul(q, k)
    {masking}
    p = Softmax(logits)  lost = IsNaN(p)  weights = Where(lost, fill, p)  y = MatMul(weights, v)
}}"""
ADDED = "logits = Add(scores, mask)"
PADDED = "both = And(mask, real)  bias = Where(both, zero, never)  logits = Add(scores, bias)"


def kernels(masking, mask, fill=0):
    """The model's kernels, once its result has been compared with onnxruntime's."""
    weights = {name: RANDOM.normal(0, 0.3, (16, 16)).astype("float32") for name in ("wq", "wk", "wv")}
    weights |= {name: RANDOM.normal(size=16).astype("float32") for name in ("bq", "bv")}
    numbers = {"scale": 0.6, "zero": 0, "never": -np.inf, "fill": fill}
    weights |= {name: np.float32(value) for name, value in numbers.items()}
    file = parsed(
        TEXT.format(masking=masking, length=len(mask)), heads=[1, len(mask), 2, 8], mask=mask, **weights
    )
    # The first queries then see no key at all.
    inputs = {"x": RANDOM.normal(size=(1, len(mask), 16)).astype("float32"), "real": np.arange(len(mask)) > 2}
    model = kf.Model.from_onnx(file)
    [expected] = by_onnxruntime(file, inputs)
    np.testing.assert_allclose(
        kf.compile(model, threads=1)(**inputs), expected, 0, 1e-5 * np.abs(expected).max()
    )
    return list(model._partition.workloads)


@pytest.mark.parametrize(
    ("masking", "mask", "is_skipped", "is_loaded"),
    [
        (ADDED, np.zeros(SEEN.shape, "float32"), False, False),
        (ADDED, np.where(SEEN, 0, LOWEST).astype("float32"), True, False),
        (ADDED, np.where(SEEN, RANDOM.normal(size=SEEN.shape), -np.inf).astype("float32"), True, True),
        # The first row is all the lowest float, and so weighs every key alike.
        (ADDED, np.where(np.tri(LENGTH, k=-1), 0, LOWEST).astype("float32"), False, True),
        (PADDED, SEEN, True, True),
    ],
    ids=["zeros", "causal", "causal with a bias", "an empty row", "causal with padding"],
)
def test_it_becomes_a_running_softmax(masking, mask, is_skipped, is_loaded):
    *_, kernel = kernels(masking, mask)
    [attention] = find_attentions(kernel)
    assert len(attention.sums) == 2 and attention.is_masked == is_skipped
    assert any(x.shape == SEEN.shape for x in kernel.inputs) == is_loaded


def test_the_projections_of_a_few_rows_are_merged():
    projection, _ = kernels(ADDED, np.zeros((20, 20), "float32"))
    assert projection.outputs[0].shape == (20, 48)


@pytest.mark.parametrize("has_bias", [False, True])
def test_projections_of_half_floats_are_merged_and_stay_narrow(has_bias):
    x = kf.placeholder((8, 16), "float16", "x")
    matrices = [kf.placeholder((16, 16), "float16") for _ in "qkv"]
    biases = [kf.placeholder((16,), "float16"), None, kf.placeholder((16,), "float16")]
    q, k, v = (kf.nn.dense(x, w, b if has_bias else None) for w, b in zip(matrices, biases, strict=True))
    tensors = [x, *matrices, *(biases[::2] if has_bias else ())]
    given, *weights = (RANDOM.normal(0, 0.3, each.shape).astype("float16") for each in tensors)
    y = kf.nn.attention(q, k, v)
    model = kf.Model([x], [y], weights=dict(zip(tensors[1:], weights, strict=True)))
    projection, _ = model._partition_for("cuda").workloads
    assert projection.outputs[0].shape == (8, 48)
    assert {each.dtype for each in (*projection.inputs[:2], *projection.outputs)} == {"float16"}
    expected = kf.build(kf.Workload(tensors, [y]))(given, *weights)
    np.testing.assert_allclose(kf.compile(model, "nvidia/t4", simulate=True)(given), expected, atol=1e-3)


def test_a_nan_that_becomes_anything_but_zero_is_left_in_place():
    assert not find_attentions(kernels(PADDED, SEEN, fill=0.5)[-1])[0].sums
