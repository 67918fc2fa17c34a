"""PyTorch's tensors on a GPU, as the arguments and the results of a module."""

import kernelfarm as kf
import pytest
from support.gpus import double
from support.pytorch import torch
from support.small_models import two_layers

X = torch.arange(12.0).reshape(3, 4)


def mirrored(dtype="float32"):
    x = kf.placeholder((rows := kf.size("n", most=8), 4), dtype, name="x")
    return kf.build(kf.Workload([x], [kf.compute((rows, 4), lambda i, j: x[i, 3 - j], name="y")]), "cuda")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool"])
def test_tensors_on_the_gpu_give_tensors_there(dtype, cuda):
    module, given = mirrored(dtype), X.to(getattr(torch, dtype))
    x = cuda.put(given)
    with cuda.new_stream():
        for function in (module, module.to_torch()):
            assert (y := function(x)).is_cuda and torch.equal(y.cpu(), given.flip(1))
    assert torch.equal(module.to_torch()(given), given.flip(1))


def test_a_layer_neither_copies_nor_waits(stand_in_cuda):
    layer, x = (module := mirrored()).to_torch(), stand_in_cuda.put(X)
    layer(x)
    double().log.clear()
    layer(x)
    assert double().log == [module.kernels[0].launches[0].symbol, "cuEventRecord"]


def test_steps_on_the_cpu_get_the_call_s_threads(cuda):
    module = kf.Module.from_bytes(two_layers("cuda -arch=sm_75", "relu").to_bytes())
    x = cuda.put(given := X.flatten()[:8, None].repeat(1, 32))
    for result in (module(x, threads=1), module.to_torch()(x)):
        assert torch.equal(result.cpu(), module.to_torch()(given))
    with pytest.raises(kf.ArgumentError, match="threads must be"):
        module(x, threads=0)


def test_views_of_any_layout_are_read_and_written(cuda):
    module, x, out = mirrored(), cuda.put(X), cuda.put(torch.zeros(4, 3))
    assert torch.equal(module(x[1:]).cpu(), X[1:].flip(1))
    assert torch.equal(module(x[:1].expand(3, 4)).cpu(), X[:1].expand(3, 4).flip(1))
    assert torch.equal(module(torch._neg_view(x)).cpu(), -X.flip(1))
    version = out._version
    module(x, out=out.T)
    assert torch.equal(out.cpu().T, X.flip(1)) and out._version > version
    with pytest.raises(kf.ArgumentError, match="share memory"):
        module(x, out=x[:1].expand(3, 4))


@pytest.mark.gpu
def test_a_layer_is_captured_in_pytorch_s_graphs(real_cuda):
    layer, x, graph = mirrored().to_torch(), X.cuda(), torch.cuda.CUDAGraph()
    assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), x.flip(1))
    with torch.cuda.graph(graph):
        y = layer(x + 1)
    x.mul_(2)
    graph.replay()
    assert torch.equal(y.cpu(), 2 * X.flip(1) + 1)
