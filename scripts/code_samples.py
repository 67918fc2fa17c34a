"""The half of compare_code.py that runs under each revision's own Python.

code_samples.py choose SOURCE LISTING    list traces, made by the search and the test helpers in SOURCE
code_samples.py build LISTING FOLDER     build each into N.code and N.ll, or say why not in N.error
"""

import importlib
import itertools
import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import kernelfarm as kf

CPUS = ("x86-64-avx2", "x86-64-avx512", "graviton2", "armv7", "riscv64-v", "aarch64")
GPUS = ("nvidia/h100", "nvidia/t4")
RANDOM_KERNELS_FOR_CPUS, RANDOM_KERNELS_FOR_GPUS = 36, 16

# A name, a schedule or a workload to build with its plain schedule, and a target.
Sample = tuple[str, kf.Schedule | kf.Workload, str]


def helper(name: str) -> ModuleType:
    """One of the revision's test helpers. In release 0.1 they lie directly in tests/."""
    return importlib.import_module(f"support.{name}" if Path(sys.path[0], "support").is_dir() else name)


def hand_written() -> Iterator[Sample]:
    for make, target in itertools.product(helper("schedule_cases").SCHEDULES, CPUS):
        yield make.__name__, make(), target
    schedules = helper("gpu_schedules")
    for target in GPUS:
        yield "tiled_matmul", schedules.tiled_matmul(buffers=2), target
        yield "row_reduction", schedules.row_reduction(8, 100, 64), target
        yield (
            "tensor cores",
            schedules.tensor_core_product(kf.ops.matmul(32, 32, 32, dtype="float16")),
            target,
        )


def from_the_search() -> Iterator[Sample]:
    """Targets take turns, since every operator on every target would take several times as long."""
    from catalogue import CALLS, workload_of
    from kernelfarm.tuner.search import Search

    cpus, gpus, targets = itertools.cycle(CPUS), itertools.cycle(GPUS), itertools.cycle(CPUS[:5] + GPUS)
    for seed, call in enumerate(CALLS):
        workload = workload_of(call)
        for target in (next(cpus), next(gpus)):
            [first] = Search(workload, kf.Target.parse(target), threads=4).propose(1)
            yield f"the first candidate of {call}", first, target
        target = next(targets)
        yield f"a random point of {call}", helper("gpu_schedules").sampled(workload, seed, target), target
        if seed % 2:
            yield f"the plain schedule of {call}", workload, next(targets)


def random_kernels() -> Iterator[Sample]:
    for seed, target in zip(range(RANDOM_KERNELS_FOR_CPUS), itertools.cycle(CPUS)):
        yield f"random kernel {seed}", helper("random_kernels").random_case(seed).schedule, target
    families = itertools.cycle(helper("random_gpu_schedules").FAMILIES.items())
    for seed, (family, draw) in zip(range(RANDOM_KERNELS_FOR_GPUS), families, strict=False):
        try:
            yield f"random kernel {seed} of {family}", draw(random.Random(seed), GPUS[0]), GPUS[0]
        except kf.ScheduleError:
            continue


def choose(source: Path, listing: Path) -> None:
    sys.path[:0] = [str(source / "tests"), str(Path(__file__).parents[1] / "tests" / "release" / "programs")]
    samples = [
        {
            "name": name,
            "target": target,
            "workload": (each if isinstance(each, kf.Workload) else each.workload).to_json(),
            "trace": None if isinstance(each, kf.Workload) else each.trace.to_json(),
        }
        for name, each, target in itertools.chain(hand_written(), from_the_search(), random_kernels())
    ]
    listing.write_text(json.dumps(samples))


def build(listing: Path, folder: Path) -> None:
    folder.mkdir()
    for number, sample in enumerate(json.loads(listing.read_text())):
        try:
            workload = kf.Workload.from_json(sample["workload"])
            schedule = kf.Trace.from_json(sample["trace"]).apply(workload) if sample["trace"] else workload
            module = kf.build(schedule, sample["target"])
        except kf.Error as error:
            (folder / f"{number}.error").write_text(str(error))
            continue
        code = module.source("ptx").encode() if sample["target"] in GPUS else module.code
        (folder / f"{number}.code").write_bytes(code)
        (folder / f"{number}.ll").write_text(module.source())


if __name__ == "__main__":
    {"choose": choose, "build": build}[sys.argv[1]](*map(Path, sys.argv[2:]))
