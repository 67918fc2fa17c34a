"""What a user is told when a check is partial, slow or too large."""

import json
import resource
import subprocess
import threading

import kernelfarm as kf
import pytest
from kernelfarm.runtime.memory import tightest_memory_limit
from kernelfarm.tuner.checking import cases
from kernelfarm.tuner.run import run
from support.lab import KERNELFARM
from support.tuning import ScriptedBuilder, simulate


def kernelfarm(*arguments, **options):
    return subprocess.run([*KERNELFARM, *map(str, arguments)], capture_output=True, text=True, **options)


def test_what_is_unchecked_reaches_the_result_the_summary_and_the_report(tmp_path):
    x = kf.placeholder((64,), name="x")
    workload = kf.Workload(
        [x], [kf.compute((64,), lambda i: kf.reinterpret(kf.exp(x[i]), "int32"), name="y")]
    )
    gap = "rounding could hide any error in 64 of the 64 elements of y"
    assert simulate(2, workload=workload).unchecked == gap
    assert simulate(2).unchecked is None
    (tmp_path / "bits.py").write_text(
        f"import kernelfarm as kf\ndef bits(): return kf.Workload.from_json({workload.to_json()!r})"
    )
    tune = ("tune", "bits.py:bits", "--trials", 1, "--threads", 1)
    assert f"unchecked {gap}" in kernelfarm(*tune, cwd=tmp_path).stdout
    assert json.loads(kernelfarm(*tune, "--json", cwd=tmp_path).stdout)["results"][0]["unchecked"] == gap
    kernelfarm("report", "-o", "report.html", cwd=tmp_path, check=True)
    assert gap in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("slow", "message"),
    [
        ("reference", "the reference outputs .* were still being computed"),
        ("builder", "computing the reference outputs took .* a candidate was still being built"),
    ],
)
def test_a_run_with_no_finished_trial_says_where_the_time_went(slow, message, monkeypatch):
    ended = threading.Event()
    builder = ScriptedBuilder(lambda number: ended.wait(4) and number) if slow == "builder" else None
    if slow == "reference":
        monkeypatch.setattr(run, "make_cases", lambda *_: ended.wait(60))
    try:
        with pytest.raises(kf.Error, match=message):
            simulate(builder=builder, time_limit=1.5)
    finally:
        ended.set()


@pytest.mark.parametrize(
    ("kind", "name"), [(resource.RLIMIT_AS, "ulimit -v"), (resource.RLIMIT_DATA, "ulimit -d")]
)
def test_a_workload_past_the_memory_limit_is_refused(kind, name, tmp_path):
    def limit():
        resource.setrlimit(kind, (4 << 30, 4 << 30))

    done = kernelfarm("tune", "matmul", "m=9000", "n=9000", "k=4", cwd=tmp_path, preexec_fn=limit)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert f"({name}) is limited to 4.0 GiB" in done.stderr


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/a/b",
            "sys/fs/cgroup/a/b/memory.max": "max",
            "sys/fs/cgroup/a/memory.max": 2**29,
        },
        {
            "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/1",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 2**29,
        },
    ],
    ids=["a parent in version 2", "a container in version 1"],
)
def test_a_control_group_limits_memory(files, tmp_path):
    for name, text in {**files, "proc/self/status": "Name:\tpython\nRssAnon:\t1024 kB"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert tightest_memory_limit(tmp_path) == (2**29 - 2**20, "the control group is limited to 0.5 GiB")


def test_an_allocation_that_fails_is_a_refusal(monkeypatch):
    monkeypatch.setattr(cases, "evaluate_stage", lambda *_: bytearray(1 << 60))
    with pytest.raises(kf.ArgumentError, match="memory ran out while preparing to check double"):
        simulate(2)
