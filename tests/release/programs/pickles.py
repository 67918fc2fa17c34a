"""An object of each public type that can be pickled, and what can be observed of each.

`python pickles.py FILE` pickles them, with those observations, for a later kernelfarm to compare.
"""

import dataclasses
import enum
import json
import pickle
import sys
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path

import kernelfarm as kf
import numpy as np
from kernelfarm import devices, experimental, rpc, tracker


def example_workload():
    """It has a guarded load, a division in an index, a reduction and a decaying exponential."""
    data, weight = kf.placeholder((4, 6), "float32", "data"), kf.placeholder(8, "float32", "W", constant=True)
    k = kf.reduce_axis(8, "k")
    padded = kf.compute((4, 8), lambda i, j: kf.if_then_else(j < 6, data[i, j], 0.0), "padded")
    peak = kf.compute(4, lambda i: kf.max(padded[i, k], k), "peak")
    out = kf.compute((4, 8), lambda i, j: kf.exp(padded[i, j] - peak[i]) * weight[j // 2], "out")
    return kf.Workload([data, weight], [out], "example")


def example_schedule():
    s = kf.Schedule(kf.ops.matmul(4, 8, 8))
    i, j, k = s.loops("C")
    outer, inner = s.split(k, 4)
    s.reorder(outer, j, inner)
    s.prefetch("B", outer, 1)
    s.parallel(i)
    s.vectorize(inner)
    return s


def examples():
    workload, schedule, target = example_workload(), example_schedule(), kf.Target.parse("x86-64")
    module = kf.build(workload, target)
    array = np.arange(8, dtype=np.float32)
    case = kf.Case((array,), (array,), (0.5,), ("out",))
    problem, failure = kf.Problem((case,), 1, False), kf.Failure("crash", "it crashed")
    remote_failure = rpc.Failure(rpc.Cause.WRONG_OUTPUT, "wrong", None, rpc.Mismatch("out", (1,), 2.0, 3.0))
    where = {"holder": None, "last_error": None, "draining": False, "host": "pi", "cores": (0, 1)}
    device = rpc.DeviceInfo(name="a", key="k", labels={"rack": "1"}, state="idle", target=target, **where)
    errors = [getattr(owner, name) for owner in (kf, rpc) for name in owner.__all__ if name.endswith("Error")]
    return {
        "module": module,
        "bound module": module.bind(W=array),
        "CUDA module": kf.build(workload, "nvidia/h100"),
        "targets": [target, kf.Target.parse("raspberry-pi-5"), kf.Target.parse("nvidia/h100")],
        "timing": kf.Timing((1e-3, 2e-3), True),
        "workload": workload,
        "tensor": workload.outputs[0],
        "schedule": schedule,
        "trace": schedule.trace,
        "program": kf.lower(schedule),
        "database": kf.Database("tuned.db"),
        "functions": [kf.build, kf.load, kf.lower, kf.connect, kf.tune, kf.tune_all, kf.ops.matmul],
        "operators": [getattr(kf.ops, name) for name in kf.ops.__all__],
        "errors": [error("the cause") for error in errors],
        "tune result": kf.TuneResult(
            workload=workload,
            key="local",
            target=target,
            threads=1,
            mode="warm",
            schedule=kf.Schedule(workload),
            module=module,
            best_seconds=1e-3,
            spread=0.1,
            trials=3,
            failures={"crash": 1},
            devices={"local": 3},
        ),
        "building": [
            kf.BuildInput(schedule, target, 2),
            kf.BuildResult(module),
            kf.BuildResult(None, failure),
        ],
        "running": [kf.RunInput(module, problem, None, 1.0), kf.RunResult(1e-3, None, 0.5, (1e-3,))],
        "measuring": [
            rpc.Case([array], [array], [rpc.Tolerance(relative=0.1)]),
            rpc.Measurement(failure=remote_failure),
        ],
        "status": rpc.LabStatus((device,), (rpc.Waiter(holder="me", wants="k", priority=1, waited=2.0),)),
        "settings": [devices.AgentSettings(tracker=None, key="k"), tracker.TrackerSettings(max_queue=3)],
        "loop kind": experimental.Mark.PARALLEL,
    }


def inputs_for(parameters):
    generator = np.random.default_rng(0)
    return [generator.integers(-3, 4, each.shape).astype(str(each.dtype)) for each in parameters]


def observe(value):
    """What a program can see of a value, as JSON's types."""
    match value:
        case kf.Module():
            code, source = (sha256(each).hexdigest() for each in (value.code, value.source().encode()))
            seen = {"repr": repr(value), "code": code, "source": source}
            return seen | {"target": observe(value.target), "kernels": observe(value.kernels)}
        case kf.Workload():
            return {"hash": value.structural_hash, "repr": repr(value)}
        case kf.Tensor():
            inputs = sorted(_placeholders(value), key=lambda tensor: tensor.name)
            return observe(kf.Workload(inputs, [value]))
        case kf.Schedule():
            return {"workload": observe(value.workload), "trace": observe(value.trace)}
        case kf.Trace() | experimental.Program() | kf.Database():
            return str(value)
        case Exception():
            return {"type": type(value).__name__, "message": str(value), "ours": isinstance(value, kf.Error)}
        case enum.Enum():
            return value.name
        case np.ndarray():
            return value.tolist()
        case Mapping():
            return {key: observe(each) for key, each in value.items()}
        case list() | tuple():
            return [observe(each) for each in value]
        case _ if dataclasses.is_dataclass(value):
            return _Fields(value)
    return value.__name__ if callable(value) else value


class _Fields(dict):
    """A dataclass's fields. A field that has been renamed may live on as a property."""

    def __init__(self, value):
        super().__init__(
            {each.name: observe(getattr(value, each.name)) for each in dataclasses.fields(value)}
        )
        self.value = value

    def __missing__(self, name):
        return observe(getattr(self.value, name))


def restricted(seen, like):
    """An observation less the fields that an earlier one lacks, since a later release may add some."""
    if isinstance(seen, dict) and isinstance(like, dict):
        return {key: restricted(seen[key], each) for key, each in like.items()}
    if isinstance(seen, list) and isinstance(like, list) and len(seen) == len(like):
        return list(map(restricted, seen, like))
    return seen


def _placeholders(tensor):
    return {tensor} if tensor.body is None else set().union(*map(_placeholders, tensor.sources))


if __name__ == "__main__":
    stored = {name: (pickle.dumps(each), json.dumps(observe(each))) for name, each in examples().items()}
    Path(sys.argv[1]).write_bytes(pickle.dumps(stored))
