"""Building the executor, once for each architecture."""

import hashlib
import os
import tempfile
from importlib import resources
from pathlib import Path

from ....runtime.cpu import support
from ....runtime.errors import BuildError
from ....runtime.export.linking import run_zig
from ....runtime.files import write_atomically
from ....runtime.llvm import compile_object
from ....runtime.targets.architectures import ARCHITECTURES
from ....runtime.targets.target import Target

# The baseline CPU of each architecture, and the oldest glibc that the executor can do with.
_ZIG_OPTIONS = {
    "x86_64": "-target x86_64-linux-gnu.2.17",
    "aarch64": "-target aarch64-linux-gnu.2.17",
    "arm": "-target arm-linux-gnueabihf.2.17 -mcpu=generic+v7a+vfp3d16-neon-d32",
    "riscv64": "-target riscv64-linux-gnu.2.27",
}


def executor_for(architecture: str) -> Path:
    """The executor's file in the user's cache. The first call builds it."""
    described = ARCHITECTURES[architecture]
    features = ("-d32",) if architecture == "arm" else ()
    target = Target(triple=described.triples["linux"], cpu=described.default_cpu, features=features)
    source = resources.files(__package__).joinpath("executor.c").read_text()
    ir = support.pool_and_timer_ir(target)
    digest = hashlib.sha256(f"{source}{ir}{_ZIG_OPTIONS[architecture]}".encode()).hexdigest()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kernelfarm"
    path = cache / f"executor-{architecture}-{digest[:16]}"
    if not os.access(path, os.R_OK):
        try:
            cache.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BuildError(
                f"cannot keep the executor in {cache}: {error.strerror}. Set XDG_CACHE_HOME to move it."
            ) from None
        with tempfile.TemporaryDirectory(prefix="kernelfarm-") as name:
            folder = Path(name)
            (folder / "executor.c").write_text(source)
            (folder / "support.o").write_bytes(compile_object(ir, target, imports=support.IMPORTS))
            # Nothing here needs zig's own helper library, and compiling that is most of a first build.
            options = f"{_ZIG_OPTIONS[architecture]} -O2 -s -rtlib=none -ldl -lpthread".split()
            run_zig(["cc", "executor.c", "support.o", *options, "-o", "executor"], folder)
            write_atomically(path, (folder / "executor").read_bytes(), mode=0o777)
    return path
