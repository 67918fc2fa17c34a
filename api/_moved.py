"""Keeps the import paths of earlier releases working after their code has moved.

Programs import what subpackages export, a pickle names the module that defined each class in it, and
`Hardware.backend` names a module in a string. Nothing in the table is imported until it is asked for.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

# Old module: {today's module: its names}, both within `kernelfarm`, for which "" stands. A name that changed
# is written OLD=NEW. Where a name is exported, the row points at the export, which will never move again.
MOVED: dict[str, dict[str, str]] = {
    "compiler.language.expression": {"compiler.language.expression": "Holds=NonNegative"},
    "compiler.language.signs": {"compiler.language.softmax_exp": "DecayingExp=NonPositiveExp"},
    "compiler.lowering": {},
    "compiler.lowering.passes": {"": "lower", "experimental": "add_pass lowering_steps remove_pass"},
    "compiler.lowering.program": {
        "experimental": "Allocate For If Program Store transform walk",
        "compiler.loops.program": "Across=HorizontalReduce Action Buffer Fetch=Prefetch Read",
    },
    "compiler.schedule.stage": {"experimental": "Mark"},
    "devices.agent": {"devices": "run_agent"},
    "devices.bare": {},
    "devices.bare.backend": {"devices.backends.bare.backend": "BareBackend"},
    "devices.cpu": {"devices.backends.cpu": "CpuBackend"},
    "devices.cuda": {"devices.backends.cuda": "CudaBackend"},
    "rpc.bench": {"rpc": "Bench"},
    "rpc.channels": {"rpc.transport.channels": "Endpoint"},
    "rpc.client": {"rpc": "Client TrackerAwayError WaitExpiredError connect"},
    "rpc.credentials": {"rpc.transport.credentials": "Credentials"},
    "rpc.device": {"rpc": "Device"},
    "rpc.measurement": {"rpc": "Case Tolerance"},
    "rpc.remote": {"rpc": "RemoteModule RemoteTensor"},
    "rpc.status": {"rpc": "DeviceInfo LabStatus Waiter"},
    "runtime.manifest": {"runtime.module.manifest": "Kernel Launch Parameter"},
    "runtime.module": {"": "Module load", "runtime.module.module": "_restore"},
    "runtime.target": {"": "Target"},
    "runtime.timing": {"": "Timing"},
    "tuner.checking.cases": {"": "Case"},
    "tuner.database": {"": "Database"},
    "tuner.report": {"tuner.records.report": "render"},
    "tuner.search.cost": {"tuner.spaces.cpu.estimate": "Estimate estimate"},
    "tuner.search.gpu": {"tuner.spaces.cuda": "GpuSpace estimate_on_gpu"},
    "tuner.search.rules": {"tuner.spaces.cpu.rules": "CpuSpace"},
}

_PREFIX = f"{__package__}."


class MovedModuleFinder:
    """An entry for `sys.meta_path`. It comes first, because some of the old modules still exist."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith(_PREFIX) or name.removeprefix(_PREFIX) not in MOVED:
            return None
        spec = PathFinder.find_spec(name, path)
        # A folder that an upgrade has left with only its __pycache__ is found too, and has no origin.
        if spec is None or spec.origin is None:
            return ModuleSpec(name, _StandInLoader(name, __file__))
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = _ForwardingLoader(name, spec.origin)
        return spec


class _ForwardingLoader(SourceFileLoader):
    """Loads a module that still exists, and forwards the names that have left it."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _forward(module)


class _StandInLoader(SourceFileLoader):
    """Makes a module that has no file any more, and holds forwarded names alone."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__all__"] = [name for name in destinations(module.__name__) if name[0] != "_"]
        _forward(module)


def destinations(old_module: str) -> dict[str, tuple[str, str]]:
    """For each name that has left a module, its module and its name today."""
    return {
        entry.partition("=")[0]: ((_PREFIX + home).rstrip("."), entry.rpartition("=")[2])
        for home, entries in MOVED[old_module.removeprefix(_PREFIX)].items()
        for entry in entries.split()
    }


def _forward(module: ModuleType) -> None:
    own_lookup = vars(module).get("__getattr__")

    def look_up(name: str) -> object:
        if destination := destinations(module.__name__).get(name):
            return getattr(import_module(destination[0]), destination[1])
        if own_lookup:
            return own_lookup(name)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    vars(module)["__getattr__"] = look_up
    # An old package may be a plain module today, and Python imports submodules only of what has a path.
    if any(f"{_PREFIX}{old}".startswith(f"{module.__name__}.") for old in MOVED):
        vars(module).setdefault("__path__", [])


def keep_old_paths() -> None:
    sys.meta_path.insert(0, MovedModuleFinder())
