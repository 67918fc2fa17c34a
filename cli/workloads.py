"""Turning WORKLOAD and its NAME=VALUE arguments into a Workload or a Model."""

import ast
import importlib.machinery
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import typer

from ..compiler import Workload, limits, ops
from ..frontends.model import Model
from ..runtime.errors import DefinitionError, Error, suggest


def load_workload(
    name: str,
    arguments: Sequence[str],
    inputs: Path | None = None,
    *,
    strict: bool = False,
    precision: str | None = None,
) -> Workload | Model:
    """The shapes of the arrays in `inputs` give a model's file the sizes that the arguments leave open."""
    loaded = _load(name, arguments, inputs)
    if precision is not None:
        if not isinstance(loaded, Model):
            raise typer.BadParameter(
                "it is for a model. A workload has the dtypes of its definition.", param_hint="--precision"
            )
        loaded = loaded.with_precision(precision)
    return loaded.strict() if strict and isinstance(loaded, Model) else loaded


def _load(name: str, arguments: Sequence[str], inputs: Path | None) -> Workload | Model:
    if name.lower().endswith((".onnx", ".pt2")):
        from .models.files import load_onnx, load_torch

        load = load_torch if name.lower().endswith(".pt2") else load_onnx
        return load(Path(name).expanduser(), arguments, inputs)
    if name.lower().endswith(".kfm"):
        raise _wrong(f"{name} is a compiled module. Give what it was built from, or use `kernelfarm run`.")
    if _is_text_file(name.strip()):
        return _read(Path(name.strip()).expanduser(), arguments)
    # What the user's code prints must not mix with a command's result.
    with redirect_stdout(sys.stderr):
        function = _find(name.strip())
        values = _parse(name, function, arguments)
        with _blaming(name):
            workload = function(**values)
    if not isinstance(workload, Workload | Model):
        raise DefinitionError(
            f"{name} returned {workload!r:.80}. It must return a kf.Workload or a kf.Model."
        )
    return workload


def _is_text_file(name: str) -> bool:
    """An operator's name wins over a file of that name."""
    is_operator = name.lower().replace("-", "_") in ops.__all__
    with suppress(OSError, RuntimeError):  # Too long for a path, or the home of an unknown user.
        return not is_operator and Path(name).expanduser().is_file()
    return False


def _read(file: Path, arguments: Sequence[str]) -> Workload:
    from ..compiler.language.text.reading import read_text

    is_python = file.suffix.lower() == ".py"
    to_run = f"To run a function in it, name the function too, as in {file}:FUNCTION."
    if arguments:
        raise _wrong(f"a workload in the text form takes no arguments. {to_run * is_python}".strip())
    with file.open("rb") as stream:
        content = stream.read(limits.TEXT_BYTES + 1)
    try:
        return read_text(content, str(file))
    except DefinitionError as error:
        if is_python and not re.search(rb"^\w+ *= *kf\.Workload\(", content, re.MULTILINE):
            raise _wrong(f"{file} is not a workload in the text form. {to_run}") from error
        raise


def _find(name: str) -> Callable[..., object]:
    file, colon, function = name.rpartition(":")
    if not colon:
        if name.lower().endswith(".py"):
            raise _wrong(f"there is no file {name}.")
        if (operator := name.lower().replace("-", "_")) not in ops.__all__:
            raise _wrong(
                f"there is no workload {name!r}. {suggest(operator, ops.__all__)} "
                "Or give MODEL.onnx, MODEL.pt2, FILE.py:FUNCTION, or a file in the text form."
            )
        return getattr(ops, operator)  # type: ignore[no-any-return]
    module = _import(Path(file).expanduser())
    if not callable(found := getattr(module, function, None)):
        own = [
            key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
        ]
        raise _wrong(f"{file} has no function {function!r}. {suggest(function, own)}")
    return found  # type: ignore[no-any-return]


def _import(file: Path) -> ModuleType:
    """Import a file under its own name where that is free, so that builder processes can import it too."""
    if not file.is_file():
        raise _wrong(f"there is no file {file}.")
    file = file.absolute()
    sys.path.append(str(file.parent))
    is_free = file.stem not in sys.modules and "." not in file.stem
    found = importlib.util.find_spec(file.stem) if is_free else None
    name = file.stem if found and found.origin == str(file) else "__workload__"
    loader = importlib.machinery.SourceFileLoader(name, str(file))
    specification = importlib.util.spec_from_file_location(name, file, loader=loader)
    if not specification or file.suffix.lower() != ".py":
        raise _wrong(f"{file} is not a Python file: its name must end in .py.")
    module = sys.modules[name] = importlib.util.module_from_spec(specification)
    with _blaming(str(file)):
        loader.exec_module(module)
    return module


def _parse(name: str, function: Callable[..., object], arguments: Sequence[str]) -> dict[str, Any]:
    signature = inspect.signature(function)
    parameters = signature.parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    values: dict[str, Any] = {}
    for argument in arguments:
        key, equals, text = (part.strip() for part in argument.partition("="))
        if not (key and equals and text):
            raise _wrong(f"write an argument as NAME=VALUE, with no spaces, not {argument!r}.")
        if key not in parameters and not takes_any:
            alike = [known for known in parameters if known.lower() == key.lower()]
            if len(alike) != 1:
                raise _wrong(f"{name} has no argument {key!r}. {suggest(key, parameters)}")
            [key] = alike
        if key in values:
            raise _wrong(f"{key} is given twice.")
        values[key] = _value(text)
    try:
        signature.bind(**values)
    except TypeError as error:
        raise _wrong(f"{name} is {error}.") from None
    return values


def _value(text: str) -> object:
    """A Python literal such as 3, 0.5, true or 3,3; anything else is text."""
    if text.lower() in ("true", "false", "none"):
        text = text.capitalize()
    try:
        return int(text) if text.isdecimal() else ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return text


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    """Report an exception in the user's code by its own line, without our frames."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if Path(frame.filename).name in name]
        place = f"\n  {own[-1].filename}:{own[-1].lineno}   {own[-1].line}" if own else ""
        raise DefinitionError(f"{name} raised {type(error).__name__}: {error}{place}") from None


def _wrong(message: str) -> typer.BadParameter:
    return typer.BadParameter(message, param_hint="WORKLOAD")
