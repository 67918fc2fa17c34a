#!/usr/bin/env python3
"""Measure Apache TVM (RPC tracker + MetaSchedule) as a baseline. Prints one JSON object.

    python tvm_peer.py rpc
    python tvm_peer.py tune --workload matmul --trials 128
    python tvm_peer.py tune --workload conv2d --trials 128 --batch 32 --warmup 32

Needs Linux, a C++ compiler on PATH (TVM links modules with it), and:

    uv pip install apache-tvm==0.27.0.post1 apache-tvm-ffi==0.1.14.post1 xgboost-cpu \\
        psutil cloudpickle tornado pytest threadpoolctl onnx onnxruntime

Keep the ffi pin: with apache-tvm-ffi 0.1.16, this TVM segfaults as soon as tuning starts.

The tracker and the single one-thread device listen on 127.0.0.1 only, ports 9300-9399.
Every process and temporary file made here is removed on exit, even if TVM crashes.
Logs go to stderr. Run it on an idle machine; "foreign_cpu_cores" says how idle it was.
"""

import argparse
import contextlib
import datetime
import importlib.metadata
import json
import multiprocessing
import os
import platform
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

# These must be settled before numpy loads: a forced OpenBLAS kernel would flatter TVM.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
import psutil

HOST = "127.0.0.1"
TRACKER_PORTS = (9300, 9350)
SERVER_PORTS = (9350, 9400)
KEY = "peer"
WORKLOADS = {
    "matmul": {"shapes": [(512, 512), (512, 512), (512, 512)], "flop": 2 * 512**3},
    "conv2d": {
        "shapes": [(1, 64, 56, 56), (64, 64, 3, 3), (1, 64, 56, 56)],
        "flop": 2 * 64 * 56 * 56 * 64 * 9,
    },
}


# ---------------------------------------------------------------- plumbing


def seconds(fn):
    start = time.perf_counter()
    fn()
    return time.perf_counter() - start


def summary(samples, scale=1.0):
    values = sorted(s * scale for s in samples)
    return {
        "n": len(values),
        "median": round(statistics.median(values), 4),
        "min": round(values[0], 4),
        "p90": round(values[int(0.9 * (len(values) - 1))], 4),
        "max": round(values[-1], 4),
    }


def foreign_cpu_seconds():
    """A running total of the CPU time spent outside this process tree."""
    t = psutil.cpu_times()
    busy = t.user + t.nice + t.system
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            busy -= sum(process.cpu_times()[:4])  # its own time and its reaped children's
    return busy


@contextlib.contextmanager
def watch_contention(out):
    start, before = time.perf_counter(), foreign_cpu_seconds()
    yield
    out["foreign_cpu_cores"] = round((foreign_cpu_seconds() - before) / (time.perf_counter() - start), 2)


@contextlib.contextmanager
def loopback_farm():
    """Yield (tracker client, tracker port, start-up seconds) with one device registered."""
    from tvm import rpc
    from tvm.rpc.tracker import Tracker

    start = time.perf_counter()
    tracker = Tracker(HOST, *TRACKER_PORTS, silent=True)
    os.environ["TVM_NUM_THREADS"] = "1"  # for the device only, which inherits it
    server = rpc.Server(HOST, *SERVER_PORTS, key=KEY, tracker_addr=(HOST, tracker.port), silent=True)
    del os.environ["TVM_NUM_THREADS"]
    try:
        client = rpc.connect_tracker(HOST, tracker.port)
        while not client.summary()["queue_info"].get(KEY, {}).get("free"):
            if time.perf_counter() - start > 60:
                raise TimeoutError("the device never registered with the tracker")
            time.sleep(0.01)
        yield client, tracker.port, time.perf_counter() - start
    finally:
        server.terminate()
        tracker.terminate()


def cpu_target(mcpu):
    import tvm

    mcpu = mcpu or tvm.target.codegen.llvm_get_system_cpu()
    return tvm.target.Target({"kind": "llvm", "mcpu": mcpu, "num-cores": 1})


def environment(target):
    import tvm

    packages = ("apache-tvm", "apache-tvm-ffi", "numpy", "onnxruntime")
    return {
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "python": platform.python_version(),
        "versions": {name: importlib.metadata.version(name) for name in packages},
        "llvm": tvm.target.codegen.llvm_version_major(),
        "detected_cpu": str(tvm.target.codegen.llvm_get_system_cpu()),
        "cores": os.cpu_count(),
        "load_1min": round(os.getloadavg()[0], 2),
        "target": str(target),
    }


# ---------------------------------------------------------------- rpc


def bench_rpc(args, scratch):
    import tvm
    from tvm import te

    target = cpu_target(args.mcpu)
    out = {"env": environment(target)}

    # MetaSchedule's build workers import tensor_intrin afresh for every batch.
    for name, module, repeats in (("tvm", "tvm", 5), ("tensor_intrin", "tvm.s_tir.tensor_intrin", 1)):
        code = f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
        runs = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(repeats)]
        out[f"import_{name}_s"] = summary(runs)
    out["installed_mb"] = {
        name: round(sum(f.size or 0 for f in importlib.metadata.files(name)) / 1e6, 1)
        for name in ("apache-tvm", "apache-tvm-ffi")
    }

    x = te.placeholder((1024,), "float32", name="x")
    y = te.compute((1024,), lambda i: x[i] + 1.0, name="y")
    add_one = te.create_prim_func([x, y])
    compile_s = [seconds(lambda: tvm.compile(add_one, target=target)) for _ in range(10)]
    out["compile_small_ms"] = summary(compile_s, 1e3)
    built = tvm.compile(add_one, target=target)

    with loopback_farm() as (client, _, startup_s), watch_contention(out):
        out["farm_startup_s"] = round(startup_s, 2)

        # "Usable" means that a first remote call has answered. Idle: the device has had
        # time to re-register. Back to back: the previous session's teardown counts too.
        for name, pause in (("idle", 0.1), ("back_to_back", 0.0)):
            runs = []
            for _ in range(50):
                time.sleep(pause)
                start = time.perf_counter()
                session = client.request(KEY, session_timeout=60)
                assert session.get_function("rpc.test.addone")(1) == 2
                runs.append(time.perf_counter() - start)
                del session  # TVM has no close(); dropping the last reference frees the device
            out[f"session_{name}_ms"] = summary(runs, 1e3)

        session = client.request(KEY, session_timeout=240)
        for name, remote in (("native", "testing.nop"), ("python", "rpc.test.addone")):
            call = session.get_function(remote)
            runs = [seconds(partial(call, 1)) for _ in range(2200)][200:]
            out[f"noop_{name}_us"] = summary(runs, 1e6)

        for mib in (1, 8, 64):  # several sizes, since TVM's rate depends on the size
            data = np.random.default_rng(0).random(mib * 2**18, dtype=np.float32)
            tensor = tvm.runtime.empty(data.shape, "float32", session.cpu())
            for name, copy in (("upload", partial(tensor.copyfrom, data)), ("download", tensor.numpy)):
                runs = [seconds(copy) for _ in range(6)][1:]
                out[f"tensor_{name}_{mib}MiB_MBps"] = summary([data.nbytes / 1e6 / s for s in runs])
            assert np.array_equal(tensor.numpy(), data)

        # .tar is what MetaSchedule ships (the device links it); .so is linked beforehand.
        device = session.cpu()
        tensors = [tvm.runtime.tensor(np.zeros(1024, "float32"), device) for _ in range(2)]
        for suffix in ("tar", "so"):
            path = str(scratch / f"small.{suffix}")
            export_s = [seconds(partial(built.export_library, path)) for _ in range(5)]
            rows = []
            for i in range(30):
                t0 = time.perf_counter()
                session.upload(path, f"m{i}.{suffix}")
                t1 = time.perf_counter()
                module = session.load_module(f"m{i}.{suffix}")
                t2 = time.perf_counter()
                module.time_evaluator("main", device, number=1, repeat=1)(*tensors)
                t3 = time.perf_counter()
                rows.append((t1 - t0, t2 - t1, t3 - t2, t3 - t0))
            steps = zip(("upload", "load", "time_evaluator", "total"), zip(*rows, strict=True), strict=True)
            out[f"small_module_{suffix}_ms"] = {
                "bytes": Path(path).stat().st_size,
                "export_on_host": summary(export_s, 1e3),
                **{step: summary(runs, 1e3) for step, runs in steps},
            }
    return out


# ---------------------------------------------------------------- tune


def prim_func(workload):
    from tvm import te, topi

    a_shape, b_shape, c_shape = WORKLOADS[workload]["shapes"]
    a = te.placeholder(a_shape, "float32", name="a")
    b = te.placeholder(b_shape, "float32", name="b")
    if workload == "matmul":
        k = te.reduce_axis((0, a_shape[1]), name="k")
        c = te.compute(c_shape, lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="c")
    else:
        # The weight is constant, as ours is: TVM may choose its layout, and the packing is not timed.
        c = topi.nn.conv2d_nchw(a, b, 1, 1, 1)
        return te.create_prim_func([a, b, c]).with_attr("layout_free_buffers", [1])
    return te.create_prim_func([a, b, c])


def build_candidate(mod, target):
    """What TVM's own builder does, less its import of tensor intrinsics, which takes over half a minute."""
    import tvm
    from tvm.s_tir.meta_schedule.builder.local_builder import default_export
    from tvm.s_tir.transform import RemoveWeightLayoutRewriteBlock

    unpacked = RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(mod)
    return default_export(tvm.driver.build(unpacked, target=target))


def warm_builder(func, target, workers):
    """A builder whose processes are up and stay up, as ours do. TVM's restarts them for each batch."""
    import tvm
    from tvm.ir.utils import derived_object
    from tvm.s_tir import meta_schedule as ms
    from tvm.s_tir.meta_schedule.builder.local_builder import PopenPoolExecutor, StatusKind

    pool = PopenPoolExecutor(max_workers=workers, timeout=30)

    def build_all(pairs):
        return list(pool.map_with_error_catching(lambda pair: build_candidate(*pair), pairs))

    @derived_object
    class WarmBuilder(ms.builder.PyBuilder):
        def build(self, build_inputs):
            return [
                ms.builder.BuilderResult(result.value, None)
                if result.status == StatusKind.COMPLETE
                else ms.builder.BuilderResult(None, str(result.value))
                for result in build_all([(each.mod, each.target) for each in build_inputs])
            ]

    build_all([(tvm.IRModule({"main": func}), target)] * workers)
    return WarmBuilder()


def library_kernel(workload, a, b):
    """Return (description, callable) for the one-thread library a tuned kernel has to beat."""
    if workload == "matmul":
        import threadpoolctl

        keys = ("internal_api", "version", "architecture", "num_threads")
        pools = [p for p in threadpoolctl.threadpool_info() if p["user_api"] == "blas"]
        c = np.empty((a.shape[0], b.shape[1]), "float32")
        info = {"name": "numpy.matmul", "blas": [{k: p.get(k) for k in keys} for p in pools]}
        return info, lambda: np.matmul(a, b, out=c)

    import onnxruntime as ort
    from onnx import TensorProto, helper, numpy_helper

    graph = helper.make_graph(
        [helper.make_node("Conv", ["a", "b"], ["c"], pads=[1, 1, 1, 1])],
        "conv",
        [helper.make_tensor_value_info("a", TensorProto.FLOAT, a.shape)],
        [helper.make_tensor_value_info("c", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(b, "b")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = ort.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    info = {"name": "onnxruntime Conv (NCHW in and out, constant pre-packed weights)"}
    return info, lambda: session.run(None, {"a": a})[0]


def bench_tune(args, scratch):
    launched = psutil.Process().parent().create_time()
    import tvm
    import tvm.s_tir.tensor_intrin  # Tuning imports it, and it belongs to start-up.
    from tvm.ir.utils import derived_object
    from tvm.s_tir import meta_schedule as ms

    shapes, flop = WORKLOADS[args.workload]["shapes"], WORKLOADS[args.workload]["flop"]
    target = cpu_target(args.mcpu)
    func = prim_func(args.workload)
    out = {"env": environment(target), "settings": vars(args), "flop": flop}
    trials, batches, schedules = [], [], []

    @derived_object
    class Recorder(ms.measure_callback.PyMeasureCallback):
        """Keeps every trial in the order it ran, the failed ones too."""

        def apply(self, task_scheduler, task_id, candidates, builds, runs):
            for candidate, build, run in zip(candidates, builds, runs, strict=True):
                error = build.error_msg or run.error_msg
                if error:
                    stage = "build" if build.error_msg else "run"
                    trials.append({"failed": stage, "error": str(error)[-300:]})
                else:
                    cost = statistics.mean(float(s) for s in run.run_secs)
                    trials.append({"gflops": round(flop / cost / 1e9, 2)})
                    schedules.append((cost, candidate.sch))
            batches.append({"trials": len(trials), "at_s": round(time.perf_counter() - start, 1)})

    with loopback_farm() as (client, port, _):
        cores = os.cpu_count()
        builder = warm_builder(func, target, cores)
        out["startup_s"] = round(time.time() - launched, 1)
        start = time.perf_counter()
        with watch_contention(out), ms.Profiler() as profiler:
            ms.tune_tir(
                func,
                target,
                work_dir=str(scratch / "work"),
                max_trials_global=args.trials,
                num_trials_per_iter=args.batch,
                builder=builder,
                runner=ms.runner.RPCRunner(ms.runner.RPCConfig(HOST, port, KEY), max_workers=1),
                cost_model=ms.cost_model.XGBModel(
                    num_warmup_samples=args.warmup, num_tuning_cores=cores, tree_method="auto"
                ),
                measure_callbacks=[*ms.measure_callback.MeasureCallback.create("default"), Recorder()],
                num_tuning_cores=cores,
                seed=args.seed,
            )
        wall = time.perf_counter() - start

        rates = [t.get("gflops", 0.0) for t in trials]
        marks = sorted({n for n in (32, 64, 128, 256, 512) if n < len(rates)} | {len(rates)})
        out.update(
            wall_s=round(wall, 1),
            trials_run=len(trials),
            trials_failed=sum("failed" in t for t in trials),
            trials_per_s=round(len(trials) / wall, 3),
            profiler_s={str(k): round(float(v), 2) for k, v in profiler.get().items()},
            best_gflops_after={n: max(rates[:n], default=0.0) for n in marks},
            median_trial_gflops=statistics.median(rates or [0.0]),
            batches=batches,
            trials=trials,
        )
        if not schedules:
            return out

        _, best = min(schedules, key=lambda pair: pair[0])
        out["best_trace"] = str(best.trace)

        # Check the winner's output (tuning never does), then time it in turn with the library.
        rng = np.random.default_rng(0)
        a, b = (rng.standard_normal(shape, dtype=np.float32) for shape in shapes[:2])
        info, library = library_kernel(args.workload, a, b)
        path = str(scratch / "best.tar")
        tvm.compile(best.mod, target=target).export_library(path)
        session = client.request(KEY, session_timeout=120)
        session.upload(path)
        module, device = session.load_module("best.tar"), session.cpu()
        tensors = [tvm.runtime.tensor(v, device) for v in (a, b, np.zeros(shapes[2], "float32"))]
        module["main"](*tensors)
        out["device_threads"] = int(session.get_function("runtime.NumThreads")())
        out["max_abs_error"] = float(np.abs(tensors[2].numpy() - library()).max())
        out["correct"] = bool(np.allclose(tensors[2].numpy(), library(), rtol=1e-3, atol=1e-3))

        # The check above included the packing of a constant weight. The timing leaves it out.
        packed = ms.arg_info.ArgInfo.from_entry_func(best.mod, remove_preproc=True)[1]
        out["packed_weight_shape"] = list(map(int, packed.shape))
        tensors[1] = tvm.runtime.tensor(rng.standard_normal(out["packed_weight_shape"], np.float32), device)
        session.upload(build_candidate(best.mod, target), "timed.tar")
        timer = session.load_module("timed.tar").time_evaluator("main", device, number=30, repeat=1)
        tuned, reference = [], []
        for _ in range(11):
            tuned.append(flop / 1e9 / timer(*tensors).mean)
            library()  # one warm-up call, as time_evaluator makes
            reference.append(flop / 1e9 / statistics.mean(seconds(library) for _ in range(30)))
        out["best_remeasured_gflops"] = summary(tuned)
        out["library"] = {**info, "gflops": summary(reference)}
    return out


# ---------------------------------------------------------------- command line


def worker(args, scratch):
    os.setsid()  # a process group of its own, so that main() can end exactly what TVM started
    os.dup2(2, 1)  # TVM logs to stdout, which is kept for the JSON
    os.environ["TMPDIR"] = tempfile.tempdir = str(scratch)
    result = {"rpc": bench_rpc, "tune": bench_tune}[args.command](args, scratch)
    (scratch / "result.json").write_text(json.dumps(result, indent=1))
    os._exit(0)  # do not wait for TVM's idle worker pools


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    rpc = commands.add_parser("rpc", help="session, call, transfer and module-load costs")
    tune = commands.add_parser("tune", help="tune through the tracker, then compare with a library")
    tune.add_argument("--workload", choices=sorted(WORKLOADS), required=True)
    tune.add_argument("--trials", type=int, default=128)
    tune.add_argument("--batch", type=int, default=64, help="trials per round (TVM's default: 64)")
    tune.add_argument(
        "--warmup", type=int, default=100, help="trials before the cost model is used (TVM's default: 100)"
    )
    tune.add_argument("--seed", type=int, default=1)
    for command in (rpc, tune):
        command.add_argument("--mcpu", help="LLVM CPU name, e.g. znver5 (default: what TVM detects)")
    args = parser.parse_args()
    if args.command == "tune" and min(args.trials, args.batch, args.seed) < 1:
        parser.error("--trials, --batch and --seed must be at least 1")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="tvm_peer_", ignore_cleanup_errors=True) as scratch:
        process = multiprocessing.get_context("fork").Process(target=worker, args=(args, Path(scratch)))
        process.start()
        try:
            # Poll: join() would wait on a pipe that TVM's orphans could keep open.
            while process.is_alive():
                time.sleep(0.2)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        if process.exitcode:
            print(json.dumps({"error": "the benchmark died; see stderr", "exit_code": process.exitcode}))
            return 1
        print(Path(scratch, "result.json").read_text())
    return 0


if __name__ == "__main__":
    sys.exit(main())
