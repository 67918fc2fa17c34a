"""Print what this kernelfarm offers as JSON: its names, commands, wire protocol and structural hashes.

Given the file of an earlier description, it looks for that one's modules and operators.
"""

import dataclasses
import dis
import enum
import importlib
import inspect
import json
import pkgutil
import re
import sys
import typing
from pathlib import Path

import kernelfarm as kf
import typer
from catalogue import CALLS, workload_of
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from kernelfarm.cli.main import COMMANDS
from kernelfarm.proto import session_pb2, tracker_pb2

# Programs call what these export, or are handed it. Of the other subpackages' names, only the import is kept.
CALLED = {
    "kernelfarm",
    *(f"kernelfarm.{name}" for name in ("ops", "experimental", "rpc", "devices", "tracker")),
}
PROTOCOLS = {"__call__", "__getitem__", "__iter__", "__len__", "__enter__", "__exit__", "__fspath__"}


def exporting_modules():
    root = Path(kf.__file__).parent
    packages = [".".join(path.parent.relative_to(root.parent).parts) for path in root.rglob("__init__.py")]
    return sorted(
        name for name in CALLED | set(packages) if hasattr(importlib.import_module(name), "__all__")
    )


def exports(modules):
    """For each module, the names that `import *` gives. A module that does not import has none."""
    found = {}
    for name in modules:
        try:
            module = importlib.import_module(name)
        except ImportError:
            continue
        found[name] = {each: getattr(module, each) for each in module.__all__ if hasattr(module, each)}
    return found


def names(modules):
    exported = {
        f"{module}.{name}": value for module, own in exports(modules).items() for name, value in own.items()
    }
    classes = {name: value for name, value in exported.items() if isinstance(value, type)}
    described = {}
    for name, value in exported.items():
        if name.rpartition(".")[0] not in CALLED:
            described[name] = {}
            continue
        described[name] = {"parameters": parameters(value)}
        if isinstance(value, type):
            described[name]["bases"] = [other for other, base in classes.items() if base in value.__mro__]
            described |= {f"{name}.{member}": each for member, each in members(value).items()}
    return described


def members(kind):
    if issubclass(kind, enum.Enum):
        return {name: {"value": repr(member.value)} for name, member in kind.__members__.items()}
    found = {}
    for owner in reversed([each for each in kind.__mro__ if each.__module__.startswith("kernelfarm")]):
        # What the constructor assigns to `self` appears in no class's dictionary.
        if inspect.isfunction(constructor := vars(owner).get("__init__")):
            steps = dis.get_instructions(constructor)
            found |= {step.argval: {} for step in steps if step.opname == "STORE_ATTR"}
        if dataclasses.is_dataclass(owner):
            found |= {field.name: {} for field in dataclasses.fields(owner)}
        found |= {name: {"parameters": parameters(getattr(kind, name, None))} for name in vars(owner)}
    return {name: each for name, each in found.items() if not name.startswith("_") or name in PROTOCOLS}


def parameters(function):
    """A list of [name, kind, default], or None for what is not called. A typed **options is spelled out."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return None
    listed = []
    for each in signature.parameters.values():
        if each.kind is each.VAR_KEYWORD and "Unpack[" in str(each.annotation):
            [options] = typing.get_args(eval(str(each.annotation), inspect.unwrap(function).__globals__))
            listed += [[name, "KEYWORD_ONLY", "..."] for name in sorted(options.__optional_keys__)]
        else:
            listed.append(
                [each.name, each.kind.name, None if each.default is each.empty else shown(each.default)]
            )
    return listed


def shown(default):
    """A default that can be compared between processes, or "..." for any other."""
    default = default.value if isinstance(default, enum.Enum) else default
    if isinstance(default, str) and re.fullmatch(r"kernelfarm[\w.]+:\w+", default):
        return pkgutil.resolve_name(default).__name__  # The name of a class, which is free to move.
    plain = default is None or isinstance(default, int | float | str | tuple | Path)
    return repr(default) if plain else "..."


def commands():
    described = {}
    for name in COMMANDS:
        module = COMMANDS[name] if isinstance(COMMANDS, dict) else name
        function, app = (
            importlib.import_module(f"kernelfarm.cli.{module}").command,
            typer.Typer(add_completion=False),
        )
        app.command()(function)
        types, arguments = typing.get_type_hints(function), 0
        described[name] = own = {}
        for each in typer.main.get_command(app).params:
            is_option, kind = each.param_type_name == "option", types[each.name]
            arguments += not is_option
            for spelling in each.opts + each.secondary_opts if is_option else [f"argument {arguments}"]:
                own[spelling] = {
                    "required": each.required,
                    "default": shown(each.default),
                    "takes a value": not (is_option and each.is_flag),
                    "repeats": bool(each.multiple or each.nargs < 0),
                    "choices": [member.value for member in kind] if isinstance(kind, enum.EnumType) else None,
                }
    return described


def protocol():
    """Each method, message, field and enum value, with what the wire depends on."""
    described = {}

    def add(scope, messages, enums):
        for kind in enums:
            described.update({f"{scope}.{kind.name}.{value.name}": value.number for value in kind.value})
        for message in messages:
            name = f"{scope}.{message.name}"
            described[name] = "message"
            for field in message.field:
                group = message.oneof_decl[field.oneof_index].name if field.HasField("oneof_index") else None
                described[f"{name}.{field.name}"] = [
                    field.number,
                    field.type,
                    field.type_name,
                    field.label,
                    group,
                ]
            add(name, message.nested_type, message.enum_type)

    for stubs in (session_pb2, tracker_pb2):
        file = FileDescriptorProto.FromString(stubs.DESCRIPTOR.serialized_pb)
        add(file.package, file.message_type, file.enum_type)
        for service in file.service:
            for each in service.method:
                shape = [each.input_type, each.client_streaming, each.output_type, each.server_streaming]
                described[f"{file.package}.{service.name}/{each.name}"] = shape
    return described


def hashes(calls):
    workloads = {call: workload_of(call) for call in calls}
    return {call: [workload.structural_hash, workload.family_hash] for call, workload in workloads.items()}


if __name__ == "__main__":
    earlier = json.loads(Path(sys.argv[1]).read_text()) if sys.argv[1:] else None
    description = {
        "modules": (modules := earlier["modules"] if earlier else exporting_modules()),
        "names": names(modules),
        "commands": commands(),
        "protocol": protocol(),
        "hashes": hashes(earlier["hashes"] if earlier else CALLS + [f"{name}()" for name in kf.ops.__all__]),
    }
    print(json.dumps(description))
