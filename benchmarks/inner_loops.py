"""How good the first-ranked matmul's inner loop is on processors that are not at hand, by llvm-mca.

usage: python benchmarks/inner_loops.py [--mca llvm-mca-19] [--size 512] [--show]

llvm-mca must be version 17 or later: older ones have no model of Neoverse V1.
"""

import argparse
import re
import subprocess
from dataclasses import dataclass

import kernelfarm as kf
from kernelfarm.tuner.search import Search

# A multiply-add or a dot product on whole vector registers.
_VECTOR_FMA = {
    "x86_64": r"vfmadd\d+ps\s.*%[yz]mm\d+$",
    "aarch64": r"(fmla|[su]s?dot)\s+v\d+\.4s",
    "riscv64": r"vfm(acc|add)\.v[vf]\s",
}
_ANY_FLOAT_ARITHMETIC = r"v?(f(n?m|add|sub)(?!o?v)|(mul|add|sub)[ps]s)"
# A spill or a reload through the stack pointer; the same through the frame pointer; and the instruction that
# sets up a frame pointer, without which that register is an ordinary one.
_STACK = {
    "x86_64": (r"\(%rsp", r"\(%rbp", r"movq\s+%rsp, %rbp"),
    "aarch64": (r"\[sp", r"\[x29", r"(mov|add)\s+x29, sp"),
    "riscv64": (r"\bsp\b", r"\bs0\b", r"addi\s+s0, sp"),
}


@dataclass(frozen=True)
class InnerLoop:
    target: kf.Target
    instructions: tuple[str, ...]
    has_frame_pointer: bool

    def matching(self, pattern):
        return [line for line in self.instructions if re.search(pattern, line)]

    @property
    def vector_fmas(self):
        return self.matching(_VECTOR_FMA[self.target.architecture])

    @property
    def other_arithmetic(self):
        return [line for line in self.matching(f"^{_ANY_FLOAT_ARITHMETIC}") if line not in self.vector_fmas]

    @property
    def stack_accesses(self):
        by_stack, by_frame, _ = _STACK[self.target.architecture]
        return self.matching(f"{by_stack}|{by_frame}" if self.has_frame_pointer else by_stack)


def inner_loop(module):
    """Of the innermost runs of code that branch back to their start, the one with the most vector FMAs."""
    assembly = module.source("asm")
    framed = bool(re.search(_STACK[module.target.architecture][2], assembly))
    starts, instructions, loops = {}, [], []
    for label, instruction in re.findall(r"^(?:(\.LBB\w+):.*|\s+([a-z].*?)\s*)$", assembly, re.MULTILINE):
        if label:
            starts[label] = len(instructions)
            continue
        instructions.append(instruction)
        if (start := starts.get(re.split(r"[\s,]", instruction)[-1])) is not None:
            loops.append(InnerLoop(module.target, tuple(instructions[start:]), framed))
            if loops[-1].vector_fmas:
                starts.clear()
    return max(loops, key=lambda loop: len(loop.vector_fmas))


def first_ranked_matmul(target, size=512):
    target = kf.Target.parse(target)
    [schedule] = Search(kf.ops.matmul(size, size, size), target, threads=1).propose(1)
    return kf.build(schedule, target, threads=1)


def cycles(mca, cpu, instructions):
    """The cycles for one pass through a loop, in the steady state."""
    passes = 1000
    command = [mca, "-mtriple=aarch64", f"-mcpu={cpu}", f"-iterations={passes}"]
    report = subprocess.run(
        command, input="\n".join(instructions), capture_output=True, text=True, check=True
    )
    return int(re.search(r"Total Cycles:\s+(\d+)", report.stdout)[1]) / passes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mca", default="llvm-mca")
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--show", action="store_true", help="print each loop")
    options = parser.parse_args()
    # Peak is what the same model makes of nothing but independent FMAs.
    only_fmas = [f"fmla v{number}.4s, v30.4s, v31.4s" for number in range(30)]
    # LLVM models Cortex-A76 as a Cortex-A57. Neoverse N1 is the A76's own core, and has its own model.
    for tag, cpu in [
        ("raspberry-pi-5", "cortex-a76"),
        ("raspberry-pi-5", "neoverse-n1"),
        ("graviton3", "neoverse-v1"),
    ]:
        loop = inner_loop(first_ranked_matmul(tag, options.size))
        peak = len(only_fmas) / cycles(options.mca, cpu, only_fmas)
        rate = len(loop.vector_fmas) / cycles(options.mca, cpu, loop.instructions)
        print(
            f"{tag}, {cpu} model: {len(loop.vector_fmas)} FMAs in {len(loop.instructions)} instructions, "
            f"{rate:.2f} of {peak:.2f} a cycle, {rate / peak:.1%} of peak"
        )
        if options.show:
            print("\n".join(f"    {line}" for line in loop.instructions))


if __name__ == "__main__":
    main()
