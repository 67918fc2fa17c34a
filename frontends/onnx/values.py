"""What flows along the edges of an ONNX graph while it is imported."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...compiler.language.tensor import Tensor
from ...runtime.module.arguments import Array


@dataclass(frozen=True)
class NarrowTensor:
    """A tensor of 8-bit floats, or of a type narrower than a byte. The language has no such dtypes."""

    #: A uint8 for each element, with its bits as `ml_dtypes` stores them.
    bits: Tensor
    dtype: np.dtype[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.bits.shape


@dataclass(frozen=True)
class EmptyOptional:
    """ONNX's optional, with no element. One that has an element is just that element."""


#: ONNX's sequence of tensors. Its length is always known at import.
Tensors = list[Tensor]
#: An array is a constant whose element type the language lacks, such as int4.
Value = Tensor | Tensors | NarrowTensor | EmptyOptional | Array
#: A subgraph, as the function that imports it, from the values of its inputs to those of its outputs.
Subgraph = Callable[..., tuple[Value, ...]]


def tensors_in(values: Iterable[object]) -> list[Tensor]:
    """The tensors of the language that hold some values, in order."""
    flat = [item for each in values for item in (each if isinstance(each, list) else [each])]
    held = [each.bits if isinstance(each, NarrowTensor) else each for each in flat]
    return [each for each in held if isinstance(each, Tensor)]


def kind_of(value: Value) -> str:
    """The words that follow "it is" in a message."""
    if isinstance(value, list | EmptyOptional):
        return "a sequence" if isinstance(value, list) else "an optional with no element"
    return f"of the element type {value.dtype}"
