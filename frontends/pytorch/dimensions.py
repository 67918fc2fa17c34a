"""The dynamic dimensions of an exported program: their names, and the sizes that they become."""

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._guards import detect_fake_mode
from torch.export import Dim, ExportedProgram
from torch.export.dynamic_shapes import _combine_args, _tree_map_with_path
from torch.export.graph_signature import InputKind

from ...compiler import limits
from ...compiler.language.linear import Extent
from ...compiler.language.sizes import Size, capacity, size
from ...runtime.errors import ArgumentError
from ..onnx.sizes import Sizes, input_shapes
from .sizes import SizeValues, formula_of

#: A name for some axes of each tensor among the arguments, in the order of the program's inputs.
AxisNames = Sequence[Mapping[int, str]]


def axis_names(
    module: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> AxisNames:
    """The names of the `Dim`s, which an exported program forgets."""
    arguments: Any = _combine_args(module, args, kwargs)
    if isinstance(dynamic_shapes, tuple | list):
        arguments = type(dynamic_shapes)(arguments.values())
    names = []

    def note(path: object, value: object, dims: Any) -> None:
        if isinstance(value, torch.Tensor):
            axes = dims.items() if isinstance(dims, dict) else enumerate(dims or ())
            roots: dict[int, Any] = {
                axis: getattr(dim, "root", dim) for axis, dim in axes if isinstance(dim, Dim)
            }
            names.append({axis % value.dim(): root.__name__ for axis, root in roots.items()})

    if dynamic_shapes and isinstance(dynamic_shapes, dict | tuple | list):
        _tree_map_with_path(note, arguments, dynamic_shapes, tree_name="inputs")
    return names


def size_values(
    program: ExportedProgram, inputs: Mapping[str, torch.Tensor], names: AxisNames, sizes: Sizes
) -> SizeValues:
    """A dimension that `sizes` leaves out runs up to the maximum that it was exported with."""
    # PyTorch allows an input's extent only the form `a * symbol + b`.
    places: dict[sympy.Symbol, tuple[str, int]] = {}
    called: dict[sympy.Symbol, str] = {}
    for position, (name, tensor) in enumerate(inputs.items()):
        own = names[position] if len(names) == len(inputs) else {}
        for axis, formula in enumerate(map(formula_of, tensor.shape)):
            if len(formula.free_symbols) == 1 and (symbol := min(formula.free_symbols)) not in places:
                places[symbol], called[symbol] = (name, axis), own.get(axis, f"{name}_{axis}")
    renamed = {symbol: sympy.Symbol(name) for symbol, name in called.items()}
    declared = {
        name: [each if isinstance(each, int) else _text(each, renamed) for each in tensor.shape]
        for name, tensor in inputs.items()
    }
    defaults = {}
    for symbol, (name, axis) in places.items():
        is_given = any(each in sizes and symbol in _symbols(tensor) for each, tensor in inputs.items())
        if (most := _range(program, symbol)[1]) < limits.EXTENT and not is_given:
            extent: Any = inputs[name].shape[axis]
            usual = _solved(extent, symbol, extent.node.hint)
            least = _range(program, symbol)[0]
            defaults[called[symbol]] = size(called[symbol], least=least, most=most, usual=max(usual, 1))
    shapes = input_shapes(declared, {**defaults, **sizes})
    values = {}
    for symbol, (name, axis) in places.items():
        values[symbol] = value = _solved(inputs[name].shape[axis], symbol, shapes[name][axis])
        least, most = _range(program, symbol)
        lowest = value.least if isinstance(value, Size) else value
        if lowest < least or capacity(value) > most:
            given = value if isinstance(value, int) else f"from {lowest} to {capacity(value)}"
            allowed = f"at least {least}" if most == limits.EXTENT else f"from {least} to {most}"
            raise ArgumentError(f"{called[symbol]} is {given}, but was exported for {allowed}.")
    return SizeValues(values)


def guards_of(program: ExportedProgram) -> list[sympy.Basic]:
    """What tracing assumed of the sizes beyond their ranges, as when the module branched on one."""
    nodes = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    inputs = [node.meta.get("val") for node, each in nodes if each.kind is InputKind.USER_INPUT]
    mode = detect_fake_mode(inputs)
    if mode is None or mode.shape_env is None:
        return []
    if program._guards_code and not mode.shape_env.guards:
        # A file has them only as Python. Running that on symbolic inputs records them again.
        program.module()._guards_fn(*inputs)
    return [mode.shape_env.replace(each.expr) for each in mode.shape_env.guards]


def _range(program: ExportedProgram, symbol: sympy.Symbol) -> tuple[int, int]:
    """Tracing assumes that a size is at least 2, but PyTorch then allows 0 and 1."""
    bounds = program.range_constraints[symbol]
    return int(bounds.lower) if bounds.lower > 2 else 0, int(min(bounds.upper, limits.EXTENT))


def _symbols(tensor: torch.Tensor) -> set[sympy.Symbol]:
    return {symbol for extent in tensor.shape for symbol in formula_of(extent).free_symbols}


def _text(extent: torch.SymInt, renamed: Mapping[sympy.Symbol, sympy.Symbol]) -> int | str:
    formula = formula_of(extent)
    return int(formula) if formula.is_Integer else str(formula.xreplace(renamed))


def _solved(extent: Any, symbol: sympy.Symbol, value: Extent) -> Extent:
    """What the symbol is where the extent has this value."""
    formula = formula_of(extent)
    return (value - int(formula.subs(symbol, 0))) // int(formula.coeff(symbol))
