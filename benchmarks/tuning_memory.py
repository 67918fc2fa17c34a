"""The memory of an embedded tuning run, in all its processes together, and whether a long one slows down.

    python benchmarks/tuning_memory.py            128 trials of a 512^3 matmul; target: under 1 GB
    python benchmarks/tuning_memory.py --long     5,000 trials of a small matmul; target: under 1.5 GB

Memory is the sum of resident sizes, which counts shared libraries once for each process. Search time is the
processor time of the run's own thread, which proposes, learns and records.
"""

import argparse
import contextlib
import tempfile
import threading
import time
from pathlib import Path

import kernelfarm as kf
import psutil
from kernelfarm.tuner.farm.farm import Farm
from kernelfarm.tuner.run.run import Entry, Run
from kernelfarm.tuner.settings import Settings

STRETCH = 1000


class Watch:
    def __init__(self):
        self.peak = self.processes = 0
        self._search_seconds = 0.0
        threading.Thread(target=self._sample, daemon=True).start()

    def _sample(self):
        own = psutil.Process()
        while True:
            sizes = []
            for process in (own, *own.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    sizes.append(process.memory_info().rss)
            self.peak, self.processes = max((self.peak, self.processes), (sum(sizes), len(sizes)))
            time.sleep(0.2)

    def on_trial(self, tasks):
        [task] = tasks
        if task.trials % STRETCH == 0:
            before, self._search_seconds = self._search_seconds, time.thread_time()
            each = (self._search_seconds - before) / STRETCH
            print(
                f"to trial {task.trials}: search {each * 1e3:.1f} ms a trial, peak {self.peak / 1e6:.0f} MB",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--long", action="store_true")
    long = parser.parse_args().long
    workload = kf.ops.matmul(96, 128, 160) if long else kf.ops.matmul(512, 512, 512)
    watch = Watch()
    with tempfile.TemporaryDirectory() as folder:
        db = Path(folder, "kernelfarm.db")
        with Farm(Settings(trials=5000 if long else 128, threads=1, db=db)) as farm:
            outcome = Run(farm, [Entry(workload)], time.monotonic(), watch.on_trial).execute()
        if outcome.error:
            raise outcome.error
        print(
            f"{outcome.trials} trials, {outcome.failures.total()} failed: peak {watch.peak / 1e6:.0f} MB "
            f"in {watch.processes} processes; database {db.stat().st_size / 1e6:.1f} MB"
        )


if __name__ == "__main__":
    main()
