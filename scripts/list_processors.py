"""Write processors.json. Run it after changing llvmlite's version or an architecture's features.

llvmlite has no call that tells whether a CPU has a feature, but the inliner knows: it refuses to inline a
function that may use more features than its caller.
"""

import json
import os
import re
import subprocess
import sys
from multiprocessing import get_context
from pathlib import Path

import llvmlite.binding as llvm
from kernelfarm.runtime.targets.architectures import ARCHITECTURES, Architecture

# These run no Linux, and LLVM ignores the floating-point features that it is given for some of them.
MICROCONTROLLER = re.compile(r"cortex-m|sc[03]00|star-mc")

LIST_NAMES = """
import sys, llvmlite.binding as llvm
llvm.initialize_all_targets()
llvm.Target.from_triple(sys.argv[1]).create_target_machine(cpu="help")
"""


def names(architecture: Architecture) -> tuple[list[str], list[str]]:
    """The CPUs and the features in LLVM's help, which it prints only once in a process."""
    command = [sys.executable, "-c", LIST_NAMES, architecture.triples["linux"]]
    cpus, features = subprocess.run(command, capture_output=True, text=True).stderr.split(
        "Available features"
    )
    return re.findall(r"^  (\S+) +- ", cpus, re.M), re.findall(r"^  (\S+) +- ", features, re.M)


def enable(name: str) -> str:
    """LLVM does not let RISC-V's vector lengths imply a vector unit, yet stops if they come without one."""
    return f"+zve32x,+{name}" if name.startswith("zvl") else f"+{name}"


def implied(architecture: Architecture, cpu: str, features: str) -> list[str]:
    """The significant features that a CPU has, once `features` are applied to it."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple = architecture.triples["linux"]
    candidates = architecture.significant.split()
    attributes = f'"target-cpu"="{cpu}" "target-features"='
    module = llvm.parse_assembly(
        f'target triple = "{triple}"\n'
        + "".join(
            f'define i32 @"has {name}"() {attributes}"{features}" {{\n'
            f'  %result = call i32 @"needs {name}"()\n  ret i32 %result\n}}\n'
            f'define i32 @"needs {name}"() {attributes}"{features},{enable(name)}" {{\n'
            f"  %result = load volatile i32, ptr @opaque\n  ret i32 %result\n}}\n"
            for name in candidates
        )
        + "@opaque = global i32 0"
    )
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, features=features)
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    builder.getModulePassManager().run(module, builder)
    found = [name for name in candidates if "call " not in str(module.get_function(f"has {name}"))]
    if not features:  # A CPU that cannot run this architecture's code ends the process here.
        machine.emit_object(llvm.parse_assembly("define void @nothing() { ret void }"))
    return found


def survey(architecture: Architecture, questions: dict[str, tuple[str, str]]) -> dict[str, str]:
    """Ask each question in a process of its own, and leave out those that end it, such as 32-bit CPUs."""
    context = get_context("fork")
    answers = {}
    for name, (cpu, features) in questions.items():
        reader, writer = context.Pipe(duplex=False)

        def answer(cpu=cpu, features=features, writer=writer):
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            writer.send(implied(architecture, cpu, features))

        process = context.Process(target=answer)
        process.start()
        process.join()
        if process.exitcode == 0:
            answers[name] = " ".join(reader.recv())
    return answers


def describe(architecture: Architecture) -> dict[str, dict[str, str]]:
    cpus, features = names(architecture)
    # With the default CPU's own features off, what remains is what the feature itself implies.
    bare = "".join(f"-{name}," for name in architecture.significant.split())
    return {
        "cpus": survey(architecture, {cpu: (cpu, "") for cpu in cpus if not MICROCONTROLLER.match(cpu)}),
        "features": survey(
            architecture, {name: (architecture.default_cpu, bare + enable(name)) for name in features}
        ),
    }


if __name__ == "__main__":
    table = {name: describe(architecture) for name, architecture in ARCHITECTURES.items()}
    path = Path(__file__).parents[1] / "runtime" / "targets" / "processors.json"
    path.write_text(json.dumps(table, indent=1) + "\n")
