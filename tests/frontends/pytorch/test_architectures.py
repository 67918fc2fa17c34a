"""Small copies of transformers' architectures, with random weights, run whole through both ways in."""

import kernelfarm as kf
import pytest
from kernelfarm.tuner.pytorch.subgraph import Subgraph
from support.architectures import ARCHITECTURES, example
from support.pytorch import torch

pytestmark = pytest.mark.slow


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4 * expected.abs().max().item())


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.filterwarnings("error:kernelfarm")
@torch.no_grad()
def test_torch_compile_leaves_nothing_to_pytorch(name, monkeypatch):
    monkeypatch.setattr(Subgraph, "run_eagerly", lambda *_: pytest.fail("a segment ran in PyTorch"))
    net, inputs = example(name)
    torch.compiler.reset()
    fast = torch.compile(net, backend="kernelfarm", fullgraph=True, options={"cache": False})
    assert_close(fast(**inputs)[0], net(**inputs)[0])


@pytest.mark.parametrize("name", ["Llama", "Swin", "Whisper"])
@torch.no_grad()
def test_from_torch(name):
    net, inputs = example(name)
    outputs = kf.compile(kf.Model.from_torch(net, (), inputs)).to_torch()(**inputs)
    assert_close(outputs[0] if isinstance(outputs, tuple) else outputs, net(**inputs)[0])
