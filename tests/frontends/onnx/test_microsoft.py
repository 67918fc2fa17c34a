"""onnxruntime's own operators: in the files that its tools write, and with their other options."""

import kernelfarm as kf
import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from support import hub
from support.onnx_cases import by_onnxruntime, compiled, parsed

RANDOM = np.random.default_rng(0)


def floats(*shape, scale=1.0):
    return RANDOM.standard_normal(shape, np.float32) * np.float32(scale)


def octets(*shape):
    return RANDOM.integers(0, 256, shape, np.uint8)


def assert_matches(path, inputs, operators, tolerance=1e-5):
    """The file has these operators, and each error is within a share of the greatest result."""
    assert set(operators.split()) - {node.op_type for node in onnx.load(path).graph.node} == set()
    results = compiled(path, *inputs.values(), sizes={name: each.shape for name, each in inputs.items()})
    for result, expected in zip(results, by_onnxruntime(path, inputs), strict=True):
        np.testing.assert_allclose(
            result, expected, rtol=0, atol=tolerance * abs(expected).max(), strict=True
        )


def saved(model, path):
    # The tools refuse a model that imports other domains.
    del model.opset_import[1:]
    onnx.save(model, path)
    return path


def optimised_by_session(source):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(source.with_suffix(".optimised.onnx"))
    onnxruntime.InferenceSession(source, options)
    return options.optimized_model_filepath


def optimised_as_bert(source, path, **options):
    from onnxruntime.transformers import fusion_options, optimizer

    fusions = fusion_options.FusionOptions("bert")
    vars(fusions).update(options)
    model = optimizer.optimize_model(str(source), "bert", opt_level=0, optimization_options=fusions)
    model.save_model_to_file(str(path))
    return path


def with_packed_weights(source, path, **options):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(onnx.load(source), **options)
    quantiser.process()
    quantiser.model.save_model_to_file(str(path))
    return path


@pytest.fixture
def classifier(tmp_path):
    model = parsed(
        """g (float[1, 4, 8, 8] x) => (float[1, 6] y) {
            a = Conv<pads=[1, 1, 1, 1]>(x, w, b)   r = LeakyRelu<alpha=0.1>(a)   s = Add(r, x)
            gate = Sigmoid(s)   m = Mul(s, gate)   both = Concat<axis=1>(m, x)
            p = AveragePool<kernel_shape=[2, 2], strides=[2, 2]>(both)   q = GlobalAveragePool(p)
            f = Flatten(q)   h = Gemm<transB=1>(f, u, c)   t = Tanh(h)   y = Softmax(t) }""",
        17,
        w=floats(4, 4, 3, 3, scale=0.3),
        b=floats(4),
        u=floats(6, 8),
        c=floats(6),
    )
    return saved(model, tmp_path / "classifier.onnx")


IMAGE = {"x": floats(1, 4, 8, 8)}


@pytest.mark.parametrize(("kind", "per_channel"), [("QUInt8", False), ("QInt8", True)])
def test_a_statically_quantised_file(classifier, tmp_path, kind, per_channel):
    class Images(quantization.CalibrationDataReader):
        remaining = iter([IMAGE, {"x": -IMAGE["x"]}])

        def get_next(self):
            return next(self.remaining, None)

    quantization.quantize_static(
        classifier,
        path := tmp_path / "quantised.onnx",
        Images(),
        quant_format=quantization.QuantFormat.QOperator,
        activation_type=quantization.QuantType[kind],
        per_channel=per_channel,
    )
    operators = """QLinearConv QLinearLeakyRelu QLinearAdd QLinearSigmoid QLinearMul QLinearConcat
        QLinearAveragePool QLinearGlobalAveragePool QGemm QLinearSoftmax"""
    assert_matches(path, IMAGE, operators, tolerance=0.015)


def test_a_file_that_a_session_optimised(classifier):
    assert_matches(optimised_by_session(classifier), IMAGE, "FusedConv FusedGemm QuickGelu")


@pytest.fixture
def encoder(tmp_path):
    """One layer of BERT, as PyTorch exports it."""
    heads = "".join(
        f"{n}1 = MatMul(e, w{n})  {n}2 = Add(b{n}, {n}1)  {n}3 = Reshape({n}2, split)"
        f"  {n} = Transpose<perm={order}>({n}3)  "
        for n, order in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
    )
    model = parsed(
        f"""g (int64[2, 5] input_ids, int64[2, 5] attention_mask) => (float[2, 5, 32] y) {{
            e1 = Gather(words, input_ids)   e2 = Gather(places, positions)   e3 = Add(e1, e2)
            e = LayerNormalization<axis=-1>(e3, gamma, beta)   {heads}
            m1 = Unsqueeze(attention_mask, first)   m2 = Unsqueeze(m1, second)   m3 = Cast<to=1>(m2)
            m4 = Sub(one, m3)   m = Mul(m4, far)
            s1 = MatMul(q, k)   s2 = Div(s1, four)   s3 = Add(s2, m)   s = Softmax<axis=-1>(s3)
            c1 = MatMul(s, v)   c2 = Transpose<perm=[0, 2, 1, 3]>(c1)   c = Reshape(c2, joined)
            o1 = MatMul(c, wo)   o2 = Add(bo, o1)   o3 = Add(o2, e)
            o = LayerNormalization<axis=-1>(o3, gamma, beta)
            u1 = MatMul(o, wu)   u = Add(bu, u1)
            g1 = Div(u, root)   g2 = Erf(g1)   g3 = Add(g2, one)   g4 = Mul(u, g3)   g = Mul(g4, half)
            d1 = MatMul(g, wd)   d2 = Add(bd, d1)   d3 = Add(d2, o)
            y = LayerNormalization<axis=-1>(d3, gamma, beta) }}""",
        17,
        **{f"w{name}": floats(32, 32, scale=0.2) for name in "qkvoud"},
        **{name: floats(32) for name in ("bq", "bk", "bv", "bo", "bu", "bd", "gamma", "beta")},
        **dict(
            zip(["one", "far", "four", "half", "root"], np.float32([1, -1e4, 4, 0.5, 2**0.5]), strict=True)
        ),
        words=floats(20, 32),
        places=floats(8, 32),
        positions=[list(range(5))],
        split=[0, 0, 2, 16],
        joined=[0, 0, 32],
        first=[1],
        second=[2],
    )
    return saved(model, tmp_path / "encoder.onnx")


TOKENS = {"input_ids": RANDOM.integers(0, 20, (2, 5)), "attention_mask": np.int64(np.arange(5) < [[5], [3]])}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "operators"),
    [
        ({}, "Attention SkipLayerNormalization BiasGelu"),
        (
            {"enable_gelu_approximation": True, "use_multi_head_attention": True},
            "MultiHeadAttention FastGelu",
        ),
    ],
)
def test_an_optimised_encoder(encoder, tmp_path, options, operators):
    assert_matches(optimised_as_bert(encoder, tmp_path / "fused.onnx", **options), TOKENS, operators)


@pytest.mark.slow
def test_an_optimised_and_dynamically_quantised_encoder(encoder, tmp_path):
    fused, path = optimised_as_bert(encoder, tmp_path / "fused.onnx"), tmp_path / "quantised.onnx"
    quantization.quantize_dynamic(fused, path, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})
    assert_matches(optimised_by_session(path), TOKENS, "QAttention DynamicQuantizeMatMul", tolerance=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("bits", "symmetric", "block"), [(4, False, 16), (8, False, 64)])
def test_an_encoder_with_packed_weights(encoder, tmp_path, bits, symmetric, block):
    kinds = ("MatMul", "Gather") if bits == 4 else ("MatMul",)
    options = {"bits": bits, "is_symmetric": symmetric, "block_size": block, "op_types_to_quantize": kinds}
    path = with_packed_weights(encoder, tmp_path / "packed.onnx", **options)
    assert_matches(path, TOKENS, "MatMulNBits" + " GatherBlockQuantized" * (bits == 4))


@pytest.mark.slow
def test_minilm_optimised_and_with_four_bit_weights(tmp_path):
    fused = optimised_as_bert(hub.published(*hub.MINILM), tmp_path / "fused.onnx")
    path = with_packed_weights(fused, tmp_path / "packed.onnx", block_size=32)
    ids, mask = RANDOM.integers(1000, 30000, (2, 12)), np.int64(np.arange(12) < [[12], [7]])
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    assert_matches(path, inputs, "EmbedLayerNormalization Attention BiasGelu MatMulNBits", tolerance=1e-4)


OPERANDS = {
    "x": floats(2, 3, 32),
    "z": floats(2, 3, 32),
    "one": floats(2, 1, 32),
    "narrow": floats(2, 3, 16),
    "single": floats(2, 1, 16),
    "odd": floats(3, 40),
    "w": floats(32, 96, scale=0.2),
    "b": floats(96),
    "row": floats(32),
    "ends": np.int32([3, 2]),
    "spans": np.int32([3, 2, 1, 0]),
    "flags": np.int32([[1, 1, 0], [0, 1, 1]]),
    "pairs": np.int32(RANDOM.random((2, 3, 3)) < 0.5) | np.eye(3, dtype=np.int32),
    "bias": floats(1, 2, 3, 3),
    "past": floats(2, 2, 2, 4, 16),
    "keys": floats(2, 2, 4, 16),
    "cache": floats(2, 1, 4, 16),
    "cos": floats(8, 8),
    "sin": floats(8, 8),
    "places": np.int64([[0, 1, 2], [4, 2, 7]]),
    "start": np.int64([3]),
    "prompts": np.int32([2, 2]),
    "lasts": np.int32([4, 4]),
    "three": np.int32(3),
    "five": np.int32(5),
    "fours": octets(5, 3, 8),
    "twos": octets(5, 3, 4),
    "zeros": octets(5, 2),
    "scales": floats(5, 3),
    "added": floats(5),
    "ids": np.int32([[0, 4, 2], [1, 1, 3]]),
    "table": floats(5, 32),
    "bytes": octets(5, 24),
    "codes": octets(5, 8),
    "line": octets(8),
    "square": octets(8, 8) // 2,
    "step": np.float32(0.01),
    "middle": np.uint8(120),
    "nibbles": RANDOM.integers(-8, 8, (5, 48)).astype(ml_dtypes.int4),
}
GROUPED = "GroupQueryAttention<num_heads=2, kv_num_heads=1"


@pytest.mark.parametrize(
    "node",
    [
        "y = Attention<num_heads=2>(x, w, b, ends)",
        "y = Attention<num_heads=2, scale=0.1>(x, w, b, spans)",
        "y = Attention<num_heads=2, mask_filter_value=-2.0>(x, w, b, flags, , bias)",
        "y = Attention<num_heads=2, qkv_hidden_sizes=[16, 16, 64]>(x, w, b, pairs)",
        "y, present = Attention<num_heads=2, unidirectional=1>(x, w, b, , past)",
        "y = MultiHeadAttention<num_heads=2>(x, z, x, b, flags, bias)",
        "y = MultiHeadAttention<num_heads=2>(x, keys, keys)",
        "y, k, v = MultiHeadAttention<num_heads=2, unidirectional=1>(x, z, z, , , , keys, keys)",
        f"y, k, v = {GROUPED}, local_window_size=2>(x, narrow, narrow, , , prompts, three)",
        f"y, k, v = {GROUPED}, do_rotary=1>(one, single, single, cache, cache, lasts, five, cos, sin)",
        "y = RotaryEmbedding(x, places, cos, sin)",
        "y = RotaryEmbedding<interleaved=1>(keys, start, cos, sin)",
        "y = RotaryEmbedding<num_heads=1, rotary_embedding_dim=16>(x, start, cos, sin)",
        "y, , , total = SkipLayerNormalization(x, z, row, row, row)",
        "y, , , total = SkipSimplifiedLayerNormalization<epsilon=0.1>(x, z, row, row)",
        "y, lengths = EmbedLayerNormalization(ids, ids, table, table, table, row, row, flags)",
        "y, lengths = QEmbedLayerNormalization(ids, ids, codes, codes, codes, line, line, flags"
        f"{', step' * 5}{', middle' * 5})",
        "y = MatMulIntegerToFloat(codes, square, step, step, middle, middle)",
        "y = FastGelu(x, row)",
        "y = FusedMatMul<alpha=0.5, transB=1>(x, z)",
        "y = FusedMatMul<transA=1, transBatchA=1, transBatchB=1>(x, z)",
        "y = MatMulNBits<K=40, N=5, block_size=16>(odd, fours, scales, zeros, , added)",
        "y = MatMulNBits<K=40, N=5, block_size=16>(odd, fours, scales, scales)",
        "y = MatMulNBits<K=40, N=5, block_size=16, bits=2>(odd, twos, scales)",
        "y = GatherBlockQuantized<block_size=16>(bytes, ids, scales, zeros)",
        "y = GatherBlockQuantized<block_size=16>(nibbles, ids, scales)",
    ],
)
def test_options(node):
    outputs = ", ".join(node.partition(" = ")[0].replace(",", " ").split())
    model = parsed(f"g () => ({outputs}) {{ {node.replace(' = ', ' = com.microsoft.')} }}", 21, **OPERANDS)
    results = kf.Model.from_onnx(model)._graph.evaluate([])
    for result, expected in zip(results, by_onnxruntime(model, {}), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=2e-5, strict=True)
