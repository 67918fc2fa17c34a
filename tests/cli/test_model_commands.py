"""From an ONNX file to onnxruntime's answer, by the documented commands, natively and under QEMU."""

import json
import shlex
import signal
import subprocess
import sys

import kernelfarm as kf
import numpy as np
import onnx
import onnxruntime
import pytest
from kernelfarm.cli.main import main
from kernelfarm.runtime.export.linking import run_zig
from onnx import helper, numpy_helper
from support.emulators import EMULATORS
from support.lab import Lab, kernelfarm
from support.onnx_cases import parsed
from support.tuning import EXAMPLES, Tuning

ARM = EMULATORS["aarch64"]
MODEL = "my models/net.ONNX"
IMAGE = np.random.default_rng(0).normal(size=(2, 3, 12, 12)).astype(np.float32)
PROGRAM = """
#include <stdio.h>
#include "net.h"
static _Alignas(64) float image[2 * 3 * 12 * 12], scores[2 * 5];
int main(void) {
    kf_net *net = kf_net_create(1);
    if (!net || !fread(image, sizeof image, 1, stdin)) return 1;
    kf_net_run(net, image, scores);
    kf_net_destroy(net);
    return !fwrite(scores, sizeof scores, 1, stdout);
}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds the model and its inputs."""
    folder, random = tmp_path_factory.mktemp("model"), np.random.default_rng(1)
    shapes = {"filters": (8, 3, 3, 3), "bias": (8,), "head": (5, 8 * 6 * 6)}
    graph = helper.make_graph(
        [
            helper.make_node("Conv", ["image", "filters", "bias"], ["a"], "/stem/Conv", pads=[1] * 4),
            helper.make_node("Relu", ["a"], ["b"], "/stem/Relu"),
            helper.make_node("MaxPool", ["b"], ["c"], "pool\x1b[2J", kernel_shape=[2, 2], strides=[2, 2]),
            helper.make_node("Flatten", ["c"], ["d"], "flatten"),
            helper.make_node("Gemm", ["d", "head"], ["scores"], "/head/Gemm", transB=1),
        ],
        "net",
        [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["batch size", 3, 12, 12])],
        [helper.make_tensor_value_info("scores", onnx.TensorProto.FLOAT, ["batch size", 5])],
        [
            numpy_helper.from_array(random.normal(size=shape).astype(np.float32), name)
            for name, shape in shapes.items()
        ],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    (folder / MODEL).parent.mkdir()
    (folder / MODEL).write_bytes(model.SerializeToString())
    np.savez(folder / "in.npz", image=IMAGE)
    return folder


@pytest.fixture
def run(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["kernelfarm", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        output, errors = capsys.readouterr()
        assert ended.value.code == status, errors
        return errors if status else output

    return run


def assert_as_onnxruntime(scores):
    [expected] = onnxruntime.InferenceSession(MODEL).run(None, {"image": IMAGE})
    np.testing.assert_allclose(scores.reshape(expected.shape), expected, atol=1e-4 * np.abs(expected).max())


def from_c(folder, system, emulator):
    (folder / "main.c").write_text(PROGRAM)
    run_zig(
        [
            "cc",
            "-target",
            f"{system}.2.17",
            "-O2",
            "-rtlib=none",
            "-I.",
            "main.c",
            "net.o",
            "-lpthread",
            "-lm",
            "-o",
            "program",
        ],
        folder,
    )
    return np.frombuffer(subprocess.check_output([*emulator, "./program"], input=IMAGE.tobytes()), np.float32)


def test_tune_for_two_keys_then_build_and_call_from_python_and_c(folder, run):
    with Lab(folder) as lab:
        lab.start_device("pi", *ARM.options, wait=False)
        lab.start_device("pc")
        lab.wait_for("pi", "idle")
        where = ("--tracker", lab.address)
        tuning = kernelfarm(
            "tune", MODEL, "--inputs", "in.npz", "--trials", 6, *where, "--key", "pc", "--key", "pi"
        )
        assert tuning.returncode == 0, tuning.stderr
        assert tuning.stdout.count("checked   the whole model against the reference") == 2
        assert tuning.stdout.count("failures  none") == 2 and "(emulated" in tuning.stdout
        for key in ("pc", "pi"):
            assert "3 kernels" in run("build", MODEL, "batch size=2", "--key", key, "-o", f"{key}.kfm")
            files = ("--inputs", "in.npz", "--outputs", "out.npz")
            assert "/stem/Conv, /stem/Relu" in run(
                "run", f"{key}.kfm", *files, "--profile", *where, "--key", key
            )
            assert_as_onnxruntime(np.load("out.npz")["scores"])
    assert_as_onnxruntime(kf.load("pc.kfm")(image=IMAGE))
    run("build", MODEL, "--inputs", "in.npz", "--key", "pc", "-o", "net.o")
    assert_as_onnxruntime(from_c(folder, f"{kf.Target.parse('native').architecture}-linux-gnu", []))
    run("build", MODEL, "--inputs", "in.npz", "--key", "pi", "-o", "net.o")
    assert_as_onnxruntime(from_c(folder, ARM.system, shlex.split(ARM.command)))
    run("report")
    page = (folder / "report.html").read_text()
    assert page.count("Whole model") == 2 and page.count("The limit is a roofline") == 1
    assert "/head/Gemm" in page and "\x1b" not in page


def test_ctrl_c_keeps_the_trials_and_the_next_run_resumes(folder):
    arguments = (folder / "interrupted.db", folder / MODEL, "batch size=2", "--threads", 1)
    with Tuning(*arguments, "--time", 100) as tuning:
        tuning.wait_for(3)
        tuning.process.send_signal(signal.SIGINT)
        [first] = tuning.finish(130)["results"]
    assert first["best_seconds"] is None and first["estimated_seconds"] > 0
    assert "before the whole model was checked" in first["unchecked"]
    with Tuning(*arguments, "--trials", 1) as tuning:
        [second] = tuning.finish()["results"]
    assert sum(kernel["resumed"] for kernel in second["kernels"]) == first["trials"]
    assert second["best_seconds"] <= second["untuned_seconds"] and second["error"] < 1e-4


def test_build_for_a_gpu_and_the_cpu_then_run(run, stand_in):
    chosen = (MODEL, "batch size=2", "--target", "nvidia/t4", "--untuned", "--on-cpu", "/stem/*")
    assert "conv (cpu)" in run("show", *chosen, "--as", "graph")
    assert "0 of 2 kernels tuned; 1 more on llvm" in run("build", *chosen, "-o", "gpu.kfm")
    run("run", "gpu.kfm", "--inputs", "in.npz", "--outputs", "out.npz")
    assert_as_onnxruntime(np.load("out.npz")["scores"])
    assert "only a model has nodes" in run("show", "matmul", "--on-cpu", "C", status=2)


def test_build_in_reduced_precision(run):
    chosen = (MODEL, "batch size=2", "--untuned")
    run("build", *chosen, "-o", "wide.kfm")
    run("build", *chosen, "--precision", "bfloat16", "-o", "narrow.kfm")
    wide, narrow = kf.load("wide.kfm")(IMAGE), kf.load("narrow.kfm")(IMAGE)
    assert narrow.dtype == np.float32 and 1e-5 < np.abs(narrow - wide).max() / np.abs(wide).max() < 0.03
    assert "not 'half'" in run("show", *chosen, "--precision", "half", status=1)
    assert "it is for a model" in run("show", "matmul", "--precision", "float16", status=2)


def test_missing_sizes_come_ready_to_paste(run):
    pasted = shlex.split(run("show", MODEL, status=1).splitlines()[-1])
    assert pasted == [MODEL, "batch size=1"]
    graph = run("show", *pasted, "--as", "graph")
    assert "float32[1, 5]" in graph and "/stem/Conv" in graph and "\x1b" not in graph
    assert "float32[4, 5]" in run("show", MODEL, "image=4,3,12,12", "--as", "graph")
    np.save("image.npy", IMAGE)
    assert "float32[2, 5]" in run("show", MODEL, "--inputs", "image.npy", "--as", "graph")


@pytest.mark.parametrize(
    ("size", "status", "message"),
    [
        ("batch size=512..1", 2, "LEAST..MOST"),
        ("batch size=-1", 2, "NAME=128"),
        ("2", 2, "NAME=128"),
        ("batch=2", 1, "batch size"),
    ],
)
def test_a_bad_size_is_explained(run, size, status, message):
    assert message in run("show", MODEL, size, status=status)


def test_building_needs_records_or_untuned(run):
    arguments = ("build", MODEL, "batch size=2", "--db", "none.db")
    assert "--untuned" in run(*arguments, "-o", "net.kfm", status=1)
    assert "would destroy" in run(*arguments, "--untuned", "-o", MODEL, status=2)
    result = json.loads(run(*arguments, "--untuned", "-o", "net.kfm", "--json"))
    assert (result["kernels"], result["tuned"]) == (3, 0)
    assert len(json.loads(run("run", "net.kfm", "--profile", "--json"))["profile"]) == 3


def test_a_function_may_give_a_model(run):
    plan = run("show", f"{EXAMPLES / 'network.py'}:classifier", "size=8", "width=4", "--db", "none.db")
    assert "pool main" in plan and "block4_out" in plan


def test_a_kernel_cut_from_the_model_is_scheduled_by_hand_and_used(folder, run):
    model = (MODEL, "--inputs", "in.npz", "--threads", 1, "--db", "hand.db")
    assert run("show", *model, "--as", "workload").count("kf.Workload(") == 3
    assert "Did you mean gemm" in run("show", *model, "--kernel", "gem", status=1)
    text = run("show", *model, "--as", "workload", "--kernel", "gemm")
    (folder / "gemm.py").write_text(text)
    assert run("show", "gemm.py", "--as", "workload") == text

    def by_hand(s):
        *_, k = s.loops(next(stage for stage in s.stages if stage.op.reduction))
        s.vectorize(s.split(k, 16)[1])
        s.annotate("output", "by_hand")

    kf.tune(kf.Workload.from_text(text), space=by_hand, trials=1, threads=1, db="hand.db")
    assert "by_hand" in run("show", "gemm.py", "--as", "trace", "--db", "hand.db")
    assert "by_hand" in run("show", *model, "--kernel", "gemm")
    run("build", *model, "-o", "hand.kfm")
    assert_as_onnxruntime(kf.load("hand.kfm")(IMAGE))

    (folder / "bad.py").write_text(text.replace("kf.sum", "kf.summ"))
    assert "bad.py:" in run("build", "bad.py", "--untuned", "-o", "bad.kfm", status=1)
    assert "takes no arguments" in run("show", "gemm.py", "n=3", status=2)


def test_a_range_is_a_run_time_size(run):
    run("build", MODEL, "batch size=1..8@2", "--untuned", "-o", "ranged.kfm")
    module = kf.load("ranged.kfm")
    np.testing.assert_allclose(module(IMAGE[:1]), module(IMAGE)[:1], rtol=1e-4)
    np.save("image.npy", IMAGE)
    assert "net on" in run("run", "ranged.kfm", "--inputs", "image.npy") and "net on" in run(
        "run", "ranged.kfm"
    )
    assert "batch size: 0 to 4" in run("show", MODEL, "batch size=0..4", "--as", "graph")


def test_state_and_sums_of_sizes_are_given_among_the_sizes(run):
    text = """model (float[past] past_0, float[n] new, float[total] mask)
        => (float[?] present_0, float[?] y) {
        present_0 = Concat<axis = 0>(past_0, new)  y = Mul(present_0, mask) }"""
    onnx.save(parsed(text), "cache.onnx")
    shown = run(
        "show", "cache.onnx", "past=0..6", "n=1..3", "total=past+n", "past_*=present_*", "--as", "graph"
    )
    assert "mask: float32[past + n]" in shown and "state       1 of the inputs" in shown
