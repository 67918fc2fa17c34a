"""`kernelfarm run`"""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..runtime.counters import Counters, encode
from ..runtime.errors import ArgumentError
from ..runtime.text import escaped
from . import options
from .lab_options import CredentialsFile, Tracker, require_tracker

if TYPE_CHECKING:
    from ..rpc import RemoteModule
    from ..runtime.module.arguments import Array
    from ..runtime.module.manifest import Parameter
    from ..runtime.module.module import Module
    from ..runtime.module.profile import ProfiledStep


def command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A module from `kernelfarm build`.")],
    inputs: Annotated[
        Path | None,
        typer.Option(metavar="IN.npz", help="The inputs, as .npz or .npy. By default, random ones."),
    ] = None,
    outputs: Annotated[
        Path | None, typer.Option(metavar="OUT.npz", help="Where to save the outputs.")
    ] = None,
    kernel: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which one, if the module has several.")
    ] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Time each step of a model too.")] = False,
    counters: Annotated[
        bool, typer.Option("--counters", help="Count cycles, instructions, misses and context switches too.")
    ] = False,
    threads: options.Threads = None,
    flush: options.Flush = False,
    tracker: Tracker = None,
    key: Annotated[str | None, typer.Option(help="Run on one of the lab's devices with this key.")] = None,
    credentials: CredentialsFile = None,
    as_json: options.AsJson = False,
) -> None:
    """Run a module and time it, here or on a lab's device."""
    from ..runtime.errors import suggest
    from ..runtime.module.arguments import check_inputs
    from ..runtime.module.module import load
    from ..runtime.module.sizes import read_sizes
    from ..tuner.units import count, duration, rate
    from .array_files import check_destination, read_inputs, write_arrays

    for source in filter(None, (file, inputs)):
        options.refuse_to_overwrite(source, outputs)
    module = load(file) if kernel is None else load(file)[kernel]
    if len(module.kernels) > 1:
        raise ArgumentError(
            f"choose a kernel with --kernel. {suggest('', (each.name for each in module.kernels))}"
        )
    [chosen] = module.kernels
    names = [each.name for each in chosen.outputs]
    if outputs:
        check_destination(outputs, names)
    if inputs:
        given = read_inputs(inputs, chosen.inputs)
        values = read_sizes(chosen, [given[each.name] for each in chosen.inputs])
    else:
        values = tuple(size.usual for size in chosen.sizes)
        given = {each.name: _random(each.at(values)) for each in chosen.inputs}
    arguments = {**given, **{size.name: value for size, value in zip(chosen.sizes, values, strict=True)}}
    chosen = chosen.at(values)
    check_inputs(chosen, (), given)  # Before a device is leased.
    with contextlib.ExitStack() as stack:
        runnable: Module | RemoteModule = module
        where = "this machine"
        if tracker or key or credentials:
            from ..rpc import connect

            require_tracker(tracker, credentials)
            device = stack.enter_context(
                stack.enter_context(connect(tracker, credentials=credentials)).lease(key)
            )
            runnable, where = device.load(module), device.name
        results = runnable(arguments, threads=threads)
        timing = runnable.time(arguments, threads=threads, flush=flush, counters=counters)
        steps = runnable.profile(arguments, threads=threads, counters=counters) if profile else None
    if outputs:
        write_arrays(outputs, dict(zip(names, results if len(names) > 1 else [results], strict=True)))
    mode = "emulated" if timing.emulated else "flushed" if flush else "warm"
    if as_json:
        result = {"seconds": timing.median, "spread": timing.spread, "samples": timing.samples, "mode": mode}
        profiled = {"profile": [_fields(step) for step in steps.steps]} if steps else {}
        print(
            json.dumps(
                {"kernel": chosen.name, "device": where, **result, **_counted(timing.counters), **profiled}
            )
        )
        return
    if steps:
        print(steps)
    speed = f", {rate(chosen, timing.median)}" if chosen.operations and not timing.emulated else ""
    notes = f"{mode}, {count(len(timing.samples), 'sample')}"
    print(
        f"{escaped(chosen.name)} on {where}: {duration(timing.median)} ± {timing.spread:.1%}{speed} ({notes})"
    )
    if counters and not steps:
        print(timing.counters)


def _fields(step: ProfiledStep) -> dict[str, object]:
    return {name: value for name, value in vars(step).items() if name != "counters"} | _counted(step.counters)


def _counted(counters: Counters | None) -> dict[str, object]:
    return {} if counters is None else {"counters": encode(counters)}


def _random(parameter: Parameter) -> Array:
    import numpy as np

    # Positive and near 1, so that roots, logarithms and quotients stay ordinary numbers.
    values = np.random.default_rng(list(parameter.name.encode())).uniform(0.5, 2.0, parameter.shape)
    return np.asarray(values).astype(parameter.dtype.numpy)
