"""Tune on this machine's first GPU, through a tracker and an agent, and time the results beside PyTorch.

    python benchmarks/gpu.py

It needs pycuda and a PyTorch with CUDA, whose matmul is cuBLAS, and 16 GB of memory. It uses neither Ray
nor a network, and exits with status 1 if a target is missed. With no GPU it says why, and measures nothing.
"""

import contextlib
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

import kernelfarm as kf
import numpy as np
from kernelfarm.runtime.cuda.driver import open_gpu

KEY = "gpu"
ROUNDS, CALLS = 7, 20
SIDE, ROW, SMALL_SIDE = 4096, 8192, 1024
TRIALS, TRIAL_SECONDS = 256, 60
# NumPy needs up to half a minute for the expected outputs at these sizes, before any trial can be checked. So
# tuning ends after a number of trials, and the time limit is only for a machine that is far slower.
PRODUCT_TRIALS, ROW_TRIALS, MOST_TUNING_SECONDS = 48, 12, 150


@contextlib.contextmanager
def lab() -> Iterator[str]:
    command = [sys.executable, "-m", "kernelfarm"]
    with contextlib.ExitStack() as processes:

        def start(*arguments: str) -> subprocess.Popen:
            process = subprocess.Popen([*command, *arguments], stdout=subprocess.PIPE, text=True)
            processes.enter_context(process)
            processes.callback(process.terminate)
            return process

        address = start("tracker", "--listen", "127.0.0.1:0").stdout.readline().split()[-1]
        start("device", "--tracker", address, "--key", KEY, "--cuda", "0")
        deadline = time.monotonic() + 60
        with kf.connect(address) as client:
            while not any(device.state == "idle" for device in client.status().devices):
                if time.monotonic() > deadline:
                    sys.exit(f"the GPU's agent did not come up: {client.status().devices}")
                time.sleep(0.1)
        yield address


def peer_seconds(torch, function, tensors) -> float:
    """The first call keeps the GPU busy while the timed ones are queued."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    function(*tensors)
    start.record()
    for _ in range(CALLS):
        function(*tensors)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / CALLS


def compare(torch, address, workload, trials, peer) -> tuple[float, float]:
    """Our seconds and the peer's, timed in turns."""
    module = kf.tune(workload, trials=trials, time_limit=MOST_TUNING_SECONDS, tracker=address, key=KEY).module
    generator = np.random.default_rng(0)
    inputs = [
        generator.standard_normal(each.shape, np.float32).astype(each.dtype.numpy) for each in workload.inputs
    ]
    tensors = [torch.from_numpy(each).cuda() for each in inputs]
    expected = peer(*tensors).float().cpu().numpy()
    np.testing.assert_allclose(module(*inputs), expected, rtol=1e-2, atol=1e-2 * np.abs(expected).mean())
    rounds = [
        (module.time(*inputs, seconds=0.05).median, peer_seconds(torch, peer, tensors)) for _ in range(ROUNDS)
    ]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    return ours, theirs


def main() -> int:
    try:
        target = open_gpu(0).target
        import torch
    except (kf.Error, ImportError) as reason:
        print(f"skipped: {reason}")
        return 0
    if not torch.cuda.is_available():
        print(f"skipped: PyTorch {torch.__version__} cannot use the GPU. Install a build of it for CUDA.")
        return 0
    torch.backends.cuda.matmul.allow_tf32 = False
    functional = torch.nn.functional
    rows = [
        *(
            (
                f"{dtype} matmul {SIDE}^3",
                kf.ops.matmul(SIDE, SIDE, SIDE, dtype=dtype),
                PRODUCT_TRIALS,
                torch.matmul,
                wanted,
            )
            for dtype, wanted in (("float32", 0.85), ("float16", 0.5))
        ),
        (f"softmax {ROW}^2", kf.ops.softmax(ROW, ROW), ROW_TRIALS, lambda x: functional.softmax(x, -1), 1.0),
        (
            f"layer norm {ROW}^2",
            kf.ops.layer_norm(ROW, ROW),
            ROW_TRIALS,
            lambda x, *rest: functional.layer_norm(x, (ROW,), *rest),
            1.0,
        ),
    ]
    print(f"{torch.cuda.get_device_name(0)}, {target}, PyTorch {torch.__version__}")
    met = []
    with lab() as address:
        started = time.monotonic()
        trials = kf.tune(
            kf.ops.matmul(SMALL_SIDE, SMALL_SIDE, SMALL_SIDE),
            trials=TRIALS,
            time_limit=2 * TRIAL_SECONDS,
            tracker=address,
            key=KEY,
        ).trials
        seconds = time.monotonic() - started
        met.append(trials >= TRIALS and seconds <= TRIAL_SECONDS)
        print(
            f"{trials} trials of matmul {SMALL_SIDE}^3 in {seconds:.0f} s "
            f"(target: {TRIALS} in {TRIAL_SECONDS} s)"
        )
        for name, workload, budget, peer, wanted in rows:
            ours, theirs = compare(torch, address, workload, budget, peer)
            met.append(theirs / ours >= wanted)
            print(
                f"{name}: {ours * 1e3:.3f} ms, peer {theirs * 1e3:.3f} ms, "
                f"{theirs / ours:.2f}x (target: {wanted}x)"
            )
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
