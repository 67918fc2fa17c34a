import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from kernelfarm.runtime.cpu.running import CpuInvocation
from support.handwritten import census


def run(module, effort, threads, calls=1):
    visits, who = np.zeros((2, len(effort)), "int64")
    CpuInvocation(module, [np.asarray(effort, "int64")], [visits, who], threads=threads).time(calls)
    return visits, who


def run_script(text):
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, "-W", "ignore", "-c", text], check=True, env=environment, timeout=120)


@pytest.mark.parametrize("count", [1, 2, 7, 1000])
def test_each_iteration_runs_once_whatever_the_threads(count):
    module = census(count)
    effort = np.random.default_rng(count).integers(0, 200, count)
    for threads in (1, 2, 17, 3, 64, 2):
        visits, who = run(module, effort, threads, calls=300)
        assert (visits == 300).all()
        assert 0 <= who.min() <= who.max() < threads


def test_threads_start_on_their_own_shares_and_then_help():
    """Only the first share has any work in it, and it is long enough for the other thread to be scheduled."""
    module = census(64)
    for _ in range(20):
        _, who = run(module, [3_000_000] * 32 + [0] * 32, threads=2)
        if who[0] == 0 and (who[32:] == 1).all() and (who[:32] == 1).any():
            return
    pytest.fail(f"the threads divided the loop as {who}")


def test_no_wake_up_is_lost_as_workers_fall_asleep():
    module = census(8)
    for gap in np.linspace(100e-6, 400e-6, 300):
        assert (run(module, [1000] * 8, threads=4)[0] == 1).all()
        time.sleep(gap)
    assert any(len(set(run(module, [5_000_000] * 8, threads=4)[1])) == 4 for _ in range(30))


def test_an_idle_pool_uses_no_processor_time():
    run(census(8), [1000] * 8, threads=4)
    time.sleep(0.2)
    before = sum(psutil.Process().cpu_times()[:2])
    time.sleep(0.5)
    assert sum(psutil.Process().cpu_times()[:2]) - before < 0.1


@pytest.mark.parametrize("pause", [0, 0.05], ids=["spinning", "asleep"])
def test_a_forked_child_gets_workers_of_its_own(pause):
    run_script(f"""
import os, time
import numpy as np
from support.handwritten import census

module, effort = census(8), np.full(8, 1_000_000)
module(effort, threads=2)
time.sleep({pause})
if os.fork() == 0:
    shared = all(any(1 in each(effort, threads=2)[1] for _ in range(200)) for each in (module, census(8)))
    os._exit(0 if shared else 1)
assert os.wait()[1] == 0
""")


def test_a_forked_child_that_wants_more_threads_starts_each_worker_once():
    """Two workers with one number would share a workspace."""
    run_script("""
import os
import numpy as np
import psutil
from support.handwritten import census

module, effort = census(8), np.zeros(8, "int64")
module(effort, threads=2)
if os.fork() == 0:
    for _ in range(40):
        module(effort, threads=4)
    os._exit(psutil.Process().num_threads())
assert (threads := os.waitstatus_to_exitcode(os.wait()[1])) == 4, threads
""")


def test_python_exits_cleanly_while_workers_spin():
    """A daemon thread is inside a call too."""
    run_script("""
import threading
import numpy as np
from support.handwritten import census

module, effort, busy = census(64), np.zeros(64, "int64"), threading.Event()

def call_for_ever():
    while True:
        module(effort, threads=8)
        busy.set()

threading.Thread(target=call_for_ever, daemon=True).start()
busy.wait()
""")
