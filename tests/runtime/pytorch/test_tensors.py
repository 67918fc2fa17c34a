"""PyTorch's tensors as the arguments of any module, and a module as a layer."""

import copy
import pickle
import subprocess
import sys

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.runtime.dtypes import DType
from kernelfarm.runtime.module.arguments import address, from_dlpack
from kernelfarm.runtime.pytorch import tensors
from support.pytorch import torch


def sum_and_product(shape=(4, 6)):
    x, w = kf.placeholder(shape, name="x"), kf.placeholder(shape, name="w")
    total = kf.compute(shape, lambda i, j: x[i, j] + w[i, j], name="total")
    product = kf.compute(shape, lambda i, j: x[i, j] * w[i, j], name="product")
    schedule = kf.Schedule(kf.Workload([x, w], [total, product]))
    schedule.parallel(schedule.loops("total")[0])
    return kf.build(schedule)


@pytest.fixture(scope="module")
def module():
    return sum_and_product()


@pytest.fixture(params=["table of C functions", "Python protocol"])
def either_protocol(request, monkeypatch):
    """Older releases of PyTorch have only the second."""
    if request.param == "Python protocol":
        monkeypatch.setattr(tensors, "_load_viewer", lambda _: (None, None))


X, W = torch.arange(24.0).reshape(4, 6), torch.arange(24.0).reshape(4, 6) % 5


def test_kernelfarm_never_imports_pytorch():
    program = """
import sys, kernelfarm as kf, numpy as np
x = kf.placeholder((4,), name="x")
module = kf.compile(kf.Model([x], [kf.nn.relu(x)]))
for _ in range(2):
    module(np.ones(8, "float32")[::2])
assert "torch" not in sys.modules
sys.modules["torch"] = None
try:
    module.to_torch()
except kf.ArgumentError as error:
    print(error)
"""
    assert "pip install 'kernelfarm[torch]'" in subprocess.check_output(
        [sys.executable, "-c", program], text=True
    )


@pytest.mark.parametrize("name", list(DType))
def test_every_dtype_is_used_in_place(name, either_protocol):
    dtype = getattr(torch, name)
    x = (X % 3).to(dtype)
    array = from_dlpack(x, "x")
    assert (array.dtype, address(array)) == (name.numpy, x.data_ptr())
    assert kf.placeholder((1,), dtype).dtype == dtype


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_parameters_go_in_and_out_and_a_call_returns_arrays(dtype, either_protocol):
    x = kf.placeholder((4, 6), dtype, name="x")
    doubler = kf.compile(kf.Workload([x], [kf.compute((4, 6), lambda i, j: x[i, j] * 2)]))
    given = torch.nn.Parameter(X.to(dtype))
    # The second call takes the native path.
    for _ in range(2):
        out = torch.nn.Parameter(torch.zeros(4, 6, dtype=dtype))
        result = doubler(given, out=out)
        assert type(result) is np.ndarray and address(result) == out.data_ptr()
        assert torch.equal(out, given * 2)
        assert np.array_equal(doubler(x=given).astype("float32"), X.numpy() * 2)
    assert np.array_equal(doubler.bind(x=given)().astype("float32"), X.numpy() * 2)


def test_views_are_read_and_written_as_pytorch_sees_them(module, either_protocol):
    wide = torch.arange(96.0).reshape(8, 12)
    for x in (
        wide[::2, 3:9],
        wide[:6, :4].T,
        wide[:1, :6].expand(4, 6),
        wide.view(-1)[5:29].view(4, 6),
        X._neg_view(),
    ):
        total, product = torch.zeros(6, 4).T, torch.zeros(5, 6)[1:]
        module(x, W, out=(total, product))
        assert torch.equal(total, x + W) and torch.equal(product, x * W)
    x = X.clone()
    module(x, W, out=(x, product))
    assert torch.equal(x, X + W) and torch.equal(product, X * W)


def test_an_array_keeps_its_tensor_alive_and_no_longer():
    tensor = torch.ones(3)
    before = sys.getrefcount(tensor)
    array = from_dlpack(tensor, "x")
    assert sys.getrefcount(tensor) == before + 1
    del array
    assert sys.getrefcount(tensor) == before


def test_autograd_notices_a_write(module):
    for _ in range(2):
        saved, weight = torch.ones(4, 6), torch.ones(4, 6, requires_grad=True)
        loss = (saved * weight).sum()
        module(X, W, out=(saved, torch.empty(4, 6)))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    with torch.inference_mode():
        module(X, W, out=(out := torch.empty(4, 6), torch.empty(4, 6)))
    assert torch.equal(out, X + W)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (X.double, r"Convert it with .to\(torch.float32\)"),
        (lambda: X[:3], "must have shape"),
        (lambda: X[:0], "must have shape"),
        (X.to_sparse, "cannot be read"),
        (lambda: X.to("meta"), "cannot be read"),
        (lambda: X.to(torch.complex64), "must have dtype float32, not complex64"),
        (lambda: X.to(torch.float8_e4m3fn), "cannot be read"),
        (lambda: torch._subclasses.FakeTensorMode().from_tensor(X), "no memory of its own"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused(module, make, cause):
    module(X, W)
    with pytest.raises(kf.ArgumentError, match=cause):
        module(make(), W)


def test_a_layer_returns_tensors(module):
    layer = module.to_torch()
    assert isinstance(layer, torch.nn.Module)
    for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        torch.testing.assert_close(each(X, w=W), (X + W, X * W))
    torch.testing.assert_close(module.bind(w=W).to_torch()(X), (X + W, X * W))
    with pytest.raises(kf.ArgumentError, match="the inputs left to give"):
        layer(X, v=W)


def test_a_layer_has_no_gradient_and_says_so(module):
    x = X.clone().requires_grad_()
    with pytest.raises(RuntimeError, match="no autograd formula"):
        (module.to_torch()(x, W)[0] + x).sum().backward()


def test_a_layer_is_one_operator_inside_torch_compile(module):
    layer = module.to_torch()

    def function(x, w):
        total, product = layer(x.T.sin(), w=w)
        return total - product

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(X.T.contiguous(), W), X.sin() + W - X.sin() * W)


@pytest.mark.slow
def test_a_layer_runs_on_pytorchs_own_threads():
    program = """
import kernelfarm as kf, psutil, torch
x = kf.placeholder((64, 1 << 14), name="x")
schedule = kf.Schedule(kf.Workload([x], [kf.compute(x.shape, lambda i, j: kf.sin(x[i, j]), name="y")]))
schedule.parallel(schedule.loops("y")[0])
layer, given = kf.build(schedule).to_torch(), torch.rand(x.shape)
for threads in (1, 3):
    torch.set_num_threads(threads)
    expected, before = given.sin(), psutil.Process().num_threads()
    result = layer(given)
    print(psutil.Process().num_threads() - before, torch.allclose(result, expected))
layer._module(given, threads=3)
print(psutil.Process().num_threads() - before)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "0 True\n0 True\n2\n"


@pytest.mark.slow
def test_a_layer_takes_run_time_sizes_without_recompiling():
    x = kf.placeholder((kf.size("n", most=64), 3), name="x")
    steps = kf.compute((x.shape[0] - 1, 3), lambda i, j: x[i + 1, j] - x[i, j], name="steps")
    layer, graphs = kf.compile(kf.Workload([x], [steps])).to_torch(), []
    compiled = torch.compile(
        lambda x: layer(x) * 2, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True
    )
    for rows in (5, 9, 64):
        given = torch.randn(rows, 3)
        torch.testing.assert_close(
            (layer(given), compiled(given)), (given.diff(dim=0), given.diff(dim=0) * 2)
        )
    assert len(graphs) == 1
    with pytest.raises(kf.ArgumentError, match="capacity of 64"):
        layer(torch.randn(65, 3))
