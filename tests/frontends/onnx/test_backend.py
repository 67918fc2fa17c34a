"""ONNX's Backend interface, and the standard's node tests through it."""

import random
import unittest

import kernelfarm as kf
import ml_dtypes
import numpy as np
import onnx
import onnx_node_tests
import pytest
from kernelfarm import onnx_backend
from kernelfarm.tuner import compiling
from support.onnx_cases import by_onnxruntime, parsed

X = np.float32([[3, -1, 0], [0, 5, 2]])
NEGATE = "g (float[N, 3] x) => (float[N, 3] y) { y = Neg(x) }"

# Making the standard's cases takes seconds, so the tests that need them share a process.
with_cases = pytest.mark.xdist_group("onnx_node_tests")


@pytest.fixture
def compilations(monkeypatch):
    models, compile = [], compiling.compile
    monkeypatch.setattr(
        compiling, "compile", lambda model, **kw: models.append(model) or compile(model, **kw)
    )
    return models


@with_cases
@pytest.mark.slow
def test_a_sample_of_the_node_tests_has_its_recorded_outcome():
    names, recorded = (
        random.Random(0).sample(sorted(onnx_node_tests.cases()), 150),
        onnx_node_tests.recorded(),
    )
    faults = {name: onnx_node_tests.fault(name, onnx_node_tests.outcome(name), recorded) for name in names}
    assert {name: fault for name, fault in faults.items() if fault} == {}


@with_cases
@pytest.mark.slow
def test_the_table_of_operators_is_current():
    page = onnx_node_tests.page(onnx_node_tests.recorded())
    assert onnx_node_tests.PAGE.read_text() == page, "run scripts/onnx_node_tests.py --write OPERATOR"


@with_cases
@pytest.mark.slow
def test_a_wrong_answer_and_a_new_refusal_are_faults(monkeypatch):
    def fault():
        return onnx_node_tests.fault("test_neg", onnx_node_tests.outcome("test_neg"), {})

    prepare = onnx_backend.prepare
    assert fault() is None
    for function, expected in ((kf.nn.relu, "Not equal to tolerance"), (lambda x: None, "no longer passes")):
        monkeypatch.setattr(
            onnx_backend, "prepare", lambda m, f=function, **_: prepare(m, operators={"Neg": f})
        )
        assert expected in fault()


@with_cases
@pytest.mark.slow
def test_onnxs_own_runner_takes_the_module():
    onnx_node_tests.cases()
    tests = onnx.backend.test.BackendTest(onnx_backend).test_cases["OnnxBackendNodeModelTest"]
    result = unittest.TestSuite(map(tests, ["test_gemm_alpha_cpu", "test_gemm_alpha_cuda"])).run(
        unittest.TestResult()
    )
    assert (result.testsRun, result.errors, result.failures, len(result.skipped)) == (2, [], [], 1)


def test_inputs_and_outputs_go_by_position_or_name():
    prepared = onnx_backend.prepare(parsed(NEGATE))
    for inputs in ([X], X, {"x": X}, [X.tolist()], [X.astype(">f4")], [onnx.numpy_helper.from_array(X)]):
        outputs = prepared.run(inputs)
        np.testing.assert_array_equal(outputs[0], -X, strict=True)
        assert outputs["y"] is outputs[0]


def test_run_node():
    node = onnx.helper.make_node("Softmax", ["x"], ["y"])
    x = np.zeros((1, 2, 2), np.float32)
    assert onnx_backend.run_node(node, [x])[0].max() == 0.5
    assert onnx_backend.run_node(node, [x], opset_version=11)[0].max() == 0.25


def test_it_compiles_again_only_for_a_new_shape(compilations):
    prepared = onnx_backend.prepare(
        parsed("g (float[N, 3] x, int64[2] s) => (float y) { y = Reshape(x, s) }")
    )
    calls = [(X, [3, 2], 1), (X + 1, [3, 2], 1), (X, [1, 6], 2), (X[:1], [3, 1], 3), (-X, [3, 2], 3)]
    for x, shape, count in calls:
        np.testing.assert_array_equal(prepared.run([x, np.int64(shape)])[0], x.reshape(shape))
        assert len(compilations) == count


@pytest.mark.parametrize(
    ("nodes", "first", "second"),
    [
        ("y = Gather<axis=1>(x, a)", [0, 1], [2, -3]),
        ("y = Pow(x, a)", np.float32(2), np.float32(3)),
        ("y = Clip(x, a)", np.float32(0), np.float32(2)),
        ("y = Trilu(x, a)", 0, 1),
        ("y = CumSum(x, a)", 0, -1),
        ("y = ScatterND(x, a, x)", [[0], [1]], [[1], [0]]),
        ("y = NonZero(a)", np.float32([[0, 1], [2, 0]]), np.float32([[3, 0], [1, 0]])),
        ("y = NonZero(a)", [0, 0], [0, 0]),
        ("y = Compress<axis=1>(x, a)", [True, False, True], [False, True, True]),
        ("y = ReverseSequence<batch_axis=0, time_axis=1>(x, a)", [3, 1], [2, 2]),
        (
            "y = If<then_branch=t () => (p) {p = Neg(x)}, else_branch=e () => (q) {q = Abs(x)}>(a)",
            True,
            False,
        ),
    ],
)
def test_a_value_that_decides_no_shape_stays_an_input(nodes, first, second, compilations):
    model = parsed(f"g (float[2, 3] x, float a) => (float y) {{ {nodes} }}")
    first, second = np.asarray(first), np.asarray(second)
    kind = onnx.helper.np_dtype_to_tensor_dtype(first.dtype)
    model.graph.input[1].type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, first.shape))
    model.graph.output[0].ClearField("type")
    prepared = onnx_backend.prepare(model)
    for x, a in ((X, first), (2 * X, second)):
        np.testing.assert_allclose(prepared.run([x, a])[0], by_onnxruntime(model, {"x": x, "a": a})[0], 1e-6)
    assert len(compilations) == 1


def test_sequences_and_optionals():
    model = parsed(
        """g (seq(float[N]) s, optional(float[1]) o) => (seq(float[N]) t, bool has) {
            last = SequenceAt(s, end)   doubled = Add(last, last)   t = SequenceInsert(s, doubled)
            has = OptionalHasElement(o) }""",
        end=-1,
    )
    prepared = onnx_backend.prepare(model)
    longer, has = prepared.run([[X[0], X[1, :2]], None])
    assert ([each.tolist() for each in longer], has) == ([[3, -1, 0], [0, 5], [0, 10]], False)
    assert prepared.run([[X[0]], X[0, :1]]).has


@pytest.mark.parametrize(
    "name", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float4_e2m1fn"]
)
def test_narrow_floats_round_as_ml_dtypes_does(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    codes = np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=np.uint8).view(dtype).astype(np.float32)
    values = np.unique(codes[np.isfinite(codes)])
    halves = (values[1:] + values[:-1]) / 2
    x = np.concatenate([values, halves, np.nextafter(halves, 0), np.nextafter(halves, 2 * halves)])
    to = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    model = parsed(f"g (float[N] x) => (n, y) {{ n = Cast<to={to}>(x)  y = Cast<to=1>(n) }}", 23)
    narrow, wide = onnx_backend.run_model(model, [x])
    assert (narrow.dtype, narrow.tobytes()) == (dtype, x.astype(dtype).tobytes())
    np.testing.assert_array_equal(wide, narrow.astype(np.float32))


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ([], r"takes the inputs \['x'\], but got 0"),
        ({"z": X}, r"but got \['z'\]"),
        ([X.astype(np.float64)], "must have the dtype float32"),
        ([X.T], "must have the shape"),
        ([[[1], [2, 3]]], "is not an array"),
        (None, "must have the dtype float32"),
    ],
)
def test_bad_inputs(inputs, cause):
    with pytest.raises(kf.ArgumentError, match=cause):
        onnx_backend.prepare(parsed(NEGATE)).run(inputs)


def test_prepare_refuses_what_no_input_could_mend():
    missing = parsed("g (float[3] x) => (float[3] y) { y = local.Odd(x) }")
    assert onnx_backend.is_compatible(parsed(NEGATE)) and not onnx_backend.is_compatible(missing)
    with pytest.raises(kf.DefinitionError, match="Odd of domain local"):
        onnx_backend.prepare(missing)
    with pytest.raises(kf.TargetError, match="CUDA"):
        onnx_backend.prepare(parsed(NEGATE), "CUDA")
    with pytest.raises(kf.ArgumentError, match="threads"):
        onnx_backend.prepare(parsed(NEGATE), thread=1)


def test_run_node_takes_a_lone_array_whole():
    node = onnx.helper.make_node("Neg", ["x"], ["y"])
    assert onnx_backend.run_node(node, X[:1].astype(">f4")).y.tolist() == (-X[:1]).tolist()
    for given in [(node, None), (node, [np.ones(1, "datetime64[s]")]), ("Neg", [X])]:
        with pytest.raises(kf.ArgumentError):
            onnx_backend.run_node(*given)


def test_pythons_integers_suit_an_unsigned_input():
    prepared = onnx_backend.prepare(parsed("g (uint8[N] x) => (uint8[N] y) { y = Abs(x) }"))
    assert prepared.run([[1, 255]]).y.tolist() == [1, 255]
    with pytest.raises(kf.ArgumentError, match="not an array of uint8"):
        prepared.run([[-1]])
