"""The runtime's back end for NVIDIA GPUs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..backend import MachineSettings, OwnMemory
from ..errors import ArgumentError
from ..targets.target import Target
from .target import GpuTarget, gpu_target

if TYPE_CHECKING:
    from pathlib import Path

    from ..module.arguments import Array
    from ..module.file import Contents
    from ..module.manifest import Kernel
    from .running import ResidentKernel
    from .state import GpuState

_SELF_TEST = """
define ptx_kernel void @SYMBOL(ptr %input, ptr %output) {
  %values = load <16 x float>, ptr %input, align 16
  %squares = fmul <16 x float> %values, %values
  store <16 x float> %squares, ptr %output, align 16
  ret void
}
"""


class CudaRuntime:
    target_class = GpuTarget
    hardware_fields = ("l2_bytes",)

    def parse_target(self, options: Mapping[str, Any]) -> Target:
        return gpu_target(options, self.own_target)

    def own_target(self, number: int = 0) -> GpuTarget:
        from .driver import open_gpu

        return open_gpu(number).target

    def own_memory(self) -> OwnMemory:
        from .calls import GpuMemory

        return GpuMemory()

    def machine_settings(self, target: Target) -> MachineSettings:
        # LLVM picks the oldest PTX version that the architecture allows, which suits the most drivers. Before
        # sm_89, that version lacks forms of mma and cp.async that kernels use.
        features = "+ptx75" if target.cpu in ("sm_75", "sm_80", "sm_86", "sm_87") else ""
        return MachineSettings(
            cpu=target.cpu, features=features, optimization_level=3, disabled_passes=("lsr",)
        )

    def load(self, contents: Contents, bound: Mapping[str, Array], number: int = 0) -> ResidentKernel:
        from .driver import open_gpu
        from .running import ResidentKernel

        return ResidentKernel(open_gpu(number), contents, bound)

    @property
    def state_class(self) -> type[GpuState]:
        from .state import GpuState

        return GpuState

    def source(self, contents: Contents, form: str) -> str:
        from .assembling import unpack

        if form not in ("ll", "asm", "ptx"):
            raise ArgumentError(
                f"a module for '{contents.target}' has the forms 'll', 'asm' and 'ptx', not {form!r}."
            )
        return contents.require_ir() if form == "ll" else unpack(contents.code)[0].decode()

    def export(self, contents: Contents, path: Path) -> None:
        raise ArgumentError(f"cannot write {path}: only modules for a CPU can be exported for C.")

    def build_self_test(self, target: Target, kernel: Kernel) -> tuple[Kernel, bytes]:
        from ..llvm import compile_assembly
        from ..module.manifest import Launch

        launch = Launch(kernel.symbol, (1, 1, 1), (1, 1, 1), 0, ((0, 0), (1, 0)))
        ptx = compile_assembly(_SELF_TEST.replace("SYMBOL", kernel.symbol), target)
        return replace(kernel, launches=(launch,)), ptx.encode()
