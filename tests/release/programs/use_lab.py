"""Lease, call, measure and tune on each of a lab's devices. Usage: use_lab.py FOLDER TRACKER [CREDENTIALS]

It leaves its client in FOLDER, as a pickle.
"""

import json
import pickle
import sys
from pathlib import Path

import kernelfarm as kf
import numpy as np
from kernelfarm import rpc
from pickles import inputs_for

WORKLOAD = kf.ops.matmul(16, 24, 8)


def use(device, a, b):
    module = kf.build(WORKLOAD, device.target)
    remote, out = device.load(module), device.zeros((16, 24), "float32")
    np.testing.assert_array_equal(remote(a, b), a @ b)
    remote(device.upload(a), b, out=out)
    np.testing.assert_array_equal(out.download(), a @ b)
    assert remote.time(a, b, seconds=0.01).median > 0
    close = rpc.Case([a, b], [a @ b + 0.25], [rpc.Tolerance(absolute=0.5)])
    assert device.bench([close]).measure(module, rival=module).ratio > 0
    failure = device.bench([rpc.Case([a, b], [a @ b + 1])]).measure(module).failure
    assert isinstance(failure, rpc.Failure)
    assert (failure.cause, failure.mismatch.index) == (rpc.Cause.WRONG_OUTPUT, (0, 0))


if __name__ == "__main__":
    folder, tracker, credentials = [*sys.argv[1:], None][:3]
    a, b = inputs_for(WORKLOAD.inputs)
    with kf.connect(tracker, credentials=credentials) as client:
        keys = sorted(device.key for device in client.status().devices)
        for key in keys:
            with client.lease(key) as device:
                use(device, a, b)
        Path(folder, "client.pickle").write_bytes(pickle.dumps(client))
    results = kf.tune_all(
        [WORKLOAD], keys=keys, trials=3, threads=1, tracker=tracker, credentials=credentials
    )
    for result in results:
        np.testing.assert_array_equal(result.module(a, b), a @ b)
    print(json.dumps({result.key: [result.devices, result.failures] for result in results}))
