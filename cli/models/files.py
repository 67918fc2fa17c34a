"""Loading MODEL.onnx or MODEL.pt2, with sizes and state from NAME=VALUE arguments or from --inputs."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

import typer

from ...compiler.language.linear import Extent
from ...compiler.language.sizes import is_sized, size
from ...frontends.model import Model
from ...frontends.onnx.reading import read_model
from ...frontends.onnx.sizes import MissingSizesError
from ...runtime.errors import ArgumentError, DefinitionError
from ...runtime.pytorch.tensors import require_pytorch
from ...runtime.text import escaped
from ..array_files import read_shapes

Sizes = Mapping[str, Extent | tuple[Extent, ...]]

_MOST_INPUTS_SHOWN = 4
_EXTENT = r"\d{1,18}(?:\.\.\d{1,18}(?:@\d{1,18})?)?"
_USAGE = (
    "write a size as NAME=128, a range as NAME=1..512, an input's shape as NAME=1,3,224,224, "
    "or state as INPUT=OUTPUT"
)


def load_onnx(path: Path, arguments: Sequence[str], inputs: Path | None) -> Model:
    sizes, words = _parse(arguments)
    state = _state(path, words) if words else {}
    try:
        try:
            return Model.from_onnx(path, sizes=sizes, state=state)
        except MissingSizesError:
            if inputs is None:
                raise
        return Model.from_onnx(path, sizes={**_shapes_in(inputs, path, sizes), **sizes}, state=state)
    except MissingSizesError as error:
        raise ArgumentError(_missing(path, arguments, sizes, error)) from None


def load_torch(path: Path, arguments: Sequence[str], inputs: Path | None) -> Model:
    require_pytorch("a .pt2 file")
    from ...frontends.pytorch.importer import import_program, read_program, user_inputs

    sizes, words = _parse(arguments)
    for name, text in words.items():
        raise _wrong(f"{_USAGE.partition(', or state')[0]}; not {f'{name}={text}'!r}.")
    program, name = read_program(path), escaped(path.stem)
    try:
        try:
            return Model._of(import_program(program, name, sizes))
        except MissingSizesError:
            if inputs is None:
                raise
        shapes = read_shapes(inputs, list(user_inputs(program)))
        return Model._of(import_program(program, name, {**shapes, **sizes}))
    except MissingSizesError as error:
        raise ArgumentError(_missing(path, arguments, sizes, error)) from None


def _declared(path: Path) -> tuple[dict[str, list[str]], list[str]]:
    """The names of each input's dimensions, and of the outputs. Old files list weights among their inputs."""
    graph = read_model(path).graph
    weights = {each.name for each in graph.initializer}
    inputs = {each.name: [dim.dim_param for dim in each.type.tensor_type.shape.dim] for each in graph.input}
    return {name: inputs[name] for name in inputs if name not in weights}, [
        each.name for each in graph.output
    ]


def _shapes_in(arrays: Path, path: Path, sizes: Sizes) -> Sizes:
    """The arrays' shapes, except in the dimensions that were given a range."""
    declared, ranges = _declared(path)[0], {name: each for name, each in sizes.items() if is_sized(each)}
    return {
        name: tuple(map(ranges.get, declared[name], shape)) if len(shape) == len(declared[name]) else shape
        for name, shape in read_shapes(arrays, list(declared)).items()
    }


def _parse(arguments: Sequence[str]) -> tuple[Sizes, dict[str, str]]:
    """The sizes; and the arguments whose values are no sizes."""
    texts: dict[str, str] = {}
    for argument in arguments:
        name, _, text = (part.strip() for part in argument.rpartition("="))
        if not (name and text):
            raise _wrong(f"{_USAGE}; not {argument!r}.")
        if name in texts:
            raise _wrong(f"{name!r} is given twice.")
        texts[name] = text
    sizes: dict[str, Extent | tuple[Extent, ...]] = {}
    for name, text in texts.items():
        if re.fullmatch(_EXTENT, text, re.ASCII):
            sizes[name] = _extent(text)
        elif re.fullmatch(rf"[(\[]?({_EXTENT} *[,x] *)*({_EXTENT})?[)\]]?", text, re.ASCII):
            sizes[name] = tuple(map(_extent, re.findall(_EXTENT, text)))
    numbers = {name: each for name, each in sizes.items() if not isinstance(each, tuple)}
    for name, text in texts.items():
        # A mask is as long as the cache and the new tokens together: total=past+length.
        if name not in sizes and numbers.keys() >= set(terms := [each.strip() for each in text.split("+")]):
            sizes[name] = sum(numbers[term] for term in terms)
    return sizes, {name: text for name, text in texts.items() if name not in sizes}


def _extent(text: str) -> Extent:
    first, *others = map(int, re.findall(r"\d+", text))
    try:
        return size(least=first, most=others[0], usual=others[-1]) if others else first
    except DefinitionError:
        raise _wrong(
            f"write a range as LEAST..MOST or LEAST..MOST@USUAL, with the usual size inside it; not {text!r}."
        ) from None


def _state(path: Path, patterns: Mapping[str, str]) -> dict[str, str]:
    """Inputs and the outputs that replace them. A `*` on both sides stands for the same text."""
    (inputs, outputs), state = _declared(path), dict[str, str]()
    for old, new in patterns.items():
        pattern = re.escape(old).replace(r"\*", "(.*)", 1)
        matches = filter(None, (re.fullmatch(pattern, name) for name in inputs))
        found = {each[0]: new.replace("*", "".join(each.groups()), 1) for each in matches}
        if set(outputs).isdisjoint(found.values()):
            raise _wrong(f"{_USAGE}; not {f'{old}={new}'!r}.")
        state |= found
    return state


def _missing(path: Path, arguments: Sequence[str], given: Sizes, error: MissingSizesError) -> str:
    lines, sizes = [f"{path} leaves these sizes open:"], {**given, **dict.fromkeys(error.dimensions, 1)}
    for name, inputs in error.dimensions.items():
        others = len(inputs) - _MOST_INPUTS_SHOWN
        shown = ", ".join(inputs[:_MOST_INPUTS_SHOWN]) + (f" and {others} more" if others > 0 else "")
        lines.append(f"  {name}, in input {shown}")
    for name, shape in error.shapes.items():
        lines.append(f"  the shape of input {name}")
        extents = (sizes.get(each, 1) if isinstance(each, str) else each or 1 for each in shape or [1])
        sizes[name] = tuple(each if isinstance(each, int) else 1 for each in extents)
    lines.append("Pass --inputs in.npz, or give them after the file, with your own numbers for the 1s:")
    added = (f"{name}={_spelt(each)}" for name, each in sizes.items() if name not in given)
    lines.append("  " + shlex.join([str(path), *arguments, *added]))
    return "\n".join(map(escaped, lines))


def _spelt(given: Extent | tuple[Extent, ...]) -> str:
    if not isinstance(given, tuple):
        return str(given)
    return ",".join(map(str, given)) + {0: "()", 1: ","}.get(len(given), "")


def _wrong(message: str) -> typer.BadParameter:
    return typer.BadParameter(message, param_hint="NAME=VALUE")
