"""The parts of a model that no call changes: its code and its weights, loaded once for each GPU."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

from ...llvm import load_object
from ...module.arguments import Array, aligned_bytes
from ...module.file import Contents
from ...module.manifest import Kernel, Launch
from ...module.plan import Site
from ...module.weights import Weights
from ...targets.host import host_target
from ...targets.target import Target
from ..driver import Function, Gpu, Resource

_Part = TypeVar("_Part")

# A model's profiler, its bound copies and each call on a device all have the same Weights.
_kept: WeakKeyDictionary[Weights, dict[Hashable, Any]] = WeakKeyDictionary()


class ResidentModel:
    """Make it inside `gpu.current()`."""

    def __init__(self, gpu: Gpu, contents: Contents) -> None:
        (model,) = contents.kernels
        assert model.plan
        weights = contents.require_weights() if model.weight_bytes else Weights(aligned_bytes(0))
        kept, gpu_bytes = _kept.setdefault(weights, {}), model.plan.gpu_weight_bytes

        def once(key: Hashable, make: Callable[[], _Part]) -> _Part:
            if (gpu, key) not in kept:
                kept[gpu, key] = make()
            return cast(_Part, kept[gpu, key])

        end = len(contents.code) - (model.host_code.bytes if model.host_code else 0)
        #: The address of each function that runs on the CPU, and the launches of each of the others.
        self.host_functions, self.launches = once(
            (contents.code, model.launches),
            lambda: (_link_on_host(model, contents.code[end:]), _load(gpu, model, contents.code[:end])),
        )
        self.host_weights = weights.block
        self.gpu_weights = once(gpu_bytes, lambda: _upload(gpu, weights.block[:gpu_bytes]))


def _load(gpu: Gpu, model: Kernel, code: bytes) -> Mapping[str, list[tuple[Function, Launch]]]:
    library, launches = gpu.load(code), defaultdict(list)
    shapes = {call.symbol: len(call.shapes) for call in model.calls}
    for launch in model.launches:
        step = launch.symbol.rpartition("$")[0]
        function = gpu.function(
            library, launch.symbol, len(launch.arguments) + shapes[step], launch.shared_bytes
        )
        launches[step].append((function, launch))
    return launches


def _link_on_host(model: Kernel, code: bytes) -> Mapping[str, int]:
    assert model.plan
    if not model.host_code:
        return {}
    host_target().check_runs(Target.from_json(model.host_code.target))
    steps = zip(model.calls, model.plan.steps, strict=True)
    return load_object(code, {call.symbol for call, step in steps if step.site is Site.CPU})


def _upload(gpu: Gpu, block: Array) -> Resource:
    memory = gpu.allocate(len(block))
    gpu.upload(int(memory), block.data)
    return memory
