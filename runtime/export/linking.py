"""The C compiler and the linker in the `ziglang` wheel, which only bare boards and shared libraries need."""

import importlib.util
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ..errors import BuildError
from ..llvm import compile_object
from ..targets.target import Target


def run_zig(arguments: Sequence[str], folder: Path) -> None:
    """The program is run directly, because `python -m ziglang` takes three times as long as a link does."""
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        raise BuildError("this needs a linker, which comes with an extra: pip install 'kernelfarm[cross]'")
    command = [str(Path(package.origin).with_name("zig")), *arguments]
    result = subprocess.run(
        command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if result.returncode:
        raise BuildError(f"zig {arguments[0]} failed: {result.stderr.strip()[-2000:]}")


def link_shared(
    code: bytes, target: Target, *, needs: Sequence[str] = (), options: Sequence[str] = ()
) -> bytes:
    """A Linux shared library from one object. `needs` names the libraries that are to be loaded with it."""
    with tempfile.TemporaryDirectory(prefix="kernelfarm-") as name:
        folder = Path(name)
        (folder / "code.o").write_bytes(code)
        for library in needs:  # The linker only copies a library's name, so an empty one will do.
            (folder / "empty.o").write_bytes(compile_object("", target))
            run_zig(["ld.lld", "-shared", "empty.o", "-soname", library, "-o", library], folder)
        run_zig(["ld.lld", "-shared", "--threads=1", *options, "code.o", *needs, "-o", "linked"], folder)
        return (folder / "linked").read_bytes()
