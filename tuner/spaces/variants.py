"""Recognising the kernels that one rule schedules as a whole: variants, and windows with their layers."""

import itertools
from dataclasses import dataclass

from ...compiler.graph.windows import FedWindow, find_fed_window
from ...compiler.intrinsics import tile_product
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


@dataclass(frozen=True)
class MatrixProduct:
    """The operands have the axes (row or column, run, term, part)."""

    rows: Tensor
    weights: Tensor
    products: Tensor
    output: Tensor


def find_variant(workload: Workload, fusion: Fusion) -> TransformedProduct | MatrixProduct | FedWindow | None:
    finders = _find_transformed_product, _find_matrix_product, _find_fed_window
    return next(filter(None, (find(workload, fusion) for find in finders)), None)


def _find_fed_window(workload: Workload, fusion: Fusion) -> FedWindow | None:
    output, *more = workload.outputs
    if more or sum(each.reduction is not None for each in workload.tensors) != 2:
        return None
    return find_fed_window(
        fusion.epilogues.get(output, output),
        lambda source: [each for each in workload.tensors if source in each.sources],
        fusion.constants,
    )


def _find_matrix_product(workload: Workload, fusion: Fusion) -> MatrixProduct | None:
    (output, *more), sums = workload.outputs, [each for each in workload.tensors if each.reduction]
    if more or len(sums) != 1 or not tile_product((products := sums[0]).expressions[0]):
        return None
    if len(products.sources) != 2 or len(products.reduce_axes) != 3 or len(products.axes) != 2:
        return None
    (rows, weights), (run, term, _) = products.sources, products.reduce_axes
    is_laid_out = all(
        load.tensor.body is not None
        and len(load.forms) == 4
        and load.forms[:3] == (side.form, run.form, term.form)
        for load, side in zip(products.loads, products.axes, strict=False)
    )
    is_whole = (
        weights in fusion.constants and fusion.uses.readers(products) == [output] and len(output.axes) > 1
    )
    return (
        MatrixProduct(rows, weights, products, output)
        if is_laid_out and is_whole and rows not in fusion.inlined
        else None
    )


def _find_transformed_product(workload: Workload, fusion: Fusion) -> TransformedProduct | None:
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
