"""A builder process. LLVM needs isolating: it holds a global lock, leaks, and aborts on some input."""

import functools
import importlib
import sys

from ...compiler import Trace, Workload, build
from ...rpc.measurement import Failure
from ...runtime.cores import pin
from ...runtime.errors import Error
from ...runtime.targets.target import Target
from ..jobs import BUILD_FAILED, BuildInput, BuildResult
from .child import collect_seldom, serve
from .placement import Cores


def build_one(job: BuildInput) -> BuildResult:
    try:
        return BuildResult(build(job.schedule, job.target, threads=job.threads))
    except Error as error:
        return BuildResult(failure=Failure(BUILD_FAILED, str(error)))
    except Exception as error:
        # A fault in the compiler costs the one candidate that met it, not the run.
        return BuildResult(failure=Failure(BUILD_FAILED, f"{type(error).__name__}: {error}"))


class BuildService:
    def extend(self, path: list[str], modules: list[str]) -> None:
        """Import the modules that registered a user's instructions, passes or intrinsics."""
        sys.path += [folder for folder in path if folder not in sys.path]
        for module in modules:
            importlib.import_module(module)

    def build(self, workload: str, trace: str, target: Target, threads: int, cores: Cores) -> BuildResult:
        pin(cores)
        return build_one(BuildInput(Trace.from_json(trace).apply(_workload(workload)), target, threads))


_workload = functools.lru_cache(maxsize=64)(Workload.from_json)

if __name__ == "__main__":
    collect_seldom()
    serve(BuildService)
