"""ONNX's Backend interface: `prepare(model).run(inputs)`, through compiled kernels.

This module is the back end: give it to `onnx.backend.test.BackendTest`, or wherever else one is expected.
"""

import collections
import os
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from .frontends.model import Model
from .frontends.onnx import specialising
from .frontends.onnx.importer import ModelSource, loaded
from .frontends.onnx.specialising import Argument, Specialisation
from .frontends.onnx.supplied import operator_table
from .runtime.errors import ArgumentError, Error, TargetError, suggest
from .runtime.module.module import Module
from .tuner import compiling

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

#: How many modules a prepared model keeps. Each holds the weights.
_MOST_MODULES = 16
#: ONNX's test runner passes its own options on to the back end.
_RUNNERS_OPTIONS = ("rtol", "atol")


class BackendRep(base.BackendRep):
    """A prepared model. It compiles for each new set of input shapes, and of values that decide a shape."""

    def __init__(
        self,
        model: ModelSource,
        *,
        operators: Mapping[str, Callable[..., Any]] | None = None,
        threads: int | None = None,
        db: str | os.PathLike[str] | None = None,
    ) -> None:
        (self._model, self._file), self._operators = loaded(model), operator_table(operators)
        specialising.check_operators(self._model, self._operators)
        self._threads, self._db, self._lock = threads, db, threading.Lock()
        names = [each.name for each in self._model.graph.output]
        self._outputs: Callable[..., tuple[Any, ...]] = base.namedtupledict("Outputs", names)
        self._compiled = collections.deque[tuple[Hashable, Specialisation, Module | None]]([], _MOST_MODULES)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, by position or name, for inputs in a list or by name.

        A sequence is a list of arrays, and an optional with no element is None.
        """
        _check_options(kwargs, ())
        arguments = specialising.checked_arguments(self._model.graph, inputs)
        arrays = list(specialising.arrays_of(arguments))
        with self._lock:
            specialisation, module = self._module_for(arguments, arrays)
        results = module(*arrays) if module else ()
        return self._outputs(*specialisation.results(results if isinstance(results, tuple) else [results]))

    def _module_for(
        self, arguments: Mapping[str, Argument], arrays: Sequence[Any]
    ) -> tuple[Specialisation, Module | None]:
        shapes = specialising.shapes_of(arguments)
        for own_shapes, specialisation, module in self._compiled:
            if own_shapes == shapes and specialisation.serves(arrays):
                return specialisation, module
        specialisation, module = (
            specialising.specialise(self._model, self._file, self._operators, arguments),
            None,
        )
        if specialisation.graph.outputs:
            module = compiling.compile(Model._of(specialisation.graph), threads=self._threads, db=self._db)
        self._compiled.appendleft((shapes, specialisation, module))
        return specialisation, module


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return isinstance(device, str) and device.strip().upper() in ("CPU", "CPU:0")

    @classmethod
    def is_compatible(cls, model: ModelSource, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether the device and all the operators are supported. A call may still refuse its inputs."""
        try:
            cls.prepare(model, device, **kwargs)
        except Error:
            return False
        return True

    @classmethod
    def prepare(cls, model: ModelSource, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Takes `operators` as `kf.Model.from_onnx` does, and `threads` and `db` as `kf.compile` does."""
        if not cls.supports_device(device):
            raise TargetError(f"the ONNX back end runs on the device 'CPU', and not on {device!r:.80}.")
        return BackendRep(model, **_check_options(kwargs, ("operators", "threads", "db")))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node, of `opset_version` or else the newest, on an array for each input that has a name."""
        if not isinstance(node, onnx.NodeProto):
            raise ArgumentError(f"node must be an onnx.NodeProto, but is {node!r:.80}.")
        names, helper = [name for name in node.input if name], onnx.helper
        if not isinstance(inputs, Mapping):
            inputs = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(inputs) != len(names):
                raise ArgumentError(f"the node takes the inputs {names}, but got {len(inputs)}.")
            inputs = dict(zip(names, inputs, strict=True))
        declared = [helper.make_value_info(name, _type_of(name, given)) for name, given in inputs.items()]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opsets = {node.domain: 1, "": kwargs.pop("opset_version", onnx.defs.onnx_opset_version())}
        model = helper.make_model(
            helper.make_graph([node], node.op_type, declared, outputs),
            opset_imports=[helper.make_opsetid(*each) for each in opsets.items()],
        )
        return cls.run_model(model, inputs, device, **kwargs)


def _type_of(name: str, given: Any) -> onnx.TypeProto:
    if isinstance(given, list) and given and isinstance(given[0], np.ndarray):
        return onnx.helper.make_sequence_type_proto(_type_of(name, given[0]))
    if not isinstance(given, np.ndarray | np.generic):
        raise ArgumentError(f"input {name!r} must be an array or a list of them, but is {given!r:.80}.")
    dtype = given.dtype if given.dtype.isnative else given.dtype.newbyteorder("=")
    try:
        return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(dtype), None)
    except (KeyError, ValueError):
        raise ArgumentError(f"input {name!r} has the dtype {dtype}, which ONNX lacks.") from None


def _check_options(given: Mapping[str, Any], known: Sequence[str]) -> dict[str, Any]:
    if unknown := [name for name in given if name not in (*known, *_RUNNERS_OPTIONS)]:
        raise ArgumentError(f"there is no option {unknown[0]!r}. {suggest(unknown[0], known)}")
    return {name: value for name, value in given.items() if name in known}


is_compatible, prepare, supports_device = Backend.is_compatible, Backend.prepare, Backend.supports_device
run_model, run_node = Backend.run_model, Backend.run_node
