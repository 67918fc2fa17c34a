"""Candidates that are just numbers, so that a test can decide what each one is and how long it takes."""

import io
import json
import sqlite3
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import kernelfarm as kf
import psutil
from kernelfarm.runtime.module.manifest import Kernel

from support.lab import KERNELFARM, eventually
from support.lab_kernels import SIZE

EXAMPLES = Path(__file__).parents[2] / "examples"
BASE = 20
SMALL_MATMUL = ("matmul", "m=96", "n=80", "k=64")


def doubling(size=SIZE, name="double"):
    x = kf.placeholder((size,), "float32", name="x")
    return kf.Workload([x], [kf.compute((size,), lambda i: x[i] + x[i], name="y")], name=name)


def numbered(count):
    """The numbers below `count`, which is under BASE or a multiple of it."""

    def space(schedule):
        low = schedule.sample_choice(list(range(min(count, BASE))), name="low")
        high = schedule.sample_choice(list(range(0, count, BASE)), name="high")
        schedule.annotate("y", "number", high + low)

    return space


def number_of(schedule):
    return sum(schedule.trace.decisions.values())


class ScriptedBuilder:
    """`script(number)` gives a module, a failure, or a number for a SimulatedRunner to time."""

    def __init__(self, script=lambda number: number):
        self._script = script
        self.built = []

    def build(self, inputs):
        return [self._build(job) for job in inputs]

    def _build(self, job):
        if not job.schedule.trace.decisions:
            return kf.BuildResult(failure=kf.Failure("build", "the plain schedule"))
        self.built.append(number_of(job.schedule))
        made = self._script(number_of(job.schedule))
        if isinstance(made, int):
            made = kf.Module(job.target, (Kernel(job.schedule.workload.name, "f", (), ()),), b"%d" % made, "")
        return kf.BuildResult(failure=made) if isinstance(made, kf.Failure) else kf.BuildResult(made)


class SimulatedRunner:
    """`seconds(number, workload's name)` is a time or a failure. `pace(jobs so far)` scales all times."""

    def __init__(self, seconds=lambda number, name: 1e-3 * (1 + number), pace=lambda jobs: 1.0):
        self._seconds, self._pace = seconds, pace
        self.measured = []

    def run(self, inputs):
        pace = self._pace(len(self.measured))
        return [self._run(job, pace) for job in inputs]

    def _run(self, job, pace):
        self.measured.append(int(job.module.code))
        own = self._time(job.module)
        if isinstance(own, kf.Failure):
            return kf.RunResult(failure=own)
        rival = job.rival and self._time(job.rival)
        return kf.RunResult(own * pace, ratio=own / rival if isinstance(rival, float) else None)

    def _time(self, module):
        return self._seconds(int(module.code), module.kernels[0].name)


def simulate(count=20, *, builder=None, runner=None, workload=None, **options):
    builder, runner = builder or ScriptedBuilder(), runner or SimulatedRunner()
    options = {"trials": count, "threads": 1, **options}
    return kf.tune(workload or doubling(), space=numbered(count), builder=builder, runner=runner, **options)


def rows(db, query="SELECT * FROM records ORDER BY id", *values):
    with closing(sqlite3.connect(db, timeout=30)) as connection, connection:
        connection.row_factory = sqlite3.Row
        return connection.execute(query, values).fetchall()


def exported(db):
    kf.Database(db).export(text := io.StringIO())
    return [json.loads(line) for line in text.getvalue().splitlines()]


def stored(db, device=None):
    """How many trials a run that may still be starting has stored."""
    with suppress(sqlite3.OperationalError):
        if Path(db).exists():
            return rows(db, "SELECT count(*) FROM records WHERE ?1 IS NULL OR device = ?1", device)[0][0]
    return 0


class Tuning:
    """`kernelfarm tune --json` in the background."""

    def __init__(self, db, *arguments, prefix=(), **options):
        self.db = db
        command = [*prefix, *KERNELFARM, "tune", *map(str, arguments), "--db", str(db), "--json"]
        self.process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.returncode is None:
            self.process.kill()
            self.process.communicate()

    def wait_for(self, trials, device=None):
        """Wait until that many more trials are stored."""
        goal = stored(self.db, device) + trials
        eventually(lambda: stored(self.db, device) >= goal or self.process.poll() is not None, 90)
        assert stored(self.db, device) >= goal, self.process.communicate()

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def finish(self, status=0):
        output, self.errors = self.process.communicate(timeout=120)
        assert self.process.returncode == status, self.errors
        assert "Traceback" not in self.errors
        return json.loads(output)
