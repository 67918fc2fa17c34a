"""How good the inner loops of a model's heaviest kernels are on Arm cores that are not at hand, by llvm-mca.

    python benchmarks/model_loops.py MODEL.onnx [MODEL.onnx ...] [--mca llvm-mca-19] [--share 0.6]

It takes the kernels with the most arithmetic, until they make up that share of the model's.
"""

import argparse
import re
from pathlib import Path

import kernelfarm as kf
from inner_loops import cycles, inner_loop
from kernelfarm.compiler.graph.structure import is_product
from kernelfarm.tuner.records.kernels import untuned_kernels
from kernelfarm.tuner.search import first_choice

CORES = {"raspberry-pi-5": "neoverse-n1", "graviton3": "neoverse-v1"}


def share_of_peak(mca: str, cpu: str, module: kf.Module) -> tuple[float, int]:
    """Peak is what the same model makes of independent multiply-adds alone. Also returns the spills."""
    loop = inner_loop(module)
    is_float = bool(re.match("fmla", loop.vector_fmas[0]))
    alone = [
        f"fmla v{number}.4s, v30.4s, v31.4s" if is_float else f"sdot v{number}.4s, v30.16b, v31.16b"
        for number in range(30)
    ]
    rate = len(loop.vector_fmas) / cycles(mca, cpu, loop.instructions)
    return rate * cycles(mca, cpu, alone) / len(alone), len(loop.stack_accesses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--mca", default="llvm-mca")
    parser.add_argument("--share", type=float, default=0.6)
    options = parser.parse_args()
    print("| model | tag | loops | least share of peak | mean, by arithmetic | stack accesses |")
    print("|---|---|--:|--:|--:|--:|")
    for path in options.models:
        model = kf.Model.from_onnx(path)
        for tag, cpu in CORES.items():
            target = kf.Target.parse(tag)
            uses = untuned_kernels(model._partition, target, 1).partition.workloads
            work = {
                kernel: kernel.operations * times
                for kernel, times in uses.items()
                if any(map(is_product, kernel.tensors))
            }
            results = {}
            for kernel in sorted(work, key=work.get, reverse=True):
                if sum(map(work.get, results)) < options.share * sum(work.values()):
                    module = kf.build(first_choice(kernel, target, 1), target, threads=1)
                    results[kernel] = share_of_peak(options.mca, cpu, module)
            shares, spills = zip(*results.values(), strict=True)
            mean = sum(work[kernel] * share for kernel, (share, _) in results.items()) / sum(
                map(work.get, results)
            )
            print(
                f"| {path.stem} | `{tag}` | {len(shares)} | {min(shares):.0%} | {mean:.0%} | {sum(spills)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
