"""Arm's dot products, with each row's terms taken from a lane, under an emulator."""

import re

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.tuner.search import first_choice
from support.emulators import EMULATORS, Board


@pytest.mark.parametrize("emulator", ["dotprod", "sve"])
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_dense_layer_is_exact(emulator, dtype):
    x, w = kf.placeholder((11, 64), dtype), kf.placeholder((32, 64), "int8", constant=True)
    k = kf.reduce_axis(64)
    y = kf.compute(
        (11, 32), lambda i, j: kf.sum(kf.cast(x[i, k], "int32") * kf.cast(w[j, k], "int32"), axis=k)
    )
    board = Board(EMULATORS[emulator].command, EMULATORS[emulator].target)
    module = kf.build(first_choice(kf.Workload([x, w], [y]), board.target, 1), board.target)
    assert re.search(r"dot\s.*\.4b\[3\]" if dtype == "int8" else r"dot\s", module.source("asm"))
    a, b = (np.random.default_rng(0).integers(0, 256, each.shape).astype(each.dtype.numpy) for each in (x, w))
    np.testing.assert_array_equal(*board.call(module, [a, b]), a.astype(np.int32) @ b.T.astype(np.int32))
