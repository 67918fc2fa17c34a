"""Recognising a layer that is cheaper to compute inside the window that reads it than to store.

A depthwise convolution or a pool treats each channel alone. So the layer before it can be computed a few
channels and rows at a time, and be read while those are still in the cache. That pays where the layer does
little arithmetic for each byte that it writes, as the 1x1 expansion in a MobileNet does.
"""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

from ...runtime.dtypes import DType
from ..language.expression import Load
from ..language.sizes import is_sized
from ..language.tensor import Tensor
from .structure import FEWEST_FEATURES, divisions, is_product

# A smaller result stays in the cache as it is. A longer sum hides the cost of storing it.
_FEWEST_BYTES, _MOST_TERMS = 512 << 10, 160


@dataclass(frozen=True)
class FedWindow:
    """All have the axes (..., y, x, channel), and each is read by the next alone."""

    product: Tensor
    #: The product's epilogue, its padding, or both.
    between: tuple[Tensor, ...]
    window: Tensor


def find_fed_window(
    window: Tensor, readers: Callable[[Tensor], Sequence[Tensor]], weights: Container[Tensor]
) -> FedWindow | None:
    chain = [window]
    while window.reduction and len(window.axes) > 2 and len(chain) < 4:
        load = _only_computed_load(chain[0], weights)
        if load is None or list(readers(load.tensor)) != [chain[0]] or not _keeps_axes(load, chain[0]):
            return None
        chain.insert(0, load.tensor)
        if load.tensor.reduction:
            product, *between, _ = chain
            return (
                FedWindow(product, tuple(between), window)
                if between and _is_cheap(product, weights)
                else None
            )
    return None


def _only_computed_load(stage: Tensor, weights: Container[Tensor]) -> Load | None:
    """Its one load of a stage, if all else that it reads is weights."""
    loads = {(load.tensor, load.forms): load for load in stage.loads if load.tensor not in weights}
    load = next(iter(loads.values()), None)
    return load if len(loads) == 1 and load is not None and load.tensor.body is not None else None


def _keeps_axes(load: Load, reader: Tensor) -> bool:
    """Whether each axis indexes its own dimension, and only the image's are shifted or strided."""
    if (
        reader.is_ordered
        or len(load.forms) != len(reader.axes)
        or None in load.forms
        or divisions(load.forms)
    ):
        return False
    is_own = [
        form and form.variables.intersection(reader.axes) == {axis}
        for form, axis in zip(load.forms, reader.axes, strict=True)
    ]
    return (
        all(is_own) and load.forms[-1] == reader.axes[-1].form and load.tensor.shape[-1] == reader.shape[-1]
    )


def _is_cheap(product: Tensor, weights: Container[Tensor]) -> bool:
    terms, feature = [axis.extent for axis in product.reduce_axes], product.axes[-1]
    if not is_product(product) or is_sized(*product.shape, *terms) or feature.extent < FEWEST_FEATURES:
        return False
    is_dense = len(product.loads) == 2 and all(
        load.dtype is DType.FLOAT32
        and None not in load.forms
        and (load.tensor in weights) == (feature in load.variables)
        for load in product.loads
    )
    return is_dense and math.prod(terms) <= _MOST_TERMS and math.prod(product.shape) * 4 >= _FEWEST_BYTES
