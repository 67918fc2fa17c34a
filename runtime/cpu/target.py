"""The options of a CPU's target, which are those of TVM's "llvm" kind."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ..errors import TargetError, suggest
from ..targets.architectures import parse_triple
from ..targets.host import host_target
from ..targets.spelling import feature_list, normalize
from ..targets.target import Target
from ..targets.tvm import ARCHITECTURES_OF_KEY, TVM_TAGS


def cpu_target(options: Mapping[str, Any]) -> Target:
    hint_options = {
        "num-cores": "cores",
        "l1-bytes": "l1_bytes",
        "l2-bytes": "l2_bytes",
        "l3-bytes": "l3_bytes",
    }
    # TVM's strings carry keys, device and model to choose its schedule templates. They set nothing here.
    known = [
        "mtriple",
        "mcpu",
        "mattr",
        "mabi",
        "mfloat-abi",
        "amx",
        *hint_options,
        "keys",
        "device",
        "model",
    ]
    for name in options:
        if name not in known:
            raise TargetError(f"{name!r} is not an option of an llvm target. {suggest(name, known)}")
    for name, only in (("mabi", "lp64d"), ("mfloat-abi", "hard")):
        if normalize(options.get(name, only)) != only:
            raise TargetError(f"-{name}={options[name]} is not supported; kernels use -{name}={only}.")
    hints: dict[str, Any] = {
        field: int(value) if str(value := options[name]).isdecimal() else value
        for name, field in hint_options.items()
        if name in options
    }
    if "amx" in options:
        if (amx := str(options["amx"]).lower()) not in ("0", "1", "false", "true"):
            raise TargetError(f"-amx must be 0 or 1, not {options['amx']!r}.")
        hints["matrix_tiles"] = amx in ("1", "true")
    features = tuple(feature_list(options.get("mattr", ())))
    cpu = str(options.get("mcpu", "")).lower()
    if "mtriple" not in options:
        _check_means_this_machine(options)
    if cpu == "native" or not (cpu or "mtriple" in options):
        host = host_target()
        if parse_triple(str(options.get("mtriple", host.triple))) != parse_triple(host.triple):
            raise TargetError(f"-mcpu=native means this machine, which is {host.triple}.")
        return dataclasses.replace(host, features=host.features + features, **hints) if options else host
    triple = str(options["mtriple"]) if "mtriple" in options else host_target().triple
    return Target(triple=triple, cpu=cpu or parse_triple(triple)[0].default_cpu, features=features, **hints)


def _check_means_this_machine(options: Mapping[str, Any]) -> None:
    """With no triple a target is of this machine's kind, which is wrong if it names some other hardware."""
    own = host_target().architecture
    device, model = (normalize(options.get(name, "")) for name in ("device", "model"))
    keys = [normalize(key) for key in feature_list(options.get("keys", ()))]
    board = next((tag for tag in (f"arm/{model}", f"riscv/{model}") if tag in TVM_TAGS), None)
    if device not in ("", "cpu") and own not in ARCHITECTURES_OF_KEY.get(device, ()):
        named = f"-device={options['device']}"
    elif any(own not in ARCHITECTURES_OF_KEY[key] for key in keys if key in ARCHITECTURES_OF_KEY):
        named = f"-keys={','.join(feature_list(options['keys']))}"
    elif board or (device == "arm-cpu" and model not in ("", "unknown") and "mcpu" not in options):
        named = f"-model={options['model']}"
    else:
        return
    raise TargetError(
        f"a target without a triple means this {own} machine, but {named} names other hardware. "
        "Add its triple, as in -mtriple=aarch64-linux-gnu, or use "
        + (f"the tag {board}." if board else "one of the tags that `kernelfarm targets` lists.")
    )
