"""From a PyTorch module to a graph of stages, through `torch.export`."""

import logging
import os
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sympy
import torch
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree

from ...compiler.graph.graph import Graph, Origin
from ...compiler.language.functions import cast
from ...compiler.language.tensor import Tensor
from ...compiler.naming import Names
from ...compiler.nn.stages import stage
from ...runtime.dtypes import DType
from ...runtime.errors import ArgumentError, DefinitionError, Error
from ...runtime.text import escaped
from ..onnx.sizes import Sizes
from .dimensions import AxisNames, axis_names, guards_of, size_values
from .expansion import Expansion, example, expand, is_arithmetic, is_item
from .lowering import Lowering, array_of, blamed
from .sizes import SYMBOLIC, formula_of

_MOST_NODES_SHOWN = 3
_NUMBERS = (
    ((bool, torch.SymBool), DType.BOOL),
    ((int, torch.SymInt), DType.INT64),
    ((float, torch.SymFloat), DType.FLOAT64),
)
_USE_THE_BACK_END = 'torch.compile(module, backend="kernelfarm")'


def import_module(
    source: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any, sizes: Sizes
) -> Graph:
    if not isinstance(sizes, Mapping):
        raise ArgumentError(f"sizes must map names to sizes or to shapes, but is {sizes!r:.80}.")
    if not isinstance(kwargs, Mapping | None):
        raise ArgumentError(f"kwargs must map names to example arguments, but is {type(kwargs).__name__}.")
    if isinstance(source, str | os.PathLike | ExportedProgram):
        if args != () or kwargs or dynamic_shapes is not None:
            raise ArgumentError(
                "an exported program takes no example arguments or dynamic_shapes: it has its own."
            )
        if isinstance(source, ExportedProgram):
            return import_program(source, "model", sizes)
        return import_program(read_program(Path(source)), escaped(Path(source).stem), sizes)
    if not callable(source):
        kinds = "a torch.nn.Module, a function, an ExportedProgram or the path of a .pt2 file"
        raise ArgumentError(f"a model must be {kinds}, but is {type(source).__name__}.")
    module = source if isinstance(source, torch.nn.Module) else _Function(source)
    given, named = tuple(args) if isinstance(args, tuple | list) else (args,), dict(kwargs or {})
    with _reporting_export(), torch.no_grad():
        program = torch.export.export(module, given, named, dynamic_shapes=dynamic_shapes, strict=False)
    name = getattr(source, "__name__", type(source).__name__).strip("<>")
    return import_program(program, name, sizes, axis_names(module, given, named, dynamic_shapes))


class _Function(torch.nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.forward = function


def read_program(path: Path) -> ExportedProgram:
    """PyTorch unpickles parts of the file, so it can run any code."""
    logger = logging.getLogger("torch.export")
    was_disabled, logger.disabled = logger.disabled, True  # It would log a traceback before it raises.
    try:
        with path.expanduser().open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise ArgumentError(f"{path} is not a whole .pt2 file. Write one with torch.export.save.")
            file.seek(0)
            return torch.export.load(file)
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}.") from None
    except Error:
        raise
    except Exception as error:
        cause = escaped(str(error.__context__ or error).partition("\n")[0])
        raise ArgumentError(f"PyTorch cannot load {path} as a file of torch.export.save: {cause}") from None
    finally:
        logger.disabled = was_disabled


@contextmanager
def _reporting_export() -> Iterator[None]:
    try:
        yield
    # Tracing runs the user's code, which may raise anything.
    except Exception as error:
        remedy = f"Where it cannot be exported, {_USE_THE_BACK_END} still compiles its parts."
        raise DefinitionError(f"torch.export cannot trace the module: {error}\n{remedy}") from error


def user_inputs(program: ExportedProgram) -> dict[str, torch.Tensor]:
    """The fake tensors that a call takes. Export has fixed every other argument at its example's value."""
    names = set(program.graph_signature.user_inputs)
    inputs = {
        node.name: example(node) for node in program.graph.find_nodes(op="placeholder") if node.name in names
    }
    if numbers := [name for name, value in inputs.items() if isinstance(value, SYMBOLIC)]:
        raise DefinitionError(f"input {numbers[0]!r} is a dynamic number. Pass it as a tensor, or fix it.")
    return {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}


def import_program(program: ExportedProgram, name: str, sizes: Sizes, names: AxisNames = ()) -> Graph:
    with _reporting_export(), torch.no_grad():
        guards = guards_of(program)
        program, expansions = _expanded(program)
    _refuse_writes(program)
    inputs = user_inputs(program)
    lowering = Lowering(size_values(program, inputs, names, sizes))
    for guard in guards:
        _add_guard(guard, inputs, lowering)
    _add_placeholders(program, inputs, lowering)
    _add_calls(program.graph.nodes, expansions, lowering)
    outputs = _outputs(program, lowering)
    if not outputs:
        raise DefinitionError("the module returns no tensor.")
    return lowering.builder.finish(name, outputs)


def _expanded(program: ExportedProgram) -> tuple[ExportedProgram, dict[Node, Expansion]]:
    """The program with each write replaced by a new tensor, and the expansions of its nodes.

    Export traces the whole program again, so it decomposes to Core ATen only what could not be expanded,
    such as an operator that writes to views of its own result.
    """
    core = torch.export.default_decompositions()
    chosen: dict[OpOverload, Any] = {}
    while True:
        program = program.run_decompositions(dict(chosen))
        nodes = (each for each in program.graph.nodes if isinstance(each.target, OpOverload))
        expansions = {node: expand(node) for node in nodes if not is_arithmetic(node)}
        stuck = {node.target for node, each in expansions.items() if not each.is_lowered}
        if not (more := {each: core[each] for each in stuck - chosen.keys() if each in core}):
            return program, expansions
        chosen |= more


def _refuse_writes(program: ExportedProgram) -> None:
    specifications = program.graph_signature.output_specs
    if written := [str(each.target) for each in specifications if each.kind is not OutputKind.USER_OUTPUT]:
        raise DefinitionError(
            f"the module writes to {', '.join(written)}, and a model changes neither its inputs nor its "
            f"weights. If it is in training mode, call its eval(). Otherwise use {_USE_THE_BACK_END}."
        )


def _add_guard(guard: sympy.Basic, inputs: Mapping[str, torch.Tensor], lowering: Lowering) -> None:
    if (holds := lowering.sizes.condition(guard)) is True:
        return
    names = {
        formula_of(extent): sympy.Symbol(f"{name}.shape[{axis}]")
        for name, tensor in inputs.items()
        for axis, extent in enumerate(tensor.shape)
        if isinstance(extent, SYMBOLIC)
    }
    fault = f"the program was exported only for sizes with {guard.xreplace(names)}."
    if holds is False:
        raise ArgumentError(fault)
    condition = stage((), lambda _: cast(holds, DType.BOOL), "guard")
    lowering.builder.credit([condition], Origin(0, "guard", "guard"))
    lowering.builder.assertions[condition] = fault


def _add_placeholders(
    program: ExportedProgram, inputs: Mapping[str, torch.Tensor], lowering: Lowering
) -> None:
    # A buffer that is not persistent is among the constants.
    stored = {**program.state_dict, **program.constants}
    nodes = program.graph.find_nodes(op="placeholder")
    for node, specification in zip(nodes, program.graph_signature.input_specs, strict=True):
        try:
            if node.name in inputs:
                lowering.values[node] = lowering.input(node.name, inputs[node.name])
            elif specification.kind is not InputKind.USER_INPUT and node.users:
                target = str(specification.target)
                # The copy keeps the model as it is when the module is trained further.
                lowering.values[node] = lowering.builder.weight(
                    array_of(stored[target], target).copy(), target
                )
        except Error as error:
            raise DefinitionError(f"cannot import {specification.target or node.name}: {error}") from None


def _add_calls(nodes: Sequence[Node], expansions: Mapping[Node, Expansion], lowering: Lowering) -> None:
    calls = [each for each in nodes if each.op == "call_function" and not is_arithmetic(each)]
    for node in calls:
        if free_unbacked_symbols(example(node)):
            cause = f"it gives a shape or a number that depends on values. Use {_USE_THE_BACK_END}."
            raise blamed(DefinitionError(cause), node)
    missing = defaultdict(list)
    for node in calls:
        if not (is_item(node) or (node in expansions and expansions[node].is_lowered)):
            missing[str(node.target)].append(node.name)
    if missing:
        raise _unsupported(missing)
    for node in calls:
        try:
            lowering.add_item(node) if is_item(node) else lowering.add(node, expansions[node])
        except Error as error:
            raise blamed(error, node) from error.__cause__


def _unsupported(missing: Mapping[str, Sequence[str]]) -> DefinitionError:
    lines = ["these operators are not supported:"]
    for operator, names in missing.items():
        others = len(names) - _MOST_NODES_SHOWN
        shown = ", ".join(map(repr, names[:_MOST_NODES_SHOWN])) + f" and {others} more" * (others > 0)
        lines.append(f"  {operator}, in node {shown}")
    lines.append(f"{_USE_THE_BACK_END} leaves them to PyTorch, and compiles the rest.")
    return DefinitionError("\n".join(map(escaped, lines)))


def _outputs(program: ExportedProgram, lowering: Lowering) -> dict[str, Tensor]:
    """Each is named by its path in what the module returns, such as `logits` or `output_1`."""
    results = program.graph.output_node().args[0]
    paths = pytree.tree_flatten_with_path(
        pytree.tree_unflatten(range(len(results)), program.call_spec.out_spec)
    )[0]
    outputs, names = {}, Names()
    for (path, _), result in zip(paths, results, strict=True):
        keys = [str(getattr(each, "key", getattr(each, "name", getattr(each, "idx", each)))) for each in path]
        name = "_".join(["output", *keys] if not keys or keys[0].isdecimal() else keys)
        if isinstance(result, Node) and isinstance(example(result), torch.Tensor):
            outputs[names.claim(name)] = lowering.values[result]
        elif result is not None:
            outputs[names.claim(name)] = _number(
                example(result) if isinstance(result, Node) else result, name, lowering
            )
    return outputs


def _number(number: Any, name: str, lowering: Lowering) -> Tensor:
    """An output that is no tensor, such as a length, as one of shape ()."""
    dtype = next((dtype for kinds, dtype in _NUMBERS if isinstance(number, kinds)), None)
    if dtype is None:
        raise DefinitionError(f"output {name!r} is a {type(number).__name__}, which is not supported.")
    result = stage((), lambda _: cast(lowering.sizes.value(number), dtype), name)
    lowering.builder.credit([result], Origin(len(lowering.values), name, "number"))
    return result
