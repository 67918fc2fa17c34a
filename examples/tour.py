"""The whole interface in one plain script: define, schedule, build, call, tune.

    python examples/tour.py [TRACKER KEY]

It writes matmul.kfm and kernelfarm.db. Given a lab's tracker and a key, it runs the kernel on a device too.
"""

import sys

import kernelfarm as kf
import numpy as np


def matmul(m=512, n=512, k=512):
    A = kf.placeholder((m, k), "float32", name="A")
    B = kf.placeholder((k, n), "float32", name="B")
    r = kf.reduce_axis(k, name="k")
    C = kf.compute((m, n), lambda i, j: kf.sum(A[i, r] * B[r, j], axis=r), name="C")
    return kf.Workload([A, B], [C], name="matmul")


a, b = np.random.default_rng(0).random((2, 512, 512), np.float32)


def check(c):
    np.testing.assert_allclose(c, a @ b, rtol=1e-4)


# A schedule by hand: a 4 x 64 tile of C is summed in place, from a packed panel of B.
s = kf.Schedule(matmul())
i, j, k = s.loops("C")
io, ii = s.split(i, 4)
jo, ji = s.split(j, 64)
s.reorder(jo, io, k, ii, ji)
s.accumulate_at(io)
s.unroll(ii)
s.vectorize(ji)
s.parallel(jo)
s.compute_at(s.cache_read("B", "C"), jo)

print(s)
print(len(s.stages), "stages")
print(s.trace)
print(kf.lower(s))
again = kf.Trace.from_json(s.trace.to_json()).apply(matmul())
assert str(again) == str(s)

module = kf.build(s, "native")
check(module(a, b))
print("by hand:", module.time(a, b).median, "s;", len(module.source("ll").splitlines()), "lines of LLVM IR")
check(module["matmul"](a, b))
check(module.bind(B=b)(a))
module.save("matmul.kfm")
check(kf.load("matmul.kfm")(a, b))

if len(sys.argv) == 3:
    with kf.connect(sys.argv[1]).lease(sys.argv[2], wait=30, hold=600) as device:
        remote = device.load(kf.build(s, device.target))
        check(remote(a, b))
        print(f"on {device.name}:", remote.time(a, b).median, "s")

result = kf.tune(matmul(), trials=64, threads=1, db="kernelfarm.db")
check(result.module(a, b))
print("tuned, on one thread:", result.best_seconds, "s")
assert str(kf.Database("kernelfarm.db").best(matmul(), "native", threads=1)) == str(result.schedule)
