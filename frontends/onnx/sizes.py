"""The shapes of a model's inputs, from the dimensions in its file and the `sizes` that the user gives."""

import ast
import functools
import numbers
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...compiler.language.linear import Extent, Linear, Variable
from ...compiler.language.sizes import Size, extent_of, is_sized, size, sizes_in, with_sizes
from ...runtime.errors import ArgumentError, DefinitionError, suggest
from ...runtime.text import escaped
from .symbolic.ratios import Ratio

#: A fixed extent, a name or a formula over names, or None for a dimension that has neither.
Dimension = int | str | None
#: The dimensions of each input, or None where the file does not even give the rank.
Declared = Mapping[str, Sequence[Dimension] | None]
Sizes = Mapping[str, Extent | Sequence[Extent]]

_LONGEST_FORMULA = 200
_MOST_INPUTS_SHOWN = 4
#: What formulas are made of. PyTorch's exporter prints them as SymPy does.
_FUNCTIONS: dict[object, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    "floor": Ratio.floor,
    "ceiling": Ratio.ceil,
    "max": lambda *ratios: functools.reduce(lambda a, b: a if (a - b).numerator >= 0 else b, ratios),
    "min": lambda *ratios: functools.reduce(lambda a, b: a if (a - b).numerator <= 0 else b, ratios),
}


class MissingSizesError(ArgumentError):
    """A model has dimensions that neither its file nor `sizes` fixes."""

    #: For each name that needs an integer, the inputs whose shapes depend on it.
    dimensions: Mapping[str, Sequence[str]]
    #: The inputs that need a whole shape, because a dimension has no name, with what the file says of each.
    shapes: Declared


def input_shapes(declared: Declared, sizes: Sizes) -> dict[str, tuple[Extent, ...]]:
    if not isinstance(sizes, Mapping):
        raise ArgumentError(
            f"sizes must map names to integers, to kf.size or to shapes, but is {sizes!r:.80}."
        )
    texts = {each for shape in declared.values() for each in shape or () if isinstance(each, str)}
    parts = {text: _names_in(text, texts | set(sizes)) for text in texts}
    values, shapes = _given(declared, _named(declared, sizes), texts.union(*parts.values()))
    missing: dict[str, dict[str, None]] = defaultdict(dict)
    unnamed = {}
    for name, dimensions in declared.items():
        if name in shapes:
            continue
        if dimensions is None or None in dimensions:
            unnamed[name] = dimensions
            continue
        unknown = [each for each in dimensions if isinstance(each, str) and each not in values]
        if lacking := [part for text in unknown for part in parts[text] if part not in values]:
            for part in lacking:
                missing[part][name] = None
        else:
            shapes[name] = tuple(_extent(each, values) for each in dimensions if each is not None)
    if missing or unnamed:
        raise _missing({name: list(inputs) for name, inputs in missing.items()}, unnamed, sizes)
    return shapes


def _named(declared: Declared, sizes: Sizes) -> Sizes:
    """The sizes, where each `kf.size` without a name has that of the first dimension that it stands for."""
    pairs = [
        pair
        for name, given in sizes.items()
        for pair in (
            zip(declared.get(name) or (), given, strict=False)
            if isinstance(given, tuple | list)
            else [(name, given)]
        )
    ]
    found = [(name, given) for name, given in pairs if isinstance(given, Size)]
    taken = {*declared, *(each.name for each in sizes_in(*(given.form for _, given in found)))}
    renamed: dict[Variable, Linear] = {}
    for name, given in found:
        own = sizes_in(given.form)[0]
        is_free = isinstance(name, str) and name.isprintable() and name not in taken
        if is_free and given.form == own.form and not own.is_named and own not in renamed:
            renamed[own] = size(str(name), least=given.least, most=given.most, usual=given.usual).form
            taken.add(str(name))

    def changed(given: Any) -> Any:
        if isinstance(given, tuple | list):
            return tuple(map(changed, given))
        return extent_of(with_sizes(given.form, renamed)) if isinstance(given, Size) else given

    return {name: changed(given) for name, given in sizes.items()}


def _given(
    declared: Declared, sizes: Sizes, names: set[str]
) -> tuple[dict[str, Extent], dict[str, tuple[Extent, ...]]]:
    """The value of each dimension, and the shape of each input, that `sizes` settles."""
    values, shapes = {}, {}
    for name, given in sizes.items():
        if name in declared and isinstance(given, tuple | list):
            shapes[name] = tuple(_checked(f"each extent of {name!r}", each) for each in given)
        elif name in names:
            values[name] = _checked(repr(name), given)
        elif name in declared:
            raise ArgumentError(f"in sizes, input {name!r} takes a whole shape, but is given {given!r:.80}.")
        else:
            hint = escaped(suggest(str(name), names | set(declared)))
            raise ArgumentError(f"sizes has {name!r}, which is no dimension or input of the model. {hint}")
    implied = defaultdict(set)
    for name, shape in shapes.items():
        if (dimensions := declared[name]) is None:
            continue
        wanted = [values.get(each, each) if isinstance(each, str) else each for each in dimensions]
        pairs = list(zip(wanted, shape, strict=False))
        if len(wanted) != len(shape) or any(
            isinstance(own, int | Size) and own != extent for own, extent in pairs
        ):
            raise ArgumentError(f"sizes gives input {name!r} the shape {shape}, but it must be {wanted}.")
        for own, extent in pairs:
            if isinstance(own, str):
                implied[own].add(extent)
    # Some files use one name for dimensions that differ, so shapes that disagree settle nothing.
    return values | {name: seen.pop() for name, seen in implied.items() if len(seen) == 1}, shapes


def _checked(what: str, given: Any) -> Extent:
    if isinstance(given, Size):
        return given
    if isinstance(given, bool) or not isinstance(given, numbers.Integral) or int(given) < 0:
        raise ArgumentError(
            f"in sizes, {what} must be an integer that is not negative, or a kf.size, but is {given!r:.80}."
        )
    return int(given)


def _names_in(text: str, known: set[str]) -> list[str]:
    """The names that a dimension follows from: those of its formula, or else its own."""
    names: list[str] = []

    def note(name: str) -> int:
        names.append(name)
        return 1

    try:
        tree = ast.parse(text if len(text) <= _LONGEST_FORMULA else "", mode="eval")
        _evaluate(tree.body, note, lambda *_: Ratio(1))
    except (SyntaxError, ValueError):
        return [text]
    # "batch-size" is a name, though it parses as a difference.
    has_number = any(isinstance(part, ast.Constant) for part in ast.walk(tree))
    return names if has_number or known.intersection(names) else [text]


def _evaluate(tree: ast.expr, value: Callable[[str], Extent], apply: Callable[..., Ratio]) -> Ratio:
    key: object
    match tree:
        case ast.Constant(value=int(number)):
            return Ratio(number)
        case ast.Name(id=name):
            return Ratio(value(name))
        case ast.BinOp():
            key, operands = type(tree.op), [tree.left, tree.right]
        case ast.UnaryOp():
            key, operands = type(tree.op), [tree.operand]
        case ast.Call(func=ast.Name(id=name), keywords=[]):
            key, operands = name.lower(), tree.args
        case _:
            key, operands = None, []
    if key not in _FUNCTIONS:
        raise ValueError("not a formula")
    return apply(_FUNCTIONS[key], [_evaluate(each, value, apply) for each in operands])


def _extent(dimension: int | str, values: Mapping[str, Extent]) -> Extent:
    if isinstance(dimension, int):
        return dimension
    if dimension in values:
        return values[dimension]
    tree = ast.parse(dimension, mode="eval").body
    try:
        extent = _evaluate(tree, values.__getitem__, lambda function, operands: function(*operands))
    except (ValueError, TypeError, DefinitionError):
        outcome = "has no value that is an extent"
    else:
        if extent.denominator == 1 and (is_sized(extent.numerator) or extent.numerator >= 0):
            return extent.numerator
        outcome = f"is {extent.numerator}" + f"/{extent.denominator}" * (extent.denominator > 1)
    raise ArgumentError(f"with these sizes, dimension {dimension!r} {outcome}. Give it its own size.")


def _missing(dimensions: Mapping[str, Sequence[str]], shapes: Declared, sizes: Sizes) -> MissingSizesError:
    lines = ["the model leaves these sizes open:"]
    for name, inputs in dimensions.items():
        others = len(inputs) - _MOST_INPUTS_SHOWN
        shown = ", ".join(inputs[:_MOST_INPUTS_SHOWN]) + (f" and {others} more" if others > 0 else "")
        lines.append(f"  {name}, in input {shown}")
    option: dict[str, Any] = {**sizes, **dict.fromkeys(dimensions, 1)}
    for name, shape in shapes.items():
        shown = "of any rank" if shape is None else f"[{', '.join(str(each or '?') for each in shape)}]"
        lines.append(f"  the shape of input {name}, {shown}")
        extents = (sizes.get(each, 1) if isinstance(each, str) else each or 1 for each in shape or [1])
        option[name] = tuple(extents)
    lines.append("Each is a number, or a kf.size(most=...) if it changes from call to call.")
    lines.append(f"Give them, with your own numbers for the 1s: sizes={option!r}")
    error = MissingSizesError("\n".join(map(escaped, lines)))
    error.dimensions, error.shapes = dimensions, shapes
    return error
