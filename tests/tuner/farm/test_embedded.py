"""Tuning on this machine, with the private tracker and device."""

import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import kernelfarm as kf
import psutil
import pytest
from support.lab import eventually, is_gone
from support.lab_kernels import HANG, ILLEGAL, SEGFAULT, SIZE, doubler, spin, store
from support.tuning import SMALL_MATMUL, ScriptedBuilder, Tuning, doubling, number_of, numbered, rows, stored

ENDLESS = (*SMALL_MATMUL, "--threads", 1, "--time", 150)


def test_bad_candidates_are_recorded_with_their_cause_and_never_best(tmp_path):
    modules = [
        doubler(spin(40_000)),
        doubler(count=0),
        doubler(count=SIZE // 2),
        doubler(store(0.5, 17)),
        doubler(SEGFAULT),
        doubler(HANG),
        doubler(ILLEGAL),
        doubler(spin(10_000)),
    ]
    before = set(psutil.Process().children(recursive=True))
    builder = ScriptedBuilder(modules.__getitem__)
    result = kf.tune(doubling(), space=numbered(8), builder=builder, threads=1, db=tmp_path / "db")
    assert number_of(result.schedule) == 7 and result.spread is not None
    assert result.failures == {"wrong_output": 3, "crash": 2, "time_limit": 1}
    messages = " ".join(row["message"] or "" for row in rows(tmp_path / "db"))
    for detail in ("y[17] is 0.5, but should be", "y[32] is nan (never written)", "SIGSEGV", "SIGILL"):
        assert detail in messages
    assert set(psutil.Process().children(recursive=True)) <= before


def test_ctrl_c_stops_with_everything_saved(tmp_path):
    with Tuning(tmp_path / "db", *ENDLESS, start_new_session=True) as tuning:
        tuning.wait_for(5)
        helpers = tuning.descendants()
        os.killpg(tuning.process.pid, signal.SIGINT)  # As a terminal does.
        summary = tuning.finish(130)
    assert summary["interrupted"] and summary["trials"] == stored(tmp_path / "db")
    assert summary["results"][0]["best_seconds"] > 0
    eventually(lambda: all(map(is_gone, helpers)))


def test_after_sigkill_the_trials_remain_and_nothing_else_does(tmp_path):
    with Tuning(tmp_path / "db", *ENDLESS) as tuning:
        tuning.wait_for(5)
        helpers, trials = tuning.descendants(), stored(tmp_path / "db")
        [folder] = [Path(each.cmdline()[4]) for each in helpers if "embedded_lab" in " ".join(each.cmdline())]
        # That the only way in is a socket in this folder is what keeps other users out.
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700 and (folder / "tracker").is_socket()
        assert not [each for each in helpers if not is_gone(each) and listens(each)]
        tuning.process.kill()
        eventually(lambda: all(map(is_gone, helpers)) and not folder.exists())
    assert kf.Database(tmp_path / "db").best(kf.ops.matmul(96, 80, 64)) is not None
    assert stored(tmp_path / "db") >= trials


def listens(process):
    try:
        return process.net_connections("inet")
    except psutil.NoSuchProcess:
        return False


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_user_cannot_reach_the_private_tracker():
    from kernelfarm.tuner.farm.embedded_lab import EmbeddedLab

    lab = EmbeddedLab(frozenset(os.sched_getaffinity(0)))
    try:
        path = lab.wait_for_address().removeprefix("unix:")
        script = "import os, socket, sys; os.setuid(int(sys.argv[1]));"
        script += "socket.socket(socket.AF_UNIX).connect(sys.argv[2])"
        own, other = (
            subprocess.run([sys.executable, "-c", script, user, path], capture_output=True, text=True)
            for user in ("0", "65534")
        )
    finally:
        lab.close()
    assert own.returncode == 0 and "PermissionError" in other.stderr


def test_a_killed_builder_loses_no_trial(tmp_path):
    with Tuning(tmp_path / "db", *SMALL_MATMUL, "--threads", 1, "--trials", 40) as tuning:
        tuning.wait_for(2)
        builders = [each for each in tuning.descendants() if "build_worker" in " ".join(each.cmdline())]
        for builder in builders:
            builder.kill()
        summary = tuning.finish()
    assert builders and (summary["trials"], summary["failures"], stored(tmp_path / "db")) == (40, {}, 40)


EXTENSION = """
from kernelfarm.experimental import instruction

@instruction
def chop(schedule, loop, size):
    return schedule.split(loop, size)
"""
SCRIPT = """
import kernelfarm as kf
print("ran")
def space(s):
    s.chop(s.loops("C")[0], s.sample_choice([2, 4, 8]))
print(kf.tune(kf.ops.matmul(16, 16, 16), space=space).trials)
"""


@pytest.mark.parametrize("definition", ["import mine", EXTENSION], ids=["in a module", "in the script"])
def test_a_users_own_instruction_reaches_the_builders(tmp_path, definition):
    (tmp_path / "mine.py").write_text(EXTENSION)
    (tmp_path / "script.py").write_text(definition + SCRIPT)
    assert subprocess.check_output([sys.executable, tmp_path / "script.py"], text=True).split() == [
        "ran",
        "3",
    ]
