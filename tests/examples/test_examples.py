import runpy
import subprocess
import sys

import kernelfarm as kf
import numpy as np
from support.lab import Lab
from support.tuning import EXAMPLES


def test_the_tour_runs_as_a_plain_script(tmp_path):
    with Lab(tmp_path) as lab:
        lab.start_device("board", key="cpu")
        command = [sys.executable, EXAMPLES / "tour.py", lab.address, "cpu"]
        output = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert output.count("by hand:") == output.count("on board:") == output.count("tuned,") == 1


def test_the_gated_mlp_tunes_and_matches_numpy():
    workload = runpy.run_path(str(EXAMPLES / "my_ops.py"))["gated_mlp"](tokens=9, width=40, hidden=50)
    x, gate, up = (
        np.random.default_rng(seed).normal(size=each.shape).astype(np.float32)
        for seed, each in enumerate(workload.inputs)
    )
    result = kf.tune(workload, trials=6, inputs={"x": x})
    assert result.failures == {}
    expected = (x @ gate) / (1 + np.exp(-(x @ gate))) * (x @ up)
    np.testing.assert_allclose(result.module.bind(gate=gate, up=up)(x), expected, rtol=1e-3, atol=1e-3)
