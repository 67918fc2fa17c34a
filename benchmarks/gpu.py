"""Kernels and models on this machine's first GPU, beside cuBLAS, cuDNN and PyTorch; and the GPU's own rates.

    python benchmarks/gpu.py [--seconds 280] [--figures gpu.jsonl] [--only matmul]

It needs a PyTorch for CUDA and 16 GB of memory, but neither Ray nor a network. Everything is measured
untuned first. What misses its target is then tuned with an even share of the time left, and measured again.
Each figure is written as soon as it is known. The status is 1 if a target is missed, and 2 if anything was
not measured.
"""

import argparse
import copy
import functools
import json
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import kernelfarm as kf
import torch
from gpu_networks import minilm, resnet
from gpu_rates import measure_rates

ROUNDS, KERNEL_CALLS, MODEL_CALLS = 7, 50, 30
# Compiling a tune's result and measuring it again come after its time limit.
AFTER_TUNING_SECONDS = 8
# NumPy takes about half of this for a large kernel's expected outputs, before any trial can be checked.
LEAST_TUNING_SECONDS = 50
# Of the largest difference from the peer's output, over that output's largest value.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 3e-2}


@dataclass
class Contest:
    name: str
    target: float
    subject: kf.Workload | kf.Model
    inputs: Sequence[torch.Tensor]
    #: Ways to do the same in PyTorch, each with its inputs. The fastest counts.
    peers: Sequence[Callable[[], torch.Tensor]]


class Benchmark:
    def __init__(self, figures: Path | None, *, rehearses: bool) -> None:
        self._figures, self.rehearses, self._started = figures, rehearses, time.monotonic()
        self._device = "cpu" if rehearses else "cuda"
        self.failures: list[str] = []

    def report(self, **figure: object) -> None:
        figure = {
            "at_seconds": round(self.elapsed),
            **figure,
            **({"rehearsal": True} if self.rehearses else {}),
        }
        print(line := json.dumps(figure), flush=True)
        if self._figures:
            with self._figures.open("a") as file:
                print(line, file=file)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def attempt(self, name: str, step: Callable[[], object]):
        """Time on a GPU is scarce, so one failure does not cost the figures that come after it."""
        try:
            return step()
        except Exception as error:
            traceback.print_exc()
            self.failures.append(name)
            self.report(name=name, error=f"{type(error).__name__}: {error}")
            return None

    def rates(self) -> None:
        for name, value in measure_rates(1) if self.rehearses else measure_rates():
            self.report(rate=name, value=float(f"{value:.4g}"))

    def makers(self) -> dict[str, Callable[[str], Contest]]:
        side, row = (16, 32) if self.rehearses else (4096, 8192)
        networks = {"ResNet-18": resnet, "MiniLM": minilm}
        if self.rehearses:
            networks["ResNet-18"] = functools.partial(resnet, (8,), 8, 4)
            networks["MiniLM"] = functools.partial(minilm, 16, 16, 1, 1, 8)

        def layer_norm(x, *scale_and_shift):
            return torch.nn.functional.layer_norm(x, (row,), *scale_and_shift)

        kernels = {
            f"float32 matmul {side}^3": (0.85, kf.ops.matmul(side, side, side), torch.matmul),
            f"float16 matmul {side}^3": (0.6, kf.ops.matmul(side, side, side, dtype="float16"), torch.matmul),
            f"softmax {row}^2": (1.0, kf.ops.softmax(row, row), lambda x: x.softmax(-1)),
            f"layer norm {row}^2": (1.0, kf.ops.layer_norm(row, row), layer_norm),
        }
        return {name: functools.partial(self._kernel, *parts) for name, parts in kernels.items()} | {
            f"float16 {name}, batch 1": functools.partial(self._model, make)
            for name, make in networks.items()
        }

    def _kernel(self, target: float, workload: kf.Workload, peer: Callable, name: str) -> Contest:
        inputs = [
            torch.randn(each.shape, dtype=getattr(torch, each.dtype), device=self._device)
            for each in workload.inputs
        ]
        return Contest(name, target, workload, inputs, [functools.partial(peer, *inputs)])

    def _model(self, make: Callable, name: str) -> Contest:
        net, examples = make()
        model, inputs = kf.Model.from_torch(net, examples), [each.to(self._device) for each in examples]
        peers = [functools.partial(net.to(self._device), *inputs)]
        if inputs[0].dim() == 4:  # The tensor cores take images with their channels last.
            last = {"memory_format": torch.channels_last}
            peers.append(functools.partial(copy.deepcopy(net).to(**last), inputs[0].to(**last)))
        return Contest(name, 1.5, model, inputs, peers)

    def untuned(self, contest: Contest) -> float:
        return self._compare(contest, kf.compile(contest.subject, "cuda"), trials=0)

    def tuned(self, contest: Contest, seconds: float) -> float:
        is_model, started = isinstance(contest.subject, kf.Model), self.elapsed
        inputs = [each.cpu().numpy() for each in contest.inputs] if is_model else None
        trials = 2 if self.rehearses else None
        result = kf.tune(contest.subject, target="cuda", time_limit=seconds, trials=trials, inputs=inputs)
        spent = round(self.elapsed - started)
        return self._compare(contest, result.module, trials=result.trials, tuning_seconds=spent)

    def _compare(self, contest: Contest, module: kf.Module, **notes: object) -> float:
        """Both sides are called from Python on the same tensors, allocate their result, and take turns."""
        ours = functools.partial(module.to_torch(), *contest.inputs)
        actual, expected = ours(), contest.peers[0]()
        error = float((actual.float() - expected.float()).abs().max() / expected.float().abs().max())
        if not error <= TOLERANCES[expected.dtype]:
            raise AssertionError(f"the output differs from PyTorch's by {error:.2g} of its largest value")
        timer = self._latency if isinstance(contest.subject, kf.Model) else self._queued_seconds
        # The first round warms up, and lets cuDNN choose its algorithms.
        rounds = [[timer(each) for each in (ours, *contest.peers)] for _ in range(1 + self._count(ROUNDS))][
            1:
        ]
        own, *peers = map(statistics.median, zip(*rounds, strict=True))
        speed = min(peers) / own
        times = {"ms": round(own * 1e3, 4), "peer_ms": round(min(peers) * 1e3, 4)}
        self.report(name=contest.name, **times, speed=round(speed, 3), target=contest.target, **notes)
        return speed

    def _queued_seconds(self, call: Callable) -> float:
        """A kernel's calls are queued back to back, so the GPU does not wait for Python."""
        return self._seconds(call, self._count(KERNEL_CALLS))

    def _latency(self, call: Callable) -> float:
        """Each of a model's calls is waited for, as a caller at batch 1 would."""
        return statistics.median(self._seconds(call, 1) for _ in range(self._count(MODEL_CALLS)))

    def _seconds(self, call: Callable, calls: int) -> float:
        wait = getattr(torch, self._device).synchronize
        wait()
        started = time.perf_counter()
        for _ in range(calls):
            call()
        wait()
        return (time.perf_counter() - started) / calls

    def _count(self, usual: int) -> int:
        return 1 if self.rehearses else usual


def run(benchmark: Benchmark, seconds: float, only: str) -> int:
    benchmark.attempt("rates", benchmark.rates)
    behind = []
    for name, make in benchmark.makers().items():
        if only in name and (contest := benchmark.attempt(name, functools.partial(make, name))):
            speed = benchmark.attempt(name, functools.partial(benchmark.untuned, contest))
            if speed is not None and speed < contest.target:
                behind.append((speed / contest.target, contest))
    # The nearest to its target goes first. The test double takes minutes to tune a model.
    waiting = [
        each for _, each in (behind[:1] if benchmark.rehearses else sorted(behind, key=lambda pair: -pair[0]))
    ]
    missed = []
    while (
        waiting
        and (tunes := min(len(waiting), (left := seconds - benchmark.elapsed) // LEAST_TUNING_SECONDS)) > 0
    ):
        contest = waiting.pop(0)
        tune = functools.partial(benchmark.tuned, contest, left / tunes - AFTER_TUNING_SECONDS)
        if (benchmark.attempt(f"{contest.name}, tuned", tune) or 0) < contest.target:
            missed.append(contest.name)
    untuned = [each.name for each in waiting]
    benchmark.report(missed=missed + untuned, no_time_to_tune=untuned, not_measured=benchmark.failures)
    return 2 if benchmark.failures else int(bool(missed or untuned))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=280, help="for the whole run")
    parser.add_argument("--figures", type=Path, help="a file to add each figure to, as a line of JSON")
    parser.add_argument(
        "--rehearse", action="store_true", help="tiny sizes beside PyTorch on the CPU: no figure counts"
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="measure only what has this in its name")
    options = parser.parse_args()
    benchmark = Benchmark(options.figures, rehearses=options.rehearse)

    def introduce() -> bool:
        target = kf.Target.parse("cuda")
        card = "none" if options.rehearse else torch.cuda.get_device_name(0)
        benchmark.report(
            gpu=card, target=str(target), multiprocessors=target.cores, pytorch=torch.__version__
        )
        return True

    if not benchmark.attempt("opening the GPU", introduce):
        return 2
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.set_float32_matmul_precision("highest")  # No TF32.
    torch.backends.cudnn.benchmark = True
    if not any(options.only in name for name in benchmark.makers()):
        parser.error(f"--only matches none of: {'; '.join(benchmark.makers())}")
    status = run(benchmark, options.seconds, options.only)
    return 0 if options.rehearse and status == 1 else status


if __name__ == "__main__":
    sys.exit(main())
