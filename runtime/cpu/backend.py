"""The runtime's back end for CPUs, whose kind of target is "llvm" as in TVM."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..backend import LoadedKernel, MachineSettings
from ..errors import ArgumentError
from ..targets.architectures import ARCHITECTURES, TILE_FEATURES
from ..targets.target import Target
from . import support
from .target import cpu_target

if TYPE_CHECKING:
    from pathlib import Path

    from ..module.arguments import Array
    from ..module.file import Contents
    from ..module.manifest import Kernel
    from ..module.state import LocalState

# On x86, loop strength reduction and post-RA scheduling take a fifth of a build and gain nothing: any offset
# fits in an addressing mode, our own emitter advances its pointers, and the processors run out of order.
_DISABLED_ON_X86 = ("lsr", "post-ra")

# Without nounwind, code for 32-bit Arm refers to an unwinder that no board loads.
_SELF_TEST = """
define i32 @SYMBOL(ptr %arguments, ptr %shapes, ptr %context) nounwind {
  %input = load ptr, ptr %arguments
  %slot = getelementptr ptr, ptr %arguments, i32 1
  %output = load ptr, ptr %slot
  %values = load <16 x float>, ptr %input, align 4
  %squares = fmul <16 x float> %values, %values
  store <16 x float> %squares, ptr %output, align 4
  ret i32 0
}
"""


class CpuRuntime:
    target_class = Target
    hardware_fields = ("l1_bytes", "l2_bytes", "l3_bytes", "vector_bytes", "vector_registers")

    def parse_target(self, options: Mapping[str, Any]) -> Target:
        return cpu_target(options)

    def own_target(self, number: int = 0) -> Target:
        return cpu_target({})

    def machine_settings(self, target: Target) -> MachineSettings:
        architecture = ARCHITECTURES[target.architecture]
        usual, enabled = architecture.cpus[target.cpu], architecture.enabled(target.cpu, target.features)
        features = [f"-{name}" for name in sorted(usual - enabled)]
        features += [f"+{name}" for name in sorted(enabled - usual)]
        # LLVM uses these only where the IR asks for them.
        features += [f"+{name}" for name in TILE_FEATURES if "avx512bf16" in enabled]
        return MachineSettings(
            cpu=target.cpu,
            features=",".join(features),
            relocation_model="pic",
            code_model="small",
            abi="lp64d" if target.architecture == "riscv64" else "",
            disabled_passes=_DISABLED_ON_X86 if target.architecture == "x86_64" else (),
            helper_ir=support.native_source("arm_helpers.ll") if target.architecture == "arm" else "",
        )

    def load(self, contents: Contents, bound: Mapping[str, Array]) -> LoadedKernel:
        from .running import LinkedKernel

        return LinkedKernel(contents, bound)

    @property
    def state_class(self) -> type[LocalState]:
        from ..module.state import LocalState

        return LocalState

    def source(self, contents: Contents, form: str) -> str:
        from ..llvm import compile_assembly

        if form not in ("ll", "asm"):
            raise ArgumentError(
                f"a module for '{contents.target}' has the forms 'll' and 'asm', not {form!r}."
            )
        ir = contents.require_ir()
        return ir if form == "ll" else compile_assembly(ir, contents.target)

    def export(self, contents: Contents, path: Path) -> None:
        from ..export.shipping import export
        from ..symbols import undefined_symbols

        target, imports = contents.target, [*undefined_symbols(contents.code), *support.IMPORTS]
        export(path, contents, support.pool_ir(target), imports)

    def build_self_test(self, target: Target, kernel: Kernel) -> tuple[Kernel, bytes]:
        from ..llvm import compile_object

        return kernel, compile_object(_SELF_TEST.replace("SYMBOL", kernel.symbol), target)
