"""The files of `kernelfarm run --inputs` and `--outputs`."""

import subprocess
import sys

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.cli.array_files import read_inputs, write_arrays
from ml_dtypes import bfloat16

a, b = kf.placeholder(3, "bfloat16", "a"), kf.placeholder(3, "float32", "b")
A, B = np.array([1.5, -2, 300], bfloat16), np.float32([0.1, 2, 3])


def test_bfloat16_goes_through_run_and_back_in(tmp_path):
    kf.build(kf.Workload([a], [kf.compute(3, lambda i: a[i] * 2, "y")])).save(tmp_path / "m.kfm")
    np.save(tmp_path / "in.npy", A)
    for source, result in (("in.npy", "twice.npy"), ("twice.npy", "out.npz")):
        command = [
            sys.executable,
            "-m",
            "kernelfarm",
            "run",
            "m.kfm",
            "--inputs",
            source,
            "--outputs",
            result,
        ]
        subprocess.run(command, cwd=tmp_path, check=True)
    result = np.load(tmp_path / "out.npz")["y"]
    # Programs written for release 0.1 view the raw bytes that it wrote.
    assert result.tolist() == result.view(bfloat16).tolist() == [6, -8, 1200]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(("positional", "named"), [((A, B), {}), ((A,), {"b": B}), ((), {"b": B, "a": A})])
def test_arrays_go_by_position_or_by_name(tmp_path, save, positional, named):
    save(tmp_path / "in.npz", *positional, **named)
    arrays = read_inputs(tmp_path / "in.npz", [a, b])
    assert arrays["a"].dtype == bfloat16 and (arrays["a"] == A).all() and (arrays["b"] == B).all()


@pytest.mark.parametrize(
    ("positional", "named", "message"),
    [
        ((A, B, B), {}, r"more arrays \(3\) than there are inputs. The inputs are: a, b."),
        ((A,), {}, "no array for b"),
        ((A,), {"a": A}, "both by position and by name"),
        ((A,), {"bb": B}, "'bb', which is not an input"),
        ((A, np.array([None])), {}, "Object arrays"),
    ],
)
def test_arrays_that_do_not_match_the_inputs(tmp_path, positional, named, message):
    np.savez(tmp_path / "in.npz", *positional, **named)
    with pytest.raises(kf.ArgumentError, match=message):
        read_inputs(tmp_path / "in.npz", [a, b])


def test_float32_is_not_rounded_to_bfloat16(tmp_path):
    np.save(tmp_path / "in.npy", B)
    assert read_inputs(tmp_path / "in.npy", [a, b], partial=True)["a"].dtype == np.float32


@pytest.mark.parametrize("name", ["in.npy", "in.npz"])
def test_a_file_that_is_cut_short_is_named(tmp_path, name):
    write_arrays(path := tmp_path / name, {"b": B})
    whole = path.read_bytes()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(kf.ArgumentError, match=f"cannot read .*{name}"):
            read_inputs(path, [b])


def test_an_npy_file_holds_one_output(tmp_path):
    with pytest.raises(kf.ArgumentError, match="only one array, not a, b"):
        write_arrays(tmp_path / "out.npy", {"a": A, "b": B})
