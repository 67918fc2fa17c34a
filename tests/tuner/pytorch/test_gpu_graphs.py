"""The torch.compile back end on a GPU. Without one, Dynamo is left out and the graphs are traced on fakes."""

import kernelfarm as kf
import pytest
from kernelfarm.tuner.pytorch.options import BackendOptions
from kernelfarm.tuner.pytorch.splitting import split
from support.pytorch import torch

aten, functional = torch.ops.aten, torch.nn.functional


def compiled(function, *tensors, weights=0):
    """The first so many tensors are the weights. Also gives what is left to PyTorch."""
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx

    with FakeTensorMode():
        fakes = [torch.empty(each.shape, dtype=each.dtype, device="cuda:0") for each in tensors]
        graph = make_fx(function)(*fakes)
    placeholders = graph.graph.find_nodes(op="placeholder")
    return split(graph, placeholders[:weights], BackendOptions.parse({}, None))


def test_a_graph_runs_on_its_tensors_gpu_and_sees_a_weight_change(cuda, builds):
    def function(w, x):
        return (x @ w).relu().t() + 1

    w, x = torch.randn(8, 4), torch.randn(3, 8)
    (graph, left), on_gpu = compiled(function, w, x, weights=1), cuda.put(w)
    for scale in (1, 1, 2):
        if scale > 1:
            on_gpu.mul_(scale)
        y = graph(on_gpu, cuda.put(x))
        assert y.is_cuda and y.stride() == function(w, x).stride()
        torch.testing.assert_close(y.cpu(), function(scale * w, x))
    assert left == {} and [each.target.kind for each in builds] == ["cuda", "cuda"]


def test_a_linear_layer_in_float16_is_one_step_on_the_tensor_cores():
    net, x = torch.nn.Linear(64, 64).half(), torch.randn(32, 64).half()
    module = kf.compile(kf.Model.from_torch(net, (x,)), "nvidia/h100")
    assert len(module.plan.steps) == 1 and "mma.sync" in module.source("ptx")


FUSED = {
    "flash": lambda q, k, v, bias: aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True, scale=0.5),
    "efficient": lambda *given: aten._scaled_dot_product_efficient_attention(*given, False, scale=0.5),
    "cudnn": lambda *given: aten._scaled_dot_product_cudnn_attention(*given, False, scale=0.5),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FUSED)
def test_a_gpu_s_fused_attention_is_compiled(name, cuda, builds):
    given = [torch.randn(1, 2, 8, 8).half() for _ in range(4)]
    graph, left = compiled(lambda q, k, v, bias: FUSED[name](q, k, v, bias)[0], *given)
    mask = {"is_causal": True} if name == "flash" else {"attn_mask": given[3]}
    expected = functional.scaled_dot_product_attention(*given[:3], scale=0.5, **mask)
    torch.testing.assert_close(graph(*map(cuda.put, given)).cpu(), expected, atol=5e-3, rtol=5e-3)
    assert left == {}


def test_what_the_gpu_s_module_cannot_do_is_left_to_pytorch():
    q, k = torch.randn(1, 2, 4, 8).half(), torch.randn(1, 2, 8, 8).half()
    _, left = compiled(lambda q, k: FUSED["flash"](q, k, k, None)[0], q, k)
    assert list(left) == ["aten._scaled_dot_product_flash_attention.default"]
    _, left = compiled(lambda q: (q + 1).cpu(), q)
    assert left == {"aten._to_copy.default": "its result is not on cuda:0, where the rest of the graph runs."}


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:kernelfarm")
class TestThroughDynamo:
    def test_a_convolutional_network(self, real_cuda, builds):
        nn = torch.nn
        net = nn.Sequential(
            nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(576, 10)
        )
        fast = torch.compile(net.eval().cuda(), backend="kernelfarm")
        for batch in (2, 3, 5):
            with real_cuda.new_stream():
                x = torch.randn(batch, 3, 8, 8, device="cuda")
                torch.testing.assert_close(fast(x), net(x), atol=1e-2, rtol=1e-2)
        net[4].weight.data.mul_(2)
        torch.testing.assert_close(fast(x), net(x), atol=1e-2, rtol=1e-2)
        assert [each.target.kind for each in builds] == ["cuda"] * 3

    def test_attention_in_float16_with_tuning(self, real_cuda, builds):
        def function(x):
            return functional.layer_norm(functional.scaled_dot_product_attention(x, x, x), (32,))

        x = torch.randn(1, 4, 64, 32, device="cuda").half()
        fast = torch.compile(function, backend="kernelfarm", options={"trials": 4})
        torch.testing.assert_close(fast(x), function(x), atol=1e-2, rtol=1e-2)
