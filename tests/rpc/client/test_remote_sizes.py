"""Run-time sizes and updates in place, on each kind of leased device."""

from pathlib import Path

import kernelfarm as kf
import numpy as np
import pytest
from support.emulators import EMULATORS
from support.lab import Lab
from support.small_sized import appending, integers, layer, shifted_range, stepping

STAND_IN = Path(__file__).parents[2] / "runtime" / "cuda" / "stand_in"
slow = pytest.mark.slow


@pytest.fixture(
    scope="module", params=["native", pytest.param("armv7", marks=slow), pytest.param("cuda", marks=slow)]
)
def device(request, tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab")) as lab:
        if request.param == "cuda":
            lab.start_device("board", "--cuda", "0", PYTHONPATH=str(STAND_IN))
        else:
            lab.start_device(
                "board", *(EMULATORS[request.param].options if request.param in EMULATORS else ())
            )
        with lab.client.lease("board") as leased:
            yield leased


def load(device, workload):
    return device.load(kf.build(workload, device.target))


def test_sizes_are_read_from_arrays_and_tensors(device):
    remote, weight = load(device, layer(scheduled=device.target.kind == "llvm")), integers(8, 24)
    for shape in [(2, 7, 8), (0, 3, 8), (1, 1, 8)]:
        x = integers(*shape)
        np.testing.assert_array_equal(remote(x, weight), x @ weight, strict=True)
    assert remote.time(x, weight, seconds=0).median > 0
    with pytest.raises(kf.ArgumentError, match="input x gives rows = 41, which is past its capacity"):
        remote(device.zeros((1, 41, 8), "float32"), weight)
    assert load(device, shifted_range())(count=2, offset=7).tolist() == [7, 8]


def test_a_prefix_of_a_kept_tensor_is_used_in_place(device):
    remote, weight, x = load(device, layer(scheduled=False)), integers(8, 24), integers(3, 5, 8)
    kept, result = device.upload(x), device.zeros((3, 4, 24), "float32")
    remote(kept[:2, :3], weight, out=result[:2, :3])
    expected = np.zeros((3, 4, 24), "float32")
    expected[:2, :3] = x[:2, :3] @ weight
    np.testing.assert_array_equal(result.download(), expected)
    np.testing.assert_array_equal(result[:1, :2].download(), expected[:1, :2])
    with pytest.raises(kf.ArgumentError, match="gives only prefixes"):
        kept[1:]
    with pytest.raises(kf.ArgumentError, match="may be cut short"):
        remote(device.zeros((1, 1, 9), "float32")[:, :, :8], weight)


def test_state_stays_on_the_device(device):
    remote, rows, past = load(device, appending()), integers(3, 5, 16), 0
    cache = device.zeros((3, 8, 16), "float32")
    for count in (3, 1, 1):
        out = cache[:, : past + count], np.empty(3, "float32")
        _, total = remote(cache[:, :past], rows[:, past : past + count], out=out)
        past += count
        np.testing.assert_array_equal(total, rows[:, :past].sum((1, 2)))
    np.testing.assert_array_equal(cache.download(), np.pad(rows, [(0, 0), (0, 3), (0, 0)]))
    np.testing.assert_array_equal(remote(rows[:, :2], rows[:, 2:])[0], rows)
    with pytest.raises(kf.ArgumentError, match="Give a part of that same tensor in out="):
        remote(cache[:, :2], rows[:, :1])

    step, state, matrix = load(device, stepping()), integers(5), integers(5, 5)
    expected, kept = state @ matrix, device.upload(state)
    assert step(kept, matrix) is kept
    assert step(state, matrix) is state
    for result in (kept.download(), state):
        np.testing.assert_array_equal(result, expected)
