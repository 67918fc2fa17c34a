"""The commands take a .pt2 file as they do an ONNX one."""

import sys

import numpy as np
import pytest
from kernelfarm.cli.main import main
from support.pytorch import torch


@pytest.mark.slow
def test_a_saved_program_is_built_run_and_tuned(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    net, x = torch.nn.Linear(16, 8), torch.randn(5, 16)
    program = torch.export.export(net, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    torch.export.save(program, "net.pt2")
    np.savez("in.npz", input=x.numpy())

    def run(command, status=0):
        monkeypatch.setattr(sys, "argv", ["kernelfarm", *command.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        errors = capsys.readouterr().err
        assert ended.value.code == status, errors
        return errors

    assert "net.pt2 input_0=1" in run("show net.pt2", status=1)
    run("build net.pt2 input_0=1..8 --untuned -o net.kfm")
    run("run net.kfm --inputs in.npz --outputs out.npz")
    assert np.allclose(np.load("out.npz")["output"], net(x).detach(), atol=1e-5)
    run("tune net.pt2 --inputs in.npz --trials 2")
