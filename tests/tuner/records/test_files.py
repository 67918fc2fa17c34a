"""The database as a file: its formats, its log, and sharing it."""

import contextlib
import io
import shutil
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import kernelfarm as kf
import pytest
from kernelfarm.tuner.records.database import reading
from kernelfarm.tuner.records.report import render
from kernelfarm.tuner.records.store import RecordStore
from kernelfarm.tuner.records.writer import RecordWriter
from support.tuning import SMALL_MATMUL, Tuning, doubling, exported, rows, simulate

FIXTURES = Path(__file__).parents[2] / "fixtures"


def writing(db):
    return contextlib.closing(RecordWriter(RecordStore(db, writable=True)))


def export_from_read_only_folder(db):
    """File permissions would not stop root, so the folder is mounted read-only."""
    mount = 'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0" && exec "$@"'
    script = "import kernelfarm as kf, sys; kf.Database(sys.argv[1]).export(sys.stdout)"
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, db.parent]
    done = subprocess.run([*command, sys.executable, "-c", script, db], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return len(done.stdout.splitlines()), done.stderr


def test_format_1_is_read_as_it_is_and_migrated_by_the_first_writer(tmp_path):
    db = Path(shutil.copy(FIXTURES / "database-1.db", tmp_path))
    lines, stored = exported(db), list(map(tuple, rows(db)))
    assert "matmul" in render(db) and export_from_read_only_folder(db) == (4, "")
    assert db.read_bytes() == (FIXTURES / "database-1.db").read_bytes()
    simulate(3, db=db)
    assert rows(db, "PRAGMA user_version")[0][0] == 2
    assert exported(db)[:4] == lines and list(map(tuple, rows(db)))[:4] == stored


def test_a_database_of_format_2_still_opens(tmp_path):
    db = Path(shutil.copy(FIXTURES / "database-2.db", tmp_path))
    lines = exported(db)
    assert sorted(line["seconds"] or 0 for line in lines) == pytest.approx([0, 4e-3, 6e-3, 8e-3])
    [withheld] = [line for line in lines if line["failure"]]
    assert (withheld["measured_seconds"], withheld["history"][-1]["failure"]["cause"]) == (1e-3, "crash")
    with reading(db) as records:
        assert records.documents("note") == {("first", 2): {"seconds": [1.5]}}
    assert "Not fully checked: half of y" in render(db)


def test_documents_are_kept_by_kind_key_and_run(tmp_path):
    with writing(tmp_path / "db") as records:
        first, second = records.add_run(), records.add_run()
        for kind, key, run, content in [
            ("model", "b", second, 1),
            ("model", "a", first, 2),
            ("model", "a", second, 3),
            ("model", "a", second, {"revised": True}),
            ("other", "a", first, 4),
        ]:
            records.set_document(kind, key, run, content)
        assert list(records.documents("model").values()) == [2, {"revised": True}, 1]
        assert list(records.documents("model", "a")) == [("a", first), ("a", second)]


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_a_run_as_ctrl_c_does_and_leaves_one_file(tmp_path, ending):
    def as_in_a_terminal():
        signal.signal(ending, signal.SIG_DFL)

    with Tuning(tmp_path / "db", *SMALL_MATMUL, "--trials", 9999, preexec_fn=as_in_a_terminal) as tuning:
        tuning.wait_for(1)
        tuning.process.send_signal(ending)
        tuning.process.send_signal(ending)
        summary = tuning.finish(130)
    assert summary["interrupted"] and [path.name for path in tmp_path.iterdir()] == ["db"]
    assert export_from_read_only_folder(tmp_path / "db") == (summary["trials"], "")


def test_a_copy_says_so_if_it_lacks_its_log_and_is_one_file_after_a_read_if_not(tmp_path, caplog):
    simulate(3, db=(db := tmp_path / "db"))
    alone, whole = tmp_path / "alone" / "db", tmp_path / "whole" / "db"
    with writing(db):
        simulate(5, db=db)
        for copy, files in ((alone, [db]), (whole, [db, f"{db}-wal"])):
            copy.parent.mkdir()
            # Closing a file in this process would drop SQLite's locks on it.
            subprocess.run(["cp", *files, copy.parent], check=True)
    assert len(exported(whole)) == len(exported(db)) == 5 and "lacks" not in caplog.text
    assert export_from_read_only_folder(whole) == (5, "")
    exported(alone)
    assert f"{alone} lacks its log, db-wal" in caplog.text
    count, warning = export_from_read_only_folder(alone)
    assert count >= 3 and "lacks its log" in warning


def test_a_run_can_write_while_an_export_waits_for_its_reader(tmp_path, monkeypatch):
    monkeypatch.setattr("kernelfarm.tuner.records.store._BUSY_SECONDS", 0.5)
    simulate(5, db=(db := tmp_path / "db"))

    class Pager(io.StringIO):
        def write(self, text):
            if not self.tell():
                assert simulate(8, db=db).trials == 3
            return super().write(text)

    assert kf.Database(db).export(Pager()) == 8
    assert [path.name for path in tmp_path.iterdir()] == ["db"]


def test_many_damaged_records_get_a_few_lines_and_a_count(tmp_path, caplog):
    simulate(3, db=(db := tmp_path / "db"))
    with contextlib.closing(sqlite3.connect(db)) as connection, connection:
        connection.executemany(
            "INSERT INTO records (task, run, elapsed, trace, trace_digest, seconds) "
            "VALUES (1, 1, 0, '', ?, 1e-9)",
            [(number,) for number in range(1200)],
        )
    for read in (
        exported,
        render,
        lambda db: kf.Database(db).best(doubling()),
        lambda db: simulate(3, db=db),
    ):
        caplog.clear()
        assert read(db)
        assert len(caplog.messages) == 4 and "1,200 damaged rows" in caplog.messages[-1]


def test_a_misspelt_path_is_named_in_a_warning(tmp_path, caplog):
    assert kf.Database(tmp_path / "typo.db").best(doubling()) is None
    kf.compile(doubling(), db=tmp_path / "typo.db")
    assert [f"no database at {tmp_path / 'typo.db'}" in message for message in caplog.messages] == [True] * 2
