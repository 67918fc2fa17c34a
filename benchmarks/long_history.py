"""The CPU time and memory of `tune`, `report` and `export` on a database with a long history.

    python benchmarks/long_history.py [RECORDS]

A short real run gives the records. They are then copied, each with another name for one of its loops, until
there are 50,000. Each command runs on the short history too, which shows what the long one adds.
"""

import contextlib
import itertools
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import kernelfarm as kf
from kernelfarm.tuner.records.rows import digest

REAL_RECORDS = 128
TUNE = ["tune", "matmul", "m=96", "n=128", "k=160", "--threads", "1"]
COMMANDS = [["report"], ["export"], [*TUNE, "--trials", "1"]]


def run(command: list[str], db: Path) -> tuple[float, float]:
    """The CPU seconds of a command and of the children that it waited for, and the most MB that one held."""
    program = [sys.executable, "-m", "kernelfarm", *command, "--db", str(db)]
    with subprocess.Popen(program, cwd=db.parent, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command[0]} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def lengthen(db: Path, records: int) -> None:
    generator = random.Random(0)
    with contextlib.closing(sqlite3.connect(db)) as connection, connection:
        originals = []
        for number, text in connection.execute("SELECT id, trace FROM records WHERE seconds NOTNULL"):
            first, *rest = kf.Trace.from_json(text).steps
            names = "LABEL" if isinstance(first.results, str) else ("LABEL", *(first.results or ())[1:])
            originals.append((number, kf.Trace((replace(first, results=names), *rest)).to_json()))
        for copy, (number, template) in zip(range(records - len(originals)), itertools.cycle(originals)):
            text = template.replace("LABEL", f"copy_{copy}")
            connection.execute(
                """INSERT INTO records SELECT NULL, task, run, elapsed + ?, ?, ?, ?, device, seconds * ?,
                measured_seconds, spread, cause, message FROM records WHERE id = ?""",
                (copy / 50, text, digest(text), digest(str(copy)), generator.uniform(1, 2), number),
            )


def main(records: int = 50_000) -> None:
    with tempfile.TemporaryDirectory() as folder:
        short, long = Path(folder, "short.db"), Path(folder, "long.db")
        run([*TUNE, "--trials", str(REAL_RECORDS)], short)
        shutil.copy(short, long)
        lengthen(long, records)
        print(f"{records:,} records take {long.stat().st_size / 1e6:.0f} MB")
        for command in COMMANDS:
            for count, db in ((REAL_RECORDS, short), (records, long)):
                seconds, megabytes = run(command, db)
                print(f"{command[0]:<7}{count:>7,} records {seconds:6.2f} CPU seconds {megabytes:5.0f} MB")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
