"""The built-in search spaces and their estimates, with a folder for each kind of target."""

import importlib

from ...runtime.targets.target import Target
from .backend import Declarations, Estimate, SearchBackend, Space

__all__ = ["Declarations", "Estimate", "SearchBackend", "Space", "search_backend"]

# The module and the class of each kind's back end. A search imports only the one that it uses.
_BACKENDS = {"llvm": (".cpu", "CpuSearchBackend"), "cuda": (".cuda", "CudaSearchBackend")}


def search_backend(target: Target) -> SearchBackend:
    module, name = _BACKENDS[target.kind]
    backend: SearchBackend = getattr(importlib.import_module(module, __name__), name)(target)
    return backend
