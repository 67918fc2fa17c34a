"""The commands take a .pt2 file as they do an ONNX one."""

import numpy as np
import pytest
from support.lab import kernelfarm
from support.pytorch import torch


@pytest.mark.slow
def test_a_saved_program_is_tuned_built_and_run(tmp_path):
    net, x = torch.nn.Linear(16, 8), torch.randn(5, 16)
    program = torch.export.export(net, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    torch.export.save(program, tmp_path / "net.pt2")
    np.savez(tmp_path / "in.npz", input=x.numpy())

    def run(command):
        return kernelfarm(*command.split(), cwd=tmp_path)

    assert "net.pt2 input_0=1" in run("show net.pt2").stderr
    for command in (
        "tune net.pt2 --inputs in.npz --trials 2",
        "build net.pt2 input_0=1..8 --untuned -o net.kfm",
        "run net.kfm --inputs in.npz --outputs out.npz",
    ):
        assert (finished := run(command)).returncode == 0, finished.stderr
    assert np.allclose(np.load(tmp_path / "out.npz")["output"], net(x).detach(), atol=1e-5)
