"""Files, sizes and graphs of odd forms work, and bad ones are refused with their cause."""

import ast
import pickle
import re
import subprocess
import sys

import kernelfarm as kf
import numpy as np
import onnx
import pytest
from kernelfarm.frontends.onnx import limits
from support.onnx_cases import compiled, parsed

X = np.arange(4, dtype=np.float32)
ADD = "g (float[4] x) => (float[4] y) { y = Add(x, w) }"
FLATTEN = """g (float[N, 2, 2] x) => (float[N, 4] y) {
    s = Shape(x)   n = Gather(s, zero)   u = Unsqueeze(n, first)   t = Concat<axis=0>(u, rest)
    y = Reshape(x, t) }"""


def refusal(model, **options):
    with pytest.raises(kf.Error) as caught:
        kf.Model.from_onnx(model, **options)
    return str(caught.value)


def test_onnx_is_imported_only_when_used():
    program = "import sys, kernelfarm as kf; kf.Model, kf.compile; assert 'onnx' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("sizes", [{"N": 1}, {"N": 3}, {"x": (3, 2, 2)}])
def test_shape_arithmetic_folds_away(sizes):
    model, n = parsed(FLATTEN, zero=0, first=[0], rest=[-1]), sizes.get("N", 3)
    x = np.arange(4 * n, dtype=np.float32)
    assert len(kf.Model.from_onnx(model, sizes=sizes)._graph.stages) == 1
    np.testing.assert_array_equal(compiled(model, x.reshape(n, 2, 2), sizes=sizes)[0], x.reshape(n, 4))


def test_one_error_lists_the_missing_sizes_and_its_option_works():
    model = parsed("g (float[N, 2] x, float[N, past] k, float[?, 3] z) => (float[N, 2] y) { y = Neg(x) }")
    with pytest.raises(kf.ArgumentError, match=r"N, in input x, k\n.*past, in input k\n.*input z") as caught:
        kf.Model.from_onnx(model)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.dimensions, error.shapes) == ({"N": ["x", "k"], "past": ["k"]}, {"z": [None, 3]})
    pasted = ast.literal_eval(str(error).partition("sizes=")[2])
    assert [each.shape for each in kf.Model.from_onnx(model, sizes=pasted).inputs] == [(1, 2), (1, 1), (1, 3)]


@pytest.mark.parametrize(
    ("formula", "extent"), [("past + 1", 8), ("2*past", 14), ("floor(past/2) + 1", 4), ("Max(9, past)", 9)]
)
@pytest.mark.parametrize("sizes", [{"past": 7}, {"k": (7,)}])
def test_formulas_follow_from_their_names(formula, extent, sizes):
    model = parsed("g (float[M] x, float[past] k) => (float[M] y) { y = Neg(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = formula
    assert kf.Model.from_onnx(model, sizes=sizes).outputs[0].shape == (extent,)


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ({"n": 1}, "no dimension or input"),
        ({"N": -1}, "not negative"),
        ({"N": 1.5}, "must be an integer"),
        ({"N": 2**40}, "limit"),
        ({"x": 3}, "whole shape"),
        ({"x": (1, 2, 3)}, "must be ['N', 2, 2]"),
        ({"x": (1, 2, 2), "N": 2}, "must be [2, 2, 2]"),
        ([1], "must map names"),
    ],
)
def test_bad_sizes(sizes, cause):
    assert cause in refusal(parsed(FLATTEN, zero=0, first=[0], rest=[-1]), sizes=sizes)


def test_odd_inputs_and_outputs():
    model = parsed(
        """g (float[4] x, float[2] unused, float[0] none, float[4] w)
           => (float[4] y, float[4] x, float[4] w, float[0] nothing, float[4] y) {
            y = Clip(j, , top)   j = Concat<axis=0>(none, s)   s = Add(x, w)   nothing = Relu(none)
            dead = local.Unknown(x) }""",
        w=X,
        top=np.float32(5),
    )
    results = compiled(model, X, X[:2], X[:0])
    for result, expected in zip(
        results, [np.minimum(2 * X, 5), X, X, X[:0], np.minimum(2 * X, 5)], strict=True
    ):
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("name", ["gpu_0/data_0", "input.1", 'a"; */ \x1b[31m\n{0}'])
def test_names_stay_text(name):
    model = parsed(ADD, w=X)
    model.graph.input[0].name = model.graph.node[0].input[0] = model.graph.node[0].name = name
    imported = kf.Model.from_onnx(model)
    np.testing.assert_array_equal(kf.compile(imported)(**{name: X}), 2 * X)
    model.graph.node[0].op_type = name
    assert "\x1b" not in str(imported) + refusal(model)


def with_external_data(folder, location, offset=0):
    model = parsed(ADD, w=X)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location, offset, X.nbytes)
    model.graph.initializer[0].ClearField("raw_data")
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize("offset", [0, 3])
def test_external_weights(tmp_path, offset):
    (tmp_path / "w.bin").write_bytes(bytes(offset) + X.tobytes())
    np.testing.assert_array_equal(compiled(with_external_data(tmp_path, "w.bin", offset), X)[0], 2 * X)


def test_external_weights_linked_as_in_a_hub_cache(tmp_path):
    stored = with_external_data(tmp_path / "blobs", "w.bin")
    (tmp_path / "blobs/digest").write_bytes(X.tobytes())
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/model.onnx").symlink_to(stored)
    (tmp_path / "snapshot/w.bin").symlink_to("../blobs/digest")
    np.testing.assert_array_equal(compiled(tmp_path / "snapshot/model.onnx", X)[0], 2 * X)


def test_bad_external_weights(tmp_path):
    folder, outside = tmp_path / "model", tmp_path / "w.bin"
    outside.write_bytes(X.tobytes())
    assert "missing" in refusal(with_external_data(folder, "w.bin"))
    assert "no folder" in refusal(onnx.load(folder / "model.onnx", load_external_data=False))
    (folder / "w.bin").write_bytes(X.tobytes()[:-1])
    assert "truncated" in refusal(folder / "model.onnx")
    (folder / "link").symlink_to(outside)
    for location in ("../w.bin", str(outside), "link"):
        assert "outside the model's folder" in refusal(with_external_data(folder, location))


def test_bad_files(tmp_path):
    path, content = tmp_path / "model.onnx", parsed(ADD, w=X).SerializeToString()
    assert "No such file" in refusal(path)
    assert "not a file" in refusal(tmp_path)
    assert "must be a path" in refusal(content)
    for length in (0, 2, len(content) // 2, len(content) - 1):
        path.write_bytes(content[:length])
        assert "truncated" in refusal(path)
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    assert "git lfs pull" in refusal(path)
    with path.open("wb") as file:
        file.truncate(limits.FILE_BYTES + 1)
    assert "limit of 2 GiB" in refusal(path)


def test_a_damaged_file_is_imported_or_refused(tmp_path):
    path, random = tmp_path / "model.onnx", np.random.default_rng(0)
    content, refused = parsed(FLATTEN, zero=0, first=[0], rest=[-1]).SerializeToString(), 0
    for _ in range(300):
        damaged = bytearray(content)
        damaged[random.integers(len(content))] = random.integers(256)
        path.write_bytes(damaged)
        try:
            str(kf.Model.from_onnx(path, sizes={"x": (1, 2, 2)}))
        except kf.Error:
            refused += 1
    assert 0 < refused < 300


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("y = Add(x, z)  z = Neg(y)", "has a cycle"),
        ("y = Neg(z)", "defines 'z'"),
        ("y = Neg(x)  y = Abs(x)", "twice"),
        ("y = Neg<fast=1>(x)", "node 'y' (Neg): it has no attribute 'fast'"),
        ("y = com.microsoft.Gelu<fast=1>(x)", "attribute 'fast' is not supported"),
        ('y = Gelu<approximate="x">(x)', "approximate='x' is not supported"),
        ("y = Softmax<axis=1.5>(x)", "axis cannot be 1.5"),
        ("y = Add(x)", "lacks its input"),
        ("s = Cast<to=7>(x)  y = Add(x, s)", "one element type"),
        ("s = Cast<to=7>(x)  y = Reshape(x, s)", "shape must be constant"),
        ("y = Cast<to=8>(x)", "string is not supported"),
        ("i = Constant<value_int=4>()  y = Gather(x, i)", "index 4 is out of range"),
        ("y = DepthToSpace<blocksize=2>(x)", "node 'y' (DepthToSpace)"),
    ],
)
def test_bad_graphs(nodes, cause):
    assert cause in refusal(parsed(f"g (float[4] x) => (float[4] y) {{ {nodes} }}"))


@pytest.mark.parametrize("opset", [6, 1000])
def test_other_opsets(opset):
    assert f"uses opset {opset}" in refusal(parsed(ADD, opset, w=X))


def test_one_error_lists_every_missing_operator():
    nodes = "a = Det(x)  b = com.microsoft.Odd(a)  c = Det(b)  y = local.F(c)"
    function = '<domain: "local", opset_import: ["": 20]> F (p) => (q) { q = Unique(p) }'
    message = refusal(parsed(f"g (float[N] x) => (float[N] y) {{ {nodes} }} {function}"))
    assert re.findall(r"(\w+) of domain (\S+), in node (.*)", message) == [
        ("Det", "ai.onnx", "'a', 'c'"),
        ("Odd", "com.microsoft", "'b'"),
        ("Unique", "ai.onnx", "'q'"),
    ]


@pytest.mark.parametrize(("callee", "cause"), [(0, "calls itself"), (1, "limit of 500,000 nodes")])
def test_functions_that_expand_too_far(callee, cause):
    header = '<domain: "local", opset_import: ["": 20, "local": 1]>'
    functions = [
        f"{header} F{n} (p) => (q) {{ r = local.F{n + callee}(p)  q = local.F{n + callee}(r) }}"
        for n in range(20)
    ]
    text = "g (float[4] x) => (float[4] y) { y = local.F0(x) }" + " ".join(functions)
    assert cause in refusal(parsed(f"{text} {header} F20 (p) => (q) {{ q = Neg(p) }}"))
