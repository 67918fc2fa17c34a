import json
import os
import pty
import subprocess
import sys

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.cli.main import main
from support.lab import KERNELFARM, Lab
from support.tuning import SMALL_MATMUL, ScriptedBuilder, SimulatedRunner, exported, simulate


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A folder where `kernelfarm tune` ran with its progress on a terminal, and what it printed."""
    folder = tmp_path_factory.mktemp("my kernels")
    terminal, line = pty.openpty()
    command = [*KERNELFARM, "tune", *SMALL_MATMUL, "--trials", "6", "--threads", "1"]
    environment = os.environ | {"TERM": "xterm"}
    summary = subprocess.check_output(command, cwd=folder, stderr=line, text=True, env=environment)
    progress = os.read(terminal, 1 << 16).decode(errors="replace")
    os.close(terminal)
    os.close(line)
    return folder, summary, progress


@pytest.fixture
def run(tuned, monkeypatch, capsys):
    monkeypatch.chdir(tuned[0])
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["kernelfarm", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        output, errors = capsys.readouterr()
        assert ended.value.code == status, errors
        return errors if status else output

    return run


def test_tune_shows_progress_and_a_summary(tuned):
    _, summary, progress = tuned
    assert "matmul on local" in progress and "━" in progress
    for part in ("GFLOP/s", "x the plain schedule", "failures  none", "6 trials in", "kernelfarm.db"):
        assert part in summary


def test_a_plain_schedule_that_is_cut_short_gives_a_lower_bound(run, tmp_path):
    arguments = (
        "tune",
        "matmul",
        "m=512",
        "n=1024",
        "k=2048",
        "--trials",
        1,
        "--db",
        tmp_path / "db",
        "--json",
    )
    [result] = json.loads(run(*arguments))["results"]
    assert result["speedup_is_lower_bound"] and result["speedup"] >= 4


def test_build_then_run_here_and_on_a_device(run, tmp_path):
    module, inputs, outputs = (tmp_path / name for name in ("m.kfm", "in.npz", "out"))
    assert json.loads(run("build", *SMALL_MATMUL, "-o", module, "--json"))["threads"] == 1
    a, b = np.arange(96 * 64, dtype=np.float32).reshape(96, 64) % 5, np.ones((80, 64), np.float32).T
    np.savez(inputs, a, B=b)
    assert "GFLOP/s (warm" in run("run", module, "--inputs", inputs, "--outputs", outputs)
    np.testing.assert_array_equal(np.load(outputs)["C"], a @ b)
    with Lab(tmp_path) as lab:
        lab.start_device("board")
        result = json.loads(
            run("run", module, "--tracker", lab.address, "--key", "board", "--flush", "--json")
        )
    assert (result["device"], result["mode"]) == ("board", "flushed") and result["seconds"] > 0

    np.savez(inputs, A=a.astype(np.float64), B=b)
    assert "float64" in run("run", module, "--inputs", inputs, status=1)
    assert "as an .npz" in run("run", module, "--inputs", module, status=1)
    assert "would destroy" in run("run", module, "--outputs", module, status=2)


@pytest.mark.parametrize(
    ("view", "part"),
    [("schedule", "C"), ("trace", "s.split("), ("loops", "for "), ("LL", "define"), ("asm", "ret")],
)
def test_a_record_prints_from_the_database_alone(run, view, part):
    best = min(map(json.loads, run("export").splitlines()), key=lambda line: line["seconds"])
    text = run("show", "--record", best["id"], "--as", view)
    assert part in text
    assert text == run("show", "MatMul", "K=64", "m=96", "n=080", "--key", "local", "--as", view)


def test_untuned_needs_no_database_and_builds_for_any_target(run, tmp_path):
    run(
        "build",
        "matmul",
        "--untuned",
        "--target",
        "raspberry-pi-5",
        "--db",
        tmp_path / "db",
        "-o",
        tmp_path / "m",
    )
    assert kf.load(tmp_path / "m").target.architecture == "aarch64"
    assert not (tmp_path / "db").exists()


def test_report_writes_a_page(run, tmp_path):
    run("report", "-o", tmp_path / "report.html")
    assert "matmul(A: float32[96, 64]" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("name", ["my ops.v2.py", "json.py", "plain_ops.py", "OPS.PY"])
def test_a_workload_file_may_be_named_and_saved_in_any_way(run, tmp_path, name):
    text = "import kernelfarm as kf\r\nprint('noise')\r\n"
    text += "def tiny(m, dtype): return kf.ops.matmul(m, 8, 8, dtype=dtype)\r\n"
    (tmp_path / name).write_bytes(text.encode("utf-8-sig"))
    shown = run(
        "show", f"{tmp_path / name}:tiny", "m=8", "dtype=float64", "--untuned", "--as", "loops", "--json"
    )
    assert "float64" in json.loads(shown)["text"]


def test_a_fault_in_a_workload_file_points_at_its_line(run, tmp_path):
    (file := tmp_path / "faulty_ops.py").write_text(
        "def broken():\n    return 1 / 0\ndef empty(): pass\ndef sized(n): pass\n"
    )
    assert f"ZeroDivisionError: division by zero\n  {file}:2" in run("tune", f"{file}:broken", status=1)
    assert "must return a kf.Workload" in run("show", f"{file}:empty", status=1)
    assert "Did you mean broken?" in run("show", f"{file}:brokn", status=2)
    assert "missing a required argument: 'n'" in run("show", f"{file}:sized", status=2)


def test_a_compiled_module_is_no_workload(run):
    assert "model.kfm is a compiled module" in run("show", "model.kfm", status=2)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("tune matmull", 2, "Did you mean matmul"),
        ("tune matmul --time 0", 2, "above zero"),
        ("tune matmul --key pi5", 2, "--tracker"),
        ("tune matmul --ray 127.0.0.1:1", 2, "Give a tracker"),
        ("tune matmul --tracker 127.0.0.1:1 --key cpu", 1, "no tracker answers"),
        ("show matmul size=3", 2, "no argument 'size'"),
        ("show matmul m", 2, "NAME=VALUE"),
        ("show matmul m=1 m=2", 2, "twice"),
        ("show matmul m=big", 1, "big"),
        ("show missing.py:f", 2, "no file missing.py"),
        ("show matmul", 1, "It has:\n  matmul(A: float32[96, 64]"),
        ("show matmul --target pi", 1, "not a target"),
        ("show matmul --key locl", 1, "Did you mean local?"),
        ("show matmul --db other.db", 1, "no database at other.db"),
        ("show --record 999", 1, "no record 999"),
        ("show", 2, "WORKLOAD"),
        ("build matmul --untuned -o kernelfarm.db", 2, "would destroy"),
        ("build matmul --untuned -o no/such/folder.kfm", 1, "cannot write"),
        ("report --db other.db", 1, "no database"),
        ("run missing.kfm", 1, "cannot read"),
    ],
)
def test_bad_input_is_named_and_loses_nothing(run, tuned, arguments, status, message):
    before = run("export")
    assert message in run(*arguments.split(), status=status)
    assert run("export") == before
    assert [path.name for path in tuned[0].iterdir()] == ["kernelfarm.db"]


def test_a_failure_is_shown_with_its_device_and_its_message_stays_text(run, tmp_path):
    hostile, db = "\x1b[2Jwiped\x9b\udcff\nline 2", tmp_path / "db"
    builder = ScriptedBuilder(lambda number: number or kf.Failure("build", hostile))
    with pytest.raises(kf.KernelError) as raised:
        simulate(2, builder=builder, runner=SimulatedRunner(lambda *_: kf.Failure("crash", hostile)), db=db)
    crashed = next(line["id"] for line in exported(db) if line["device"])
    run("report", "--db", db, "-o", tmp_path / "report.html")
    shown = subprocess.run([*KERNELFARM, "show", "--record", str(crashed), "--db", db], capture_output=True)
    for text in (
        str(raised.value),
        shown.stderr.decode(),
        run("build", "--record", crashed, "--db", db, "-o", tmp_path / "m", status=1),
        (tmp_path / "report.html").read_text(),
    ):
        assert r"\x1b[2Jwiped\x9b\udcff" in text and "on runner" in text and "\x1b" not in text
