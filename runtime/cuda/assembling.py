"""From LLVM IR to PTX and, where ptxas is installed, on to a cubin.

A GPU module's code is its PTX, a zero byte, and then the cubin if there is any.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ..errors import BuildError
from ..llvm import compile_assembly
from .target import GpuTarget

_SECONDS = 120
_ENTRY = re.compile(r"\.entry ([\w$]+)\([^)]*\)")
_USAGE = re.compile(
    r"Function properties for (\S+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores[^\n]*\n"
    r"[^\n]*Used (\d+) registers"
)


@dataclass(frozen=True)
class Usage:
    registers: int
    spilled_bytes: int


def compile_code(ir: str, target: GpuTarget) -> tuple[bytes, Mapping[str, Usage]]:
    """A module's code, and what ptxas says of each function; nothing if it did not run."""
    ptx = compile_assembly(ir, target)
    # LLVM takes an intrinsic that it does not know for a function, which no GPU would have.
    if missing := re.findall(r"^\.extern \.func\s+(?:\([^)]*\)\s*)?([\w.$]+)", ptx, re.MULTILINE):
        raise BuildError(f"the code for '{target}' calls {', '.join(missing)}, which a GPU does not have.")
    cubin, usage = _assemble(ptx, target)
    if spilling := {symbol for symbol, each in usage.items() if each.spilled_bytes}:
        ptx = _with_all_registers(ptx, spilling)
        cubin, usage = _assemble(ptx, target)
    return ptx.encode() + b"\0" + cubin, usage


def _with_all_registers(ptx: str, symbols: Container[str]) -> str:
    """ptxas may spill to fit one more block on a multiprocessor, unless it is told that one is enough."""
    return _ENTRY.sub(lambda entry: entry[0] + "\n.minnctapersm 1" * (entry[1] in symbols), ptx)


def unpack(code: bytes) -> tuple[bytes, bytes]:
    """The PTX, and the cubin."""
    ptx, _, cubin = code.partition(b"\0")
    return ptx, cubin


@cache
def find_ptxas() -> str | None:
    """The one from NVIDIA's wheel, else the one on the PATH."""
    # Importing `nvidia` would not do: a folder in which some wheel put an __init__.py hides the others.
    found = (path for folder in sys.path for path in sorted(Path(folder).glob("nvidia/cu*/bin/ptxas")))
    return next(map(str, found), None) or shutil.which("ptxas")


def _assemble(ptx: str, target: GpuTarget) -> tuple[bytes, dict[str, Usage]]:
    if (ptxas := find_ptxas()) is None:
        return b"", {}
    with tempfile.TemporaryDirectory(prefix="kernelfarm-") as folder:
        source, cubin = Path(folder, "module.ptx"), Path(folder, "module.cubin")
        source.write_text(ptx)
        command = [ptxas, "--verbose", f"--gpu-name={target.cpu}", str(source), "--output-file", str(cubin)]
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise BuildError(f"ptxas did not finish: {error}") from None
        if done.returncode == 0:
            return cubin.read_bytes(), {
                symbol: Usage(int(registers), int(spilled))
                for symbol, _, spilled, registers in _USAGE.findall(done.stderr)
            }
    # This ptxas is older than the GPU. The device's driver will compile the PTX instead.
    if "'gpu-name'" in done.stderr or "Unsupported .version" in done.stderr:
        return b"", {}
    raise BuildError(f"ptxas refused the code for '{target}': {done.stderr.strip()[-2000:]}")
