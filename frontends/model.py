"""`kf.Model`: a whole network, with its weights."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ..compiler.backends.registry import DEFAULT_KIND, backend_of
from ..compiler.diagnostics import explain
from ..compiler.graph.graph import Graph, Origin, Precision
from ..compiler.graph.partition import Partition, partition
from ..compiler.graph.sized.state import checked_state
from ..compiler.language.checks import checked_text
from ..compiler.language.linear import Extent
from ..compiler.language.ordered.recurrences import check_steps_are_private
from ..compiler.language.sizes import Size
from ..compiler.language.tensor import Tensor, producers_first
from ..compiler.language.workload import stage_operations
from ..runtime.errors import DefinitionError
from ..runtime.module.arguments import Array, aligned_copy, check_input
from ..runtime.module.manifest import Kernel, Parameter
from ..runtime.pytorch.tensors import require_pytorch
from ..runtime.text import escaped

if TYPE_CHECKING:
    import onnx

# How many inputs or outputs are printed. A decoder has two of each for every layer.
_MOST_LISTED = 8


class Model:
    """A network of `kf.nn` and `kf.compute` stages, for `kf.compile` and `kf.tune`.

    `weights` gives an array for each placeholder that is not an input. The arrays are copied.
    `state` maps an input to the output that replaces it, for `Module.with_state`.
    """

    _is_strict = False

    def __init__(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        *,
        weights: Mapping[Tensor, Any] | None = None,
        state: Mapping[Tensor, Tensor] | None = None,
        name: str = "model",
    ) -> None:
        name = checked_text(name, "a model's name")
        given, results = _tensors(inputs, "input"), _tensors(outputs, "output")
        values = _weights(weights or {}, name)
        tensors = producers_first(results)
        if not results:
            raise DefinitionError(explain(f"model {name} has no outputs."))
        for tensor in given:
            if tensor.body is not None or tensor in values:
                raise DefinitionError(explain(f"input {tensor.name} must be a placeholder with no weight."))
        check_steps_are_private(results, tensors)
        known = {*given, *values}
        if missing := [each.name for each in tensors if each.body is None and each not in known]:
            cause = f"model {name} reads {', '.join(missing)}, which neither its inputs nor its weights give."
            raise DefinitionError(explain(cause))
        self._graph = Graph(
            name,
            given,
            {_parameter(tensor): tensor for tensor in results},
            values,
            origins={
                tensor: frozenset({Origin(position, tensor.name, tensor.name)})
                for position, tensor in enumerate(tensors)
                if tensor.body is not None
            },
            updates=_updates({} if state is None else state, given, results),
        )
        _check_sizes(self._graph)

    @staticmethod
    def from_onnx(
        model: str | os.PathLike[str] | onnx.ModelProto,
        *,
        sizes: Mapping[str, Extent | Sequence[Extent]] | None = None,
        state: Mapping[str, str] | None = None,
        operators: Mapping[str, Callable[..., Any]] | None = None,
    ) -> Model:
        """Import an ONNX file, or a ModelProto.

        `sizes` maps a symbolic dimension's name to an integer or a `kf.size`, or an input's name to a whole
        shape. `state` maps an input's name to that of the output that replaces it, for `Module.with_state`.
        `operators` supplies missing ones: it maps `Name` or `domain.Name` to a function that takes the node's
        inputs as tensors and its attributes by name, and returns a tensor or a tuple of them.
        """
        from .onnx.importer import import_model  # which imports the onnx package, and that is slow

        return Model._of(import_model(model, {} if sizes is None else sizes, operators, state))

    @staticmethod
    def from_torch(
        model: Any,
        args: Any = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        dynamic_shapes: Any = None,
        sizes: Mapping[str, Any] | None = None,
    ) -> Model:
        """Import a PyTorch module or function, an ExportedProgram, or a .pt2 file. Weights are copied.

        `args`, `kwargs` and `dynamic_shapes` are those of `torch.export.export`. A dynamic dimension becomes
        a `kf.size` up to its maximum, unless `sizes` gives it a size as for `from_onnx`.
        """
        require_pytorch("from_torch")
        from .pytorch.importer import import_module

        return Model._of(import_module(model, args, kwargs, dynamic_shapes, {} if sizes is None else sizes))

    @staticmethod
    def _of(graph: Graph) -> Model:
        model = object.__new__(Model)
        model._graph = graph
        _check_sizes(graph)
        return model

    def strict(self) -> Model:
        """The same model, to be compiled without the algorithms that round otherwise, such as Winograd's."""
        model = Model._of(self._graph)
        model._is_strict = True
        return model

    def with_precision(self, precision: str) -> Model:
        """The same model, with its float32 products computed in "float16", "bfloat16" or "tf32".

        Sums stay in float32, and inputs and outputs keep their dtypes. "float32" undoes it.
        """
        model = Model._of(replace(self._graph, precision=Precision.parse(precision)))
        model._is_strict = self._is_strict
        return model

    @property
    def name(self) -> str:
        return self._graph.name

    @property
    def inputs(self) -> tuple[Parameter, ...]:
        """The name, shape and dtype of each input, in the order of a call."""
        return tuple(map(_parameter, self._graph.inputs))

    @property
    def outputs(self) -> tuple[Parameter, ...]:
        return tuple(self._graph.outputs)

    @property
    def sizes(self) -> tuple[Size, ...]:
        """Its run-time sizes. A call from C gives their values in this order."""
        return self._graph.sizes

    @property
    def state(self) -> dict[str, str]:
        """For each input that is state, the output that replaces it."""
        return {old.name: new for new, old in self._graph.updates.items()}

    @cached_property
    def operations(self) -> int:
        """The arithmetic in one call, with a multiply-add as two. Work on weights alone is left out.

        Sizes have their usual values.
        """
        varying = set(self._graph.inputs)
        for stage in self._graph.stages:
            if not varying.isdisjoint(stage.sources):
                varying.add(stage)
        return sum(map(stage_operations, varying))

    @property
    def _partition(self) -> Partition:
        """Its kernels on a CPU."""
        return self._partition_for(DEFAULT_KIND)

    def _partition_for(self, kind: str) -> Partition:
        """Its kernels on the targets of one kind."""
        if kind not in self._partitions:
            kernels = partition(self._graph, backend_of(kind).kernel_style)
            self._partitions[kind] = replace(kernels, is_strict=self._is_strict)
        return self._partitions[kind]

    @cached_property
    def _partitions(self) -> dict[str, Partition]:
        return {}

    def __repr__(self) -> str:
        return f"<Model {self.name!r}: {len(self.inputs)} inputs, {len(self.outputs)} outputs>"

    def __str__(self) -> str:
        graph = self._graph
        nodes = sorted({origin for stage in graph.stages for origin in graph.origins.get(stage, ())})
        operators = Counter(node.operator for node in nodes).most_common()
        weights = [graph.weights[tensor] for tensor in graph.tensors if tensor in graph.weights]
        lines = [
            f"model {self.name}",
            *_listed("input", self.inputs),
            *_listed("output", self.outputs),
            *(
                f"  size        {each}: {each.least} to {each.most}, usually {each.usual}"
                for each in self.sizes
            ),
            *[f"  state       {len(graph.updates)} of the inputs"] * bool(graph.updates),
            *[f"  precision   {graph.precision}"] * (graph.precision is not Precision.FLOAT32),
            f"  nodes       {len(nodes)}: " + ", ".join(f"{times} {kind}" for kind, times in operators),
            f"  operations  {self.operations:,}",
            f"  weights     {sum(each.nbytes for each in weights):,} bytes in {len(weights)} tensor"
            + "s" * (len(weights) != 1),
        ]
        return "\n".join(map(escaped, lines))


def _listed(role: str, parameters: Sequence[Parameter]) -> Iterable[str]:
    for each in parameters[:_MOST_LISTED]:
        yield f"  {role:12}{each.name}: {each.dtype}{list(each.shape)}"
    if len(parameters) > _MOST_LISTED:
        yield f"  {'':12}and {len(parameters) - _MOST_LISTED} more"


def _parameter(tensor: Tensor) -> Parameter:
    return Parameter(tensor.name, tensor.shape, tensor.dtype)


def _tensors(given: Sequence[Tensor], role: str) -> tuple[Tensor, ...]:
    tensors = tuple(given) if isinstance(given, list | tuple) else (given,)
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise DefinitionError(explain(f"a model's {role} must be a tensor, but is {tensor!r:.80}."))
    for name, times in Counter(tensor.name for tensor in tensors).items():
        if times > 1:
            remedy = "List each tensor once, and give each its own name=."
            raise DefinitionError(explain(f"a model has {times} {role}s named {name}.", remedy))
    return tensors


def _updates(state: object, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Mapping[str, Tensor]:
    if not isinstance(state, Mapping):
        raise DefinitionError(explain(f"state must map inputs to outputs, but is {state!r:.80}."))
    for old, new in state.items():
        if old not in inputs or new not in outputs:
            cause = f"state must map the model's inputs to its outputs, but maps {old!r:.80} to {new!r:.80}."
            raise DefinitionError(explain(cause))
    return checked_state([(old, new.name, new) for old, new in state.items()])


def _check_sizes(graph: Graph) -> None:
    """A call may give a size by its name, as it does an input."""
    names = Counter([each.name for each in graph.sizes] + [each.name for each in graph.inputs])
    for name in (size.name for size in graph.sizes if names[size.name] > 1):
        cause = f"model {graph.name} has a size named {name}, and another size or an input too."
        raise DefinitionError(explain(cause, "Declare each size once, and give it a name of its own."))


def _weights(given: Mapping[Tensor, Any], model: str) -> dict[Tensor, Array]:
    if not isinstance(given, Mapping):
        raise DefinitionError(explain(f"weights must map placeholders to arrays, but is {given!r:.80}."))
    arrays = {}
    for tensor, value in given.items():
        if not isinstance(tensor, Tensor) or tensor.body is not None:
            raise DefinitionError(explain(f"a key of weights must be a placeholder, but is {tensor!r:.80}."))
        if tensor.sizes:
            raise DefinitionError(explain(f"a weight must have a fixed shape, but {tensor} does not."))
        parameter = _parameter(tensor)
        arrays[tensor] = aligned_copy(parameter, check_input(Kernel(model, "", (), ()), parameter, value))
    return arrays
