"""A module as a `torch.nn.Module`, and as a custom operator wherever PyTorch traces it."""

import hashlib
import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from ..dtypes import DType
from ..errors import ArgumentError
from ..module.module import Module
from .tensors import viewer
from .threads import pytorch_threads

#: Takes a shape, strides and a dtype. Inductor allocates with it too: it is much quicker than `torch.empty`.
allocate = torch._C._dynamo.guards._empty_strided_cpu
_PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})
_layers = weakref.WeakValueDictionary[str, "Layer"]()
_serial_numbers = itertools.count()


class Layer(torch.nn.Module):
    """Takes a module's inputs by position or by name. Returns its output, or a tuple of several."""

    def __init__(self, module: Module) -> None:
        super().__init__()
        self._module, kernel = module, module._kernel
        self._names = [each.name for each in kernel.inputs if each.name not in module._bound]
        self._layouts = [_layout(each.shape, each.dtype) for each in kernel.outputs]
        self._view = viewer() or (lambda tensor: tensor)
        # Inductor's cache on disk knows a call by its arguments, so the key must tell the shapes too.
        signature = hashlib.sha256(repr((kernel.inputs, kernel.outputs)).encode()).hexdigest()[:16]
        self._key = f"{signature}-{next(_serial_numbers)}"
        _layers[self._key] = self

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        if named:
            inputs = (*inputs, *self._in_order(named, len(inputs)))
        if torch.compiler.is_compiling() or _needs_dispatcher(inputs):
            outputs = torch.ops.kernelfarm.call(self._key, [torch.as_tensor(each) for each in inputs])
        else:
            outputs = self._call(inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def extra_repr(self) -> str:
        return repr(self._module)

    def __reduce__(self) -> tuple[Any, ...]:
        return Layer, (self._module,)

    def _in_order(self, named: dict[str, Any], given: int) -> list[Any]:
        if set(named) != set(wanted := self._names[given:]):
            raise ArgumentError(f"the inputs left to give are {wanted}, not {list(named)}.")
        return [named[name] for name in wanted]

    def _fake_outputs(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        return [torch.empty(shape, dtype=dtype, device="cpu") for shape, _, dtype in self._layouts]

    def _call(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        outputs, view = list(itertools.starmap(allocate, self._layouts)), self._view
        self._module(*map(view, inputs), out=tuple(map(view, outputs)), threads=pytorch_threads())
        return outputs


def _layout(shape: tuple[int, ...], dtype: DType) -> tuple[Any, ...]:
    return shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), getattr(torch, dtype)


def _needs_dispatcher(inputs: Sequence[Any]) -> bool:
    """Through the operator, `backward` raises an error where it would otherwise leave out a gradient."""
    for each in inputs:
        if type(each) in _PLAIN_TYPES:
            if each.requires_grad and torch.is_grad_enabled():
                return True
        elif isinstance(each, torch.Tensor):
            return True
    return torch._C._is_tracing()


def _layer(key: str) -> Layer:
    if (layer := _layers.get(key)) is None:
        raise ArgumentError("the graph calls a result of to_torch() that is gone, or is of another process.")
    return layer


@torch.library.custom_op("kernelfarm::call", mutates_args=())
def _operator(key: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return _layer(key)._call(inputs)


@_operator.register_fake
def _fake_call(key: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return _layer(key)._fake_outputs(inputs)
