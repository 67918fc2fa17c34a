"""Which memory a stream's hints reach, when a run-time size decides how many iterations share them."""

import kernelfarm as kf
import numpy as np
from kernelfarm.compiler.backends.cpu.memory import CpuMemory

PANELS, DEPTH, WIDTH = 3, 40, 32


def test_the_next_panel_is_fetched_whole_for_any_number_of_rows(monkeypatch):
    # A hint leaves no trace, so this one marks the byte that it would fetch.
    monkeypatch.setattr(
        CpuMemory, "prefetch", lambda memory, place, _: memory.writer.write(f"store volatile i8 1, {place}")
    )
    x, k = kf.placeholder((kf.size("rows", most=50), DEPTH), name="x"), kf.reduce_axis(DEPTH)
    w = kf.placeholder((PANELS, DEPTH, WIDTH), name="w")
    y = kf.compute((PANELS, x.shape[0], WIDTH), lambda p, i, j: kf.sum(x[i, k] * w[p, k, j], k), name="y")
    s = kf.Schedule(kf.Workload([x, w], [y]))
    _, i, j, steps = s.loops(y)
    tiles, rows = s.split(i, 4)
    s.reorder(tiles, steps, rows, j)
    s.stream(w, steps)
    module = kf.build(s, threads=1)
    for count in (1, 7, 50):
        # The last panel's hints run on past the array.
        memory = np.zeros((PANELS + 2, DEPTH, WIDTH), np.float32)
        module(np.zeros((count, DEPTH), np.float32), memory[:PANELS])
        lines = memory.view(np.uint8).reshape(PANELS + 2, -1, 64).any(axis=2)
        assert lines[1 : PANELS + 1].all() and not lines[0].any()
