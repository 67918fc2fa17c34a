"""Tensors as JSON values, without their names.

A stage's expression is a flat list of nodes that refer to earlier ones by position, with equal nodes merged.
Depth therefore costs no nesting, and sharing a Python object or writing it out twice gives the same list.
"""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...runtime.dtypes import DType
from .expression import Constant, Expression, Index, Load, NonNegative, Operation, nodes
from .functions import reinterpret
from .linear import Division, Extent, Linear, SizeProduct, SizeVariable, Variable
from .lookups import Lookup
from .operations import OPERATIONS, index, operate, select
from .ordered.nodes import LAST, NODES, SORT, ordered_node
from .promotion import cast, constant
from .reductions import COMBINERS, Reduction
from .sizes import Size, extent_form, extent_of, size
from .tables import literals_of
from .tensor import Tensor, checked_name, checked_shape, define, placeholder


def encode(
    tensors: Sequence[Tensor], outputs: Sequence[Tensor], updates: Mapping[Tensor, Tensor] = {}
) -> dict[str, Any]:
    positions = {tensor: position for position, tensor in enumerate(tensors)}
    # In a form, an axis is its position in the stage. Sizes count down from -1.
    sizes = dict.fromkeys(each for tensor in tensors for each in tensor.sizes)
    numbers: dict[Variable, int] = {each: -1 - position for position, each in enumerate(sizes)}
    content: dict[str, Any] = {
        "tensors": [_encode_tensor(tensor, positions, numbers) for tensor in tensors],
        "outputs": [positions[tensor] for tensor in outputs],
    }
    # These are left out when empty, which keeps the hashes from before they existed.
    if sizes:
        content["sizes"] = [{"least": each.low, "most": each.high, "usual": each.usual} for each in sizes]
    if updates:
        content["updates"] = sorted([positions[new], positions[old]] for new, old in updates.items())
    return content


def _encode_extent(extent: Extent, sizes: dict[Variable, int]) -> Any:
    return _encode_form(extent.form, sizes) if isinstance(extent, Size) else extent


def _encode_tensor(tensor: Tensor, tensors: dict[Tensor, int], sizes: dict[Variable, int]) -> dict[str, Any]:
    shape = [_encode_extent(extent, sizes) for extent in tensor.shape]
    if tensor.body is None:
        return {"shape": shape, "dtype": tensor.dtype, "constant": tensor.constant}
    axes = {axis: position for position, axis in enumerate(tensor.axes + tensor.reduce_axes)} | sizes
    content: dict[str, Any] = {"shape": shape, "body": _encode_expression(tensor.body, axes, tensors)}
    if reduction := tensor.reduction:
        content["reduction"] = {
            "kind": reduction.kind,
            "extents": [_encode_extent(axis.extent, sizes) for axis in reduction.axes],
            "init": None if reduction.init is None else _encode_expression(reduction.init, axes, tensors),
        }
    return content


def _encode_expression(root: Expression, axes: dict[Variable, int], tensors: dict[Tensor, int]) -> list[Any]:
    rows: dict[str, int] = {}
    positions: dict[int, int] = {}
    for node in nodes(root):
        operands = [positions[id(operand)] for operand in node.operands]
        row: list[Any]
        match node:
            case Constant():
                # As text, because JSON has no NaN or infinity and many readers round long integers.
                row = ["constant", node.dtype, repr(node.value if node.dtype.is_float else int(node.value))]
            case Index():
                row = ["index", node.dtype, _encode_form(node.form, axes)]
            case NonNegative():
                row = ["holds", node.dtype, _encode_form(node.form, axes)]
            case Load():
                row = ["load", node.dtype, tensors[node.tensor], *operands]
            case Lookup():
                values = [repr(each if node.dtype.is_float else int(each)) for each in node.literals.values]
                row = ["lookup", node.dtype, node.literals.shape, " ".join(values), *operands]
            case Operation():
                row = [node.name, node.dtype, *operands]
        positions[id(node)] = rows.setdefault(json.dumps(row), len(rows))
    return [json.loads(row) for row in rows]


def _encode_form(form: Linear, axes: dict[Variable, int]) -> list[Any]:
    terms = [
        [coefficient, _encode_form(atom.dividend, axes), "%" if atom.remainder else "//", atom.divisor]
        if isinstance(atom, Division)
        else [coefficient, "*", sorted((_encode_form(each, axes) for each in atom.factors), key=json.dumps)]
        if isinstance(atom, SizeProduct)
        else [coefficient, axes[atom]]
        for atom, coefficient in form.terms.items()
    ]
    return [form.constant, *sorted(terms, key=lambda term: json.dumps(term[1:]))]


def decode(content: dict[str, Any]) -> tuple[list[Tensor], list[Tensor], dict[Tensor, Tensor]]:
    """The inputs, outputs and updates. Content of the wrong shape raises one of Python's own errors."""
    named = zip(content.get("size_names", []), content.get("sizes", []), strict=True)
    sizes: dict[int, Variable] = {
        -1 - position: _variable_of(size(name, **bounds)) for position, (name, bounds) in enumerate(named)
    }
    tensors: list[Tensor] = []
    for entry, (name, *axis_names) in zip(content["tensors"], content["names"], strict=True):
        if "body" in entry:
            tensors.append(_decode_stage(entry, checked_name(name, "compute"), axis_names, tensors, sizes))
        else:
            tensors.append(
                placeholder(
                    _decode_shape(entry["shape"], name, sizes),
                    entry["dtype"],
                    name,
                    constant=entry["constant"],
                )
            )
    inputs = [tensor for tensor in tensors if tensor.body is None]
    updates = {_at(tensors, new): _at(tensors, old) for new, old in content.get("updates", [])}
    return inputs, [_at(tensors, position) for position in content["outputs"]], updates


def _variable_of(declared: Size) -> SizeVariable:
    return SizeVariable.of(declared.name, declared.least, declared.most, declared.usual)


def _decode_shape(saved: list[Any], name: str, sizes: dict[int, Variable]) -> tuple[Extent, ...]:
    return checked_shape(
        [extent_of(_decode_form(each, sizes)) if isinstance(each, list) else each for each in saved], name
    )


def _decode_stage(
    entry: dict[str, Any], name: str, axis_names: list[str], tensors: list[Tensor], sizes: dict[int, Variable]
) -> Tensor:
    shape, saved = _decode_shape(entry["shape"], name, sizes), entry.get("reduction")
    extents = shape + (_decode_shape(saved["extents"], name, sizes) if saved else ())
    axes = tuple(
        Variable(checked_name(text, "i"), extent) for text, extent in zip(axis_names, extents, strict=True)
    )
    scope = dict(enumerate(axes)) | sizes
    body = _decode_expression(entry["body"], scope, tensors)
    if not saved:
        return define(name, axes, body)
    init = (
        None if saved["init"] is None else cast(_decode_expression(saved["init"], scope, tensors), body.dtype)
    )
    if saved["kind"] not in (LAST, SORT):
        _check_kind(saved["kind"], body.dtype)
    return define(name, axes[: len(shape)], body, Reduction(saved["kind"], axes[len(shape) :], init))


def _check_kind(kind: str, dtype: DType) -> None:
    if kind not in COMBINERS:
        raise ValueError(f"{kind!r:.40} is not a kind of reduction")
    if dtype not in OPERATIONS[COMBINERS[kind]].accepts or (
        kind in ("all", "any") and dtype is not DType.BOOL
    ):
        raise ValueError(f"{kind} cannot reduce {dtype}")


def _decode_expression(rows: list[Any], axes: Mapping[int, Variable], tensors: list[Tensor]) -> Expression:
    built: list[Expression] = []
    for kind, dtype_name, *rest in rows:
        dtype = DType(dtype_name)
        node: Expression
        if kind == "constant":
            node = constant(float(*rest) if dtype.is_float else int(*rest), dtype)
        elif kind in ("index", "holds"):
            node = index(_decode_form(rest[0], axes))
            node = NonNegative(node.form) if kind == "holds" else node
        elif kind == "load":
            node = _at(tensors, rest[0])[tuple(_at(built, position) for position in rest[1:])]
        elif kind == "lookup":
            node = _decode_lookup(rest[0], rest[1], [_at(built, position) for position in rest[2:]], dtype)
        else:
            node = _decode_operation(kind, [_at(built, position) for position in rest], dtype)
        if node.dtype is not dtype:
            raise ValueError(f"{node} is {node.dtype}, not {dtype}")
        built.append(node)
    return built[-1]


def _decode_lookup(shape: list[int], text: str, indices: list[Expression], dtype: DType) -> Expression:
    values = np.array([float(each) if dtype.is_float else int(each) for each in str.split(text)], object)
    literals = literals_of(values.reshape(checked_shape(shape, "a table")), dtype, "table")
    checked = placeholder(literals.shape, dtype, literals.name)[tuple(indices)]
    return Lookup.of(literals, checked.operands)


def _decode_operation(name: str, operands: list[Expression], dtype: DType) -> Expression:
    if name in ("cast", "reinterpret"):
        (operand,) = operands
        return cast(operand, dtype) if name == "cast" else reinterpret(operand, dtype)
    if name == "select":
        return select(*operands)
    if name in NODES:
        return ordered_node(name, operands)
    if name not in OPERATIONS:
        raise ValueError(f"{name!r:.40} is not an operation")
    if len(operands) != OPERATIONS[name].arity:
        raise ValueError(f"{name} has {len(operands)} operands")
    return operate(name, *operands)


def _decode_form(saved: list[Any], axes: Mapping[int, Variable]) -> Linear:
    parts = []
    for coefficient, *atom in saved[1:]:
        match atom:
            case [int(position)]:
                if position not in axes:
                    raise IndexError(f"position {position}")
                form = axes[position].form
            case ["*", list(factors)]:
                sizes = {position: each for position, each in axes.items() if position < 0}
                form = extent_form(math.prod(extent_of(_decode_form(each, sizes)) for each in factors))
            case [list(dividend), "//" | "%" as sign, int(divisor)] if divisor > 0:
                inner = index(_decode_form(dividend, axes)).form
                form = inner // divisor if sign == "//" else inner % divisor
            case _:
                raise ValueError(f"{atom!r:.40} is not part of an index")
        parts.append((form, int(coefficient)))
    return Linear.combine(parts, int(saved[0]))


def _at(items: Sequence[Any], position: int) -> Any:
    if position < 0:
        raise IndexError(f"position {position}")
    return items[position]
