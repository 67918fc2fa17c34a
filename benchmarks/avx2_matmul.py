"""The matmul built for the tag x86-64-avx2, untuned, against OpenBLAS's Haswell kernel on this machine.

usage: python benchmarks/avx2_matmul.py [SIZE ...]

Both run on one thread, are called from Python with the same arrays, and pack their operands on the clock.
Their calls alternate, and the ratio is the median over the pairs. The matmul is blocked first for the tag's
caches, which are a Haswell's, and then for this machine's, as it would be for a device that reports its own.
"""

import dataclasses
import os
import statistics
import sys
import time

# OpenBLAS reads these as NumPy loads it.
os.environ.update(OPENBLAS_CORETYPE="Haswell", OPENBLAS_NUM_THREADS="1")
os.environ.pop("OPENBLAS_L2_SIZE", None)

import kernelfarm as kf
import numpy as np
from inner_loops import first_ranked_matmul
from threadpoolctl import threadpool_info

SECONDS = 3


def clock(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def compare(target, size):
    module = first_ranked_matmul(target, size)
    a, b = np.random.default_rng(0).random((2, size, size), "float32")
    out = module(a, b)
    np.testing.assert_allclose(out, a @ b, rtol=1e-4)
    pairs, deadline = [], time.monotonic() + SECONDS
    while time.monotonic() < deadline:
        pairs.append((clock(module, a, b, out=out), clock(np.matmul, a, b, out=out)))
    rates = [2e-9 * size**3 / statistics.median(times) for times in zip(*pairs, strict=True)]
    ratio = statistics.median(peer / own for own, peer in pairs)
    print(f"{size}³: kernelfarm {rates[0]:.1f} GFLOP/s, OpenBLAS {rates[1]:.1f} GFLOP/s, ratio {ratio:.3f}")


if __name__ == "__main__":
    for library in threadpool_info():
        print(f"{library['internal_api']} {library['version']}, kernel {library.get('architecture')}")
    tag, host = kf.Target.parse("x86-64-avx2"), kf.Target.parse("native")
    own_caches = {name: getattr(host, name) for name in ("l1_bytes", "l2_bytes", "l3_bytes")}
    for target in (tag, dataclasses.replace(tag, **own_caches)):
        print(f"blocked for an L1 of {target.l1_bytes >> 10} KiB and an L2 of {target.l2_bytes >> 10} KiB")
        for size in map(int, sys.argv[1:] or [512, 1024]):
            compare(target, size)
