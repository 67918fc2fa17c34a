"""Each architecture and each kind of device, from starting its agent to running what was tuned on it.

Every step is the command that the docs give, and the emulators' options are read from the docs' own table.
"""

import json
import re
from pathlib import Path

import kernelfarm as kf
import numpy as np
import pytest
from support.emulators import require, require_sound_vectors, ssh_server
from support.lab import Lab, eventually, kernelfarm
from support.tuning import Tuning

ROOT = Path(__file__).parents[1]
EMULATED = dict(re.findall(r"\| `(\S+)` \| `(qemu-.*)` \|", (ROOT / "docs/cross-compiling.md").read_text()))
KEYS = ["native", "ssh", "cuda", *EMULATED]
MATMUL = ("matmul", "m=3", "n=16", "k=4")
A, B = (
    np.arange(height * width, dtype="float32").reshape(-1, width) % 7 for height, width in ((3, 4), (4, 16))
)


def succeed(*arguments, **options):
    done = kernelfarm(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    require_sound_vectors()
    require(*(f"{command.split()[-1]}/lib/libc.so.6" for command in EMULATED.values()))
    with ssh_server(tmp_path_factory.mktemp("ssh")) as server, Lab(tmp_path_factory.mktemp("lab")) as lab:
        lab.start_device("native", wait=False)
        lab.start_device("ssh", "--ssh", server.host, wait=False)
        lab.start_device(
            "cuda", "--cuda", "0", wait=False, PYTHONPATH=str(ROOT / "tests/runtime/cuda/stand_in")
        )
        for target, command in EMULATED.items():
            lab.start_device(target, "--emulator", command, "--target", target, wait=False)
        for key in KEYS:
            eventually(
                lambda key=key: (device := lab.device(key)) and (device.state == "idle" or device.last_error),
                150,
            )
            assert lab.device(key).state == "idle", lab.log("agents")
        yield lab


@pytest.fixture(scope="module")
def tuned(lab):
    """One tune for all the keys. Its value is the database, and the summary's result for each key."""
    db, keys = lab.folder / "records.db", [word for key in KEYS for word in ("--key", key)]
    with Tuning(db, *MATMUL, "--tracker", lab.address, "--trials", 2, *keys) as tuning:
        summary = tuning.finish()
    assert not summary["failures"]
    return db, {result["key"]: result for result in summary["results"]}


def run_on(lab, key, module, folder):
    np.savez(folder / "in.npz", A, B)
    arrays = ["--inputs", folder / "in.npz", "--outputs", folder / "out.npz"]
    timing = json.loads(succeed("run", module, "--tracker", lab.address, "--key", key, *arrays, "--json"))
    np.testing.assert_array_equal(np.load(folder / "out.npz")["C"], A @ B)
    return timing


def test_the_docs_give_an_emulator_for_each_foreign_architecture():
    units = {(target.architecture, target.vector_bytes > 0) for target in map(kf.Target.parse, EMULATED)}
    assert units == {("arm", True), ("aarch64", True), ("riscv64", False), ("riscv64", True)}


@pytest.mark.timeout(400)  # The first one starts the lab, which may have to build four executors.
@pytest.mark.parametrize("key", KEYS)
def test_what_was_tuned_on_a_device_is_built_and_runs_there(lab, tuned, key, tmp_path):
    db, results = tuned
    mode, identity = "emulated" if key in EMULATED else "warm", lab.device(key).target.identity
    assert (results[key]["target"], results[key]["mode"], results[key]["trials"]) == (identity, mode, 2)

    module = tmp_path / "matmul.kfm"
    built = json.loads(succeed("build", *MATMUL, "--key", key, "--db", db, "-o", module, "--json"))
    assert built["target"] == identity and built["seconds"] > 0
    timing = run_on(lab, key, module, tmp_path)
    assert (timing["device"], timing["mode"]) == (key, mode)


@pytest.mark.parametrize("key", ["ssh", "armv7", "riscv64"])
def test_a_model_runs_with_its_weights_on_a_bare_board(lab, key):
    x, weight = kf.placeholder(A.shape), kf.placeholder(B.shape)
    model = kf.Model([x], [kf.nn.max(kf.nn.matmul(x, weight), axis=1)], weights={weight: B})
    with kf.connect(lab.address) as client, client.lease(key) as device:
        remote = device.load(kf.compile(model, device.target))
        np.testing.assert_array_equal(remote(A), (A @ B).max(1))
        assert len(remote.profile(A, seconds=0).steps) == 2


def test_what_was_timed_on_an_emulator_is_not_offered_for_real_hardware(tuned):
    for target in EMULATED:
        assert kf.Database(tuned[0]).best(kf.ops.matmul(3, 16, 4), target) is None


def test_a_lab_tunes_for_an_older_target_than_its_device(lab):
    workload = kf.ops.matmul(3, 16, 4)
    for key, target in (("raspberry-pi-5", "aarch64"), ("cuda", "nvidia/t4")):
        result = kf.tune(workload, trials=1, tracker=lab.address, key=key, target=target)
        assert result.module.target.identity == kf.Target.parse(target).identity
        assert (result.mode == "emulated") == (key in EMULATED)
    with pytest.raises(
        kf.TargetError, match=r"cannot tune for .*cortex-a76.* on .*cortex-a72.*lacks dotprod"
    ):
        kf.tune(workload, tracker=lab.address, key="raspberry-pi-4", target="raspberry-pi-5")
