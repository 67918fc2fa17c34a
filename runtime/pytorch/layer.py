"""A module as a `torch.nn.Module`, and as a custom operator wherever PyTorch traces it."""

import hashlib
import itertools
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from ..errors import ArgumentError
from ..module.module import Module
from ..module.sizes import sizes_from_shapes
from .memory import allocate, allocate_on, device_of, layout
from .tensors import viewer
from .threads import pytorch_threads

_PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})
_layers = weakref.WeakValueDictionary[str, "Layer"]()
_serial_numbers = itertools.count()


class Layer(torch.nn.Module):
    """Takes a module's inputs and sizes as it does. Returns a tensor or a tuple, on the inputs' device."""

    def __init__(self, module: Module) -> None:
        super().__init__()
        self._module, kernel = module, module._kernel
        self._names = [each.name for each in kernel.inputs if each.name not in module._bound]
        self._size_names = [each.name for each in kernel.sizes]
        self._layouts = None if kernel.sizes else [layout(each.shape, each.dtype) for each in kernel.outputs]
        self._view = viewer() or (lambda tensor: tensor)
        # Inductor's cache on disk knows a call by its arguments, so the key must tell the shapes too.
        signature = hashlib.sha256(repr((kernel.inputs, kernel.outputs)).encode()).hexdigest()[:16]
        self._key = f"{signature}-{next(_serial_numbers)}"
        _layers[self._key] = self

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        sizes: dict[str, int] = {}
        if named:
            sizes = {name: named.pop(name) for name in self._size_names if name in named}
            inputs = (*inputs, *self._in_order(named, len(inputs)))
        if torch.compiler.is_compiling() or _needs_dispatcher(inputs):
            tensors, numbers = (
                list(map(torch.as_tensor, inputs)),
                [sizes.get(each, -1) for each in self._size_names],
            )
            outputs = torch.ops.kernelfarm.call(self._key, tensors, numbers)
        else:
            outputs = self._call(inputs, sizes)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def extra_repr(self) -> str:
        return repr(self._module)

    def __reduce__(self) -> tuple[Any, ...]:
        return Layer, (self._module,)

    def _in_order(self, named: dict[str, Any], given: int) -> list[Any]:
        if set(named) != set(wanted := self._names[given:]):
            raise ArgumentError(f"the inputs left to give are {wanted}, not {list(named)}.")
        return [named[name] for name in wanted]

    def _named_sizes(self, numbers: Sequence[int]) -> dict[str, int]:
        """The operator takes a number for each size, which is -1 where the shapes give it."""
        return {name: int(n) for name, n in zip(self._size_names, numbers, strict=True) if n >= 0}

    def _layouts_for(self, inputs: Sequence[Any], sizes: Mapping[str, int]) -> list[tuple[Any, ...]]:
        """While PyTorch traces, extents may be symbolic, and the checks on them become its guards."""
        kernel, given = (
            self._module._kernel,
            {**self._module._bound, **dict(zip(self._names, inputs, strict=False))},
        )
        shapes = [getattr(given.get(each.name), "shape", None) for each in kernel.inputs]
        values = sizes_from_shapes(kernel, shapes, sizes)
        return [layout(each.shape_at(values), each.dtype) for each in kernel.outputs]

    def _call(self, inputs: Sequence[Any], sizes: Mapping[str, int]) -> list[torch.Tensor]:
        layouts, view = self._layouts or self._layouts_for(inputs, sizes), self._view
        new = partial(allocate_on, device_of(inputs)) if self._module._own_memory else allocate
        outputs = list(itertools.starmap(new, layouts))
        self._module(*map(view, inputs), out=tuple(map(view, outputs)), threads=pytorch_threads(), **sizes)
        return outputs


def _needs_dispatcher(inputs: Sequence[Any]) -> bool:
    """Through the operator, `backward` raises an error where it would otherwise leave out a gradient."""
    for each in inputs:
        if type(each) in _PLAIN_TYPES:
            if each.requires_grad and torch.is_grad_enabled():
                return True
        elif isinstance(each, torch.Tensor):
            return True
    return bool(torch._C._is_tracing())


def _layer(key: str) -> Layer:
    if (layer := _layers.get(key)) is None:
        raise ArgumentError("the graph calls a result of to_torch() that is gone, or is of another process.")
    return layer


@torch.library.custom_op("kernelfarm::call", mutates_args=())
def _operator(key: str, inputs: list[torch.Tensor], sizes: list[int]) -> list[torch.Tensor]:
    layer = _layer(key)
    return layer._call(inputs, layer._named_sizes(sizes))


@_operator.register_fake
def _fake_call(key: str, inputs: list[torch.Tensor], sizes: list[int]) -> list[torch.Tensor]:
    layer = _layer(key)
    layouts = layer._layouts_for(inputs, layer._named_sizes(sizes))
    return [torch.empty(shape, dtype=dtype, device=device_of(inputs)) for shape, _, dtype in layouts]
