"""`kernelfarm run`"""

from __future__ import annotations

import contextlib
import io
import json
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..runtime.errors import ArgumentError
from . import options
from .lab_options import CredentialsFile, Tracker, require_tracker

if TYPE_CHECKING:
    from ..rpc import RemoteModule
    from ..runtime.module.arguments import Array
    from ..runtime.module.manifest import Kernel, Parameter
    from ..runtime.module.module import Module


def command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A module from `kernelfarm build`.")],
    inputs: Annotated[
        Path | None,
        typer.Option(metavar="IN.npz", help="Arrays under the inputs' names. By default, random ones."),
    ] = None,
    outputs: Annotated[
        Path | None, typer.Option(metavar="OUT.npz", help="Where to save the outputs.")
    ] = None,
    kernel: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which one, if the module has several.")
    ] = None,
    threads: options.Threads = None,
    flush: options.Flush = False,
    tracker: Tracker = None,
    key: Annotated[str | None, typer.Option(help="Run on one of the lab's devices with this key.")] = None,
    credentials: CredentialsFile = None,
    as_json: options.AsJson = False,
) -> None:
    """Run a module and time it, here or on a lab's device."""
    from ..runtime.errors import suggest
    from ..runtime.module.module import load
    from ..tuner.units import count, duration, rate

    for source in filter(None, (file, inputs)):
        options.refuse_to_overwrite(source, outputs)
    module = load(file) if kernel is None else load(file)[kernel]
    if len(module.kernels) > 1:
        raise ArgumentError(
            f"choose a kernel with --kernel. {suggest('', (each.name for each in module.kernels))}"
        )
    [chosen] = module.kernels
    arrays = _read(inputs.expanduser(), chosen) if inputs else [_random(each) for each in chosen.inputs]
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
        results = runnable(*arrays, threads=threads)
        timing = runnable.time(*arrays, threads=threads, flush=flush)
    if outputs:
        _write(outputs, chosen, results if isinstance(results, tuple) else (results,))
    mode = "emulated" if timing.emulated else "flushed" if flush else "warm"
    if as_json:
        result = {"seconds": timing.median, "spread": timing.spread, "samples": timing.samples, "mode": mode}
        print(json.dumps({"kernel": chosen.name, "device": where, **result}))
        return
    speed = f", {rate(chosen, timing.median)}" if chosen.operations and not timing.emulated else ""
    notes = f"{mode}, {count(len(timing.samples), 'sample')}"
    print(f"{chosen.name} on {where}: {duration(timing.median)} ± {timing.spread:.1%}{speed} ({notes})")


def _random(parameter: Parameter) -> Array:
    import numpy as np

    # Positive and near 1, so that roots, logarithms and quotients stay ordinary numbers.
    values = np.random.default_rng(list(parameter.name.encode())).uniform(0.5, 2.0, parameter.shape)
    return np.asarray(values).astype(parameter.dtype.numpy)


def _read(path: Path, kernel: Kernel) -> list[Array]:
    import numpy as np

    from ..runtime.module.arguments import check_inputs

    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            named = dict(archive)
    except (zipfile.BadZipFile, ValueError, EOFError) as error:
        raise ArgumentError(
            f"cannot read {path} as an .npz file, as numpy.savez writes them: {error}"
        ) from None
    # numpy.savez gives these names to arrays that are passed by position.
    positional = [named.pop(f"arr_{place}") for place in range(len(named)) if f"arr_{place}" in named]
    halves = {each.name: each.dtype.numpy for each in kernel.inputs if each.dtype == "bfloat16"}
    # The format has no name for bfloat16, and brings it back as two raw bytes.
    named = {
        name: array.view(halves[name]) if name in halves and array.dtype == "V2" else array
        for name, array in named.items()
    }
    return check_inputs(kernel, positional, named)


def _write(path: Path, kernel: Kernel, results: tuple[Array, ...]) -> None:
    import numpy as np

    from ..runtime.files import write_atomically

    content = io.BytesIO()
    # Not numpy.savez, whose own keywords an output's name could collide with.
    with zipfile.ZipFile(content, "w") as archive:
        for parameter, array in zip(kernel.outputs, results, strict=True):
            with archive.open(f"{parameter.name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
    write_atomically(path, content.getvalue())
