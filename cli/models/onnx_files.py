"""Loading MODEL.onnx, with its sizes from NAME=VALUE arguments or from the arrays of --inputs."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

import typer

from ...frontends.model import Model
from ...frontends.onnx.reading import read_model
from ...frontends.onnx.sizes import MissingSizesError
from ...runtime.errors import ArgumentError
from ...runtime.text import escaped
from ..array_files import read_shapes

Sizes = Mapping[str, int | tuple[int, ...]]

_MOST_INPUTS_SHOWN = 4


def load_onnx(path: Path, arguments: Sequence[str], inputs: Path | None) -> Model:
    sizes = _parse(arguments)
    try:
        try:
            return Model.from_onnx(path, sizes=sizes)
        except MissingSizesError:
            if inputs is None:
                raise
        return Model.from_onnx(path, sizes={**read_shapes(inputs, _input_names(path)), **sizes})
    except MissingSizesError as error:
        raise ArgumentError(_missing(path, sizes, error)) from None


def _input_names(path: Path) -> list[str]:
    """Old files list their weights among their inputs."""
    graph = read_model(path).graph
    weights = {each.name for each in graph.initializer}
    return [each.name for each in graph.input if each.name not in weights]


def _parse(arguments: Sequence[str]) -> Sizes:
    sizes: dict[str, int | tuple[int, ...]] = {}
    for argument in arguments:
        name, _, text = (part.strip() for part in argument.rpartition("="))
        if name and ".." in text:
            raise _wrong(
                f"a range of sizes, as in {argument!r}, is not supported: a model is compiled for fixed "
                "sizes. Give one number, and pad the inputs to it."
            )
        if not (
            name and re.fullmatch(r"[(\[]?(\d{1,18} *[,x] *)*(\d{1,18})?[)\]]?", text, re.ASCII) and text
        ):
            raise _wrong(
                f"write a size as NAME=128, or an input's shape as NAME=1,3,224,224; not {argument!r}."
            )
        if name in sizes:
            raise _wrong(f"{name!r} is given twice.")
        sizes[name] = int(text) if text.isdecimal() else tuple(map(int, re.findall(r"\d+", text)))
    return sizes


def _missing(path: Path, given: Sizes, error: MissingSizesError) -> str:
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
    lines.append("  " + shlex.join([str(path), *(f"{name}={_spelt(size)}" for name, size in sizes.items())]))
    return "\n".join(map(escaped, lines))


def _spelt(size: int | tuple[int, ...]) -> str:
    if isinstance(size, int):
        return str(size)
    return ",".join(map(str, size)) + {0: "()", 1: ","}.get(len(size), "")


def _wrong(message: str) -> typer.BadParameter:
    return typer.BadParameter(message, param_hint="NAME=VALUE")
