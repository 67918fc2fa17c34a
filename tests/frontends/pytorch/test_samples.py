"""A seeded part of PyTorch's own operator samples, compiled and compared with eager mode."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.pytorch import require

SCRIPT = Path(__file__).parents[3] / "scripts" / "torch_samples.py"


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_every_lowered_operator_matches_eager_mode():
    """It runs apart, since importing OpInfo changes PyTorch's global settings."""
    require("expecttest")
    command = [sys.executable, SCRIPT, "--cover", "--most", "12", "--dtypes", "float32,int64"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.endswith("Lowered operators that no sample reached: none\n")
