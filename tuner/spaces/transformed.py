"""Recognising a batch of products between transforms of tiles, which is what Winograd's convolution is."""

import itertools
from dataclasses import dataclass

from ...compiler.language.tensor import Tensor
from ...compiler.language.workload import Workload
from .fusion import Fusion


@dataclass(frozen=True)
class TransformedProduct:
    """Each stage is read by the next alone. All but the last have the axes (tile, point, point, channel)."""

    patches: Tensor
    half_input: Tensor
    inputs: Tensor
    products: Tensor
    half_output: Tensor
    output: Tensor
    weights: Tensor


def find_transformed_product(workload: Workload, fusion: Fusion) -> TransformedProduct | None:
    stored = [each for each in workload.tensors[len(workload.inputs) :] if each not in fusion.constants]
    if len(stored) < 6 or len(workload.outputs) > 1:
        return None
    chain = patches, half_input, inputs, products, half_output, output = stored[-6:]
    weights = [
        source for source in products.sources if source in fusion.constants and source.body is not None
    ]
    is_chain = all(
        each not in fusion.inlined and fusion.uses.readers(each) == [reader] and len(each.shape) == 4
        for each, reader in itertools.pairwise(chain)
    )
    if not (is_chain and len(weights) == 1 and [each for each in chain if each.reduction] == [products]):
        return None
    size, is_alike = half_output.shape[1], patches.shape == half_input.shape == inputs.shape
    tiled = [(axis.form % size, output.axes[-1].form) for axis in output.axes[-3:-2]]
    reads = [load.forms[1::2] for load in output.loads if load.tensor is half_output]
    is_tiled = len(tiled) == 1 and set(reads) == set(tiled) and len(products.reduce_axes) == 1
    if is_alike and is_tiled and weights[0].shape == (*inputs.shape[1:], products.shape[-1]):
        return TransformedProduct(patches, half_input, inputs, products, half_output, output, weights[0])
    return None
