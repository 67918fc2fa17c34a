"""Cutting a group of stages out of its graph as a workload.

Layers that are alike must give equal workloads, so that they are tuned and compiled once. A workload is
therefore put in a normal form, which forgets how the tensors around it happen to be shaped.
"""

import itertools
import math
from collections.abc import Container, Iterator
from dataclasses import replace

from ..language.expression import Expression, Index, Load, NonNegative, load_at, rewrite, substituted
from ..language.linear import Extent, Linear, Variable, row_major
from ..language.sizes import is_sized
from ..language.tensor import Tensor
from ..language.workload import Workload
from .graph import Graph
from .grouping import Group
from .rewriting import redefined
from .structure import divisions, size

_LARGE_TABLE_BYTES = 16 << 20


def extract(
    graph: Graph, group: Group, name: str, rigid: Container[Tensor] = ()
) -> tuple[Workload, list[Tensor]]:
    """The group's workload, and the tensor of the graph that each of its inputs stands for.

    A parameter that stands for a `rigid` tensor has that tensor's own shape.
    """
    cutter = _Cutter(graph, group, rigid)
    for stage in reversed(group.stages):
        cutter.copy(stage)
    inputs = cutter.placeholders
    workload = Workload(list(inputs.values()), [cutter.copies[group.stages[0]]], name)
    return workload, [source for source, *_ in inputs]


class _Cutter:
    def __init__(self, graph: Graph, group: Group, rigid: Container[Tensor]) -> None:
        self._graph, self._group, self._rigid = graph, group, rigid
        root = group.stages[0]
        #: The stored stage and the reduction that it finishes, which have the same axes.
        self._core = [
            root,
            *(stage for stage in group.heavy[:1] if stage is not root and stage.axes == root.axes),
        ]
        self._runs = self._mergeable_runs()
        self.copies: dict[Tensor, Tensor] = {}
        self.placeholders: dict[tuple[Tensor, tuple[int, ...], Tensor | None], Tensor] = {}

    def copy(self, stage: Tensor) -> None:
        runs = self._runs if stage in self._core else [[axis] for axis in stage.axes]
        runs = runs + [[axis] for axis in stage.reduce_axes]
        axes = [Variable(run[-1].name, math.prod(axis.extent for axis in run)) for run in runs]
        # In a run, each axis has the stride of all those inside it, so the last can stand for them all.
        values = {old: Linear.of(0) for run in runs for old in run}
        values |= {run[-1]: axis.form for run, axis in zip(runs, axes, strict=True)}
        spatial = axes[: len(axes) - len(stage.reduce_axes)]

        def copied(node: Expression) -> Expression:
            if not isinstance(node, Load):
                return substituted(node, values)
            if node.tensor in self._core:
                return load_at(self.copies[node.tensor], [axis.form for axis in spatial])
            return (
                Load(self.copies[node.tensor], node.operands)
                if node.tensor in self.copies
                else self._input(node, stage)
            )

        new = redefined(stage, lambda part: rewrite(part, copied), spatial, axes[len(spatial) :])
        self.copies[stage] = replace(new, name="output" if stage is self._group.stages[0] else new.name)

    def _input(self, load: Load, reader: Tensor) -> Load:
        source = load.tensor
        if source in self._rigid or (blocks := _blocks(load)) is None:
            kept = [number for number, extent in enumerate(source.shape) if extent != 1]
            shape, indices = (
                [source.shape[number] for number in kept],
                [load.operands[number] for number in kept],
            )
        else:
            dimensions = [each for block in blocks for each in _dimensions(*block)]
            shape, indices = [extent for extent, _ in dimensions], [Index(form) for _, form in dimensions]
        # Each heavy reduction packs its operands in its own way, so it does not share their placeholders.
        key = source, tuple(shape), reader if reader in self._group.heavy else None
        if key not in self.placeholders:
            is_weight = source in self._graph.weights
            name = f"{'weight' if is_weight else 'input'}{len(self.placeholders)}"
            is_packable = is_weight and not _is_shared_table(self._graph, source, load)
            self.placeholders[key] = Tensor(name, tuple(shape), source.dtype, constant=is_packable)
        return Load(self.placeholders[key], tuple(indices))

    def _mergeable_runs(self) -> list[list[Variable]]:
        """Runs of neighbouring axes that every access walks as one, such as a 1x1 convolution's pixels."""
        forms = [form for stage in self._core for part in stage.expressions for form in self._forms(part)]
        forms += [axis.form for axis in self._core[0].axes if self._core[0] in self._rigid]
        runs: list[list[Variable]] = []
        for axis in self._core[0].axes:
            is_fixed = bool(runs) and not is_sized(runs[-1][-1].extent, axis.extent)
            if (
                is_fixed
                and not self._core[0].is_ordered
                and all(_continues(form, runs[-1][-1], axis) for form in forms)
            ):
                runs[-1].append(axis)
            else:
                runs.append([axis])
        return runs

    def _forms(self, root: Expression) -> Iterator[Linear]:
        """Every form in an expression, where an input that can take any shape counts by its offsets."""
        stack, seen = [root], set()
        while stack:
            if id(node := stack.pop()) in seen or (isinstance(node, Load) and node.tensor in self._core):
                continue
            seen.add(id(node))
            is_input = isinstance(node, Load) and node.tensor not in self._group.stages
            if (
                isinstance(node, Load)
                and is_input
                and node.tensor not in self._rigid
                and (blocks := _blocks(node)) is not None
            ):
                yield from (offset for offset, _ in blocks)
            elif isinstance(node, Index | NonNegative):
                yield node.form
            else:
                stack += node.operands


def _is_shared_table(graph: Graph, weight: Tensor, load: Load) -> bool:
    """Whether this is a large weight that a gather reads too, as a language model's embedding may be.

    The gather needs it as it is, so a packed copy would store it twice.
    """
    others = (each for reader in graph.readers[weight] for each in reader.loads if each.tensor is weight)
    is_large = size(weight) * weight.dtype.bytes >= _LARGE_TABLE_BYTES
    return is_large and None not in load.forms and any(None in each.forms for each in others)


def _continues(form: Linear, outer: Variable, inner: Variable) -> bool:
    stride = form.stride(inner)
    return stride is not None and form.stride(outer) == stride * inner.extent


def _blocks(load: Load) -> list[tuple[Linear, Extent]] | None:
    """An offset and a number of elements for each run of fixed dimensions, and for each sized dimension.

    A kernel may give each block any shape. None if the indices are not affine, or may leave the tensor.
    """
    pairs = [pair for pair in zip(load.forms, load.tensor.shape, strict=True) if pair[0] is not None]
    if load.conditional or len(pairs) < len(load.forms) or divisions(load.forms):
        return None
    blocks: list[tuple[Linear, Extent]] = []
    for varies, group in itertools.groupby(pairs, lambda pair: is_sized(pair[1])):
        forms, extents = zip(*group, strict=True)
        blocks += (
            zip(forms, extents, strict=True) if varies else [(row_major(forms, extents), math.prod(extents))]
        )
    return blocks


def _dimensions(offset: Linear, elements: Extent) -> list[tuple[Extent, Linear]]:
    """Extents for a block, and indices for this offset, with a dimension for each axis where that can be.

    A tensor of 128 x 384 that is read at `[i, h * 32 + d]` becomes one of 128 x 12 x 32, read at `[i, h, d]`.
    """
    if is_sized(elements):
        return [(elements, offset)]
    dimensions = []
    for stride in sorted({1, *map(abs, offset.terms.values())}, reverse=True):
        if stride < elements and elements % stride == 0 and not divisions([offset // stride]):
            dimensions.append((elements // stride, offset // stride))
            offset, elements = offset % stride, stride
    return dimensions
