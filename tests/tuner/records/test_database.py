import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kernelfarm as kf
import numpy as np
import pytest
from support.tuning import SimulatedRunner, doubling, exported, number_of, rows, simulate

TESTS = Path(__file__).parents[2]


@pytest.fixture
def db(tmp_path):
    path = tmp_path / "my records? 100%.db"
    simulate(6, db=path)
    return path


def test_the_best_replays_on_a_renamed_workload(db):
    best = kf.Database(db).best(doubling(name="other"), "native")
    assert (number_of(best), best.workload.name) == (0, "other")
    assert kf.Database(db).best(doubling(65)) is None
    assert [path.name for path in db.parent.iterdir()] == [db.name]


def test_a_missing_file_has_no_best_and_is_not_made(tmp_path):
    assert kf.Database(tmp_path / "none.db").best(doubling()) is None
    assert not list(tmp_path.iterdir())


def test_an_exported_line_is_enough_to_rebuild_its_kernel(db):
    lines = exported(db)
    best = min(lines, key=lambda line: line["seconds"])
    workload = kf.Workload.from_json(json.dumps(best["definition"]))
    assert number_of(kf.Trace.from_json(json.dumps(best["trace"])).apply(workload)) == 0
    assert (len(lines), best["mode"], best["failure"]) == (6, "warm", None)


@pytest.mark.parametrize(
    "damage",
    [
        "trace = substr(trace, 9)",
        "trace = x'ff00'",
        "trace = CAST(x'ff' AS TEXT)",
        "seconds = -1",
        "elapsed = 'x'",
    ],
)
def test_a_damaged_record_is_named_and_the_others_load(db, damage, caplog):
    [[best]] = rows(db, "SELECT id FROM records ORDER BY seconds LIMIT 1")
    rows(db, f"UPDATE records SET {damage} WHERE id = ?", best)
    assert number_of(kf.Database(db).best(doubling())) == 1
    assert f"record {best} of {db} is damaged" in caplog.text
    assert len(exported(db)) == 5
    assert number_of(simulate(6, db=db).schedule) == 0
    assert len(exported(db)) == 6


def test_files_that_are_not_ours_are_refused_and_left_alone(db, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("Not a database, but the only copy.\n" * 20)
    rows(foreign := tmp_path / "foreign.db", "CREATE TABLE people (name)")
    rows(db, "PRAGMA user_version = 99")
    for path, message in ((notes, "not a database"), (foreign, "another program's"), (db, "format 99")):
        before = path.read_bytes()
        with pytest.raises(kf.ArgumentError, match=message):
            simulate(2, db=path)
        assert path.read_bytes() == before


def test_runs_share_one_database_and_store_no_trial_twice(tmp_path):
    def run(seed):
        return simulate(40, db=tmp_path / "db", seed=seed, runner=SimulatedRunner(pace=lambda _: 1.0 + seed))

    with ThreadPoolExecutor() as threads:
        assert [number_of(result.schedule) for result in threads.map(run, range(4))] == [0] * 4
    assert len(exported(tmp_path / "db")) == 40
    assert number_of(kf.Database(tmp_path / "db").best(doubling())) == 0


FULL_DISK = """
import io, pathlib, shutil, sys
import kernelfarm as kf
from support.tuning import *
disk = pathlib.Path(sys.argv[1])
simulate(500, trials=5, db=disk / "db")
try:
    simulate(500, db=disk / "db")
except kf.Error as error:
    print(error)
with suppress(OSError):
    (disk / "filler").write_bytes(bytes(1 << 20))
print(shutil.disk_usage(disk).free, kf.Database(disk / "db").export(io.StringIO()))
"""


def test_a_full_disk_stops_the_run_and_keeps_its_trials(tmp_path):
    mount = 'mount -t tmpfs -o size=400k disk "$0" && exec "$@" "$0"'
    command = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        mount,
        tmp_path,
        sys.executable,
        "-c",
        FULL_DISK,
    ]
    done = subprocess.run(command, capture_output=True, text=True, cwd=TESTS)
    assert done.returncode == 0, done.stderr
    message, counts = done.stdout.splitlines()
    free, records = map(int, counts.split())
    assert "disk is full" in message and free == 0 and records > 10


def test_a_database_of_format_1_still_opens(tmp_path):
    db = shutil.copy(TESTS / "fixtures" / "database-1.db", tmp_path)
    workload = kf.ops.matmul(32, 48, 16)
    schedule = kf.Database(db).best(workload, "llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64-v2")
    a, b = np.ones((32, 16), np.float32), np.ones((16, 48), np.float32)
    np.testing.assert_array_equal(kf.build(schedule)(a, b), a @ b)
    assert len(exported(db)) == 4
