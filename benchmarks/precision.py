"""How far each reduced precision moves a model's first output on this CPU, and what it saves.

    python benchmarks/make_models.py FOLDER
    python benchmarks/precision.py FOLDER resnet18 minilm

Nothing is tuned. The precisions are timed in turns, on one thread. Prints a Markdown table.
"""

import argparse
import functools
import tempfile
from pathlib import Path

import kernelfarm as kf
import numpy as np

PRECISIONS = ("float32", "float16", "bfloat16")


def measure(path: Path, rounds: int) -> None:
    inputs = dict(np.load(path.with_suffix(".npz")))
    model = kf.Model.from_onnx(path, sizes={name: array.shape for name, array in inputs.items()})
    arrays = [inputs[each.name] for each in model.inputs]
    expected = model._graph.evaluate(arrays)[0].astype(np.float64)
    modules = {each: kf.compile(model.with_precision(each), threads=1) for each in PRECISIONS}
    timers = [functools.partial(module.time, *arrays, seconds=0.1) for module in modules.values()]
    times = np.median([[timer().median for timer in timers] for _ in range(rounds)], axis=0)
    for (precision, module), seconds in zip(modules.items(), times, strict=True):
        outputs = module(*arrays)
        errors = (outputs[0] if isinstance(outputs, tuple) else outputs) - expected
        with tempfile.TemporaryDirectory() as folder:
            module.save(file := Path(folder, "model.kfm"))
            megabytes = file.stat().st_size / 1e6
        largest, usual = (
            np.abs(errors).max() / np.abs(expected).max(),
            np.linalg.norm(errors) / np.linalg.norm(expected),
        )
        figures = f"{largest:.1e} | {usual:.1e} | {megabytes:.0f} | {seconds * 1e3:.1f}"
        print(f"| {path.stem} | {precision} | {figures} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    print("| model | precision | largest error | root mean square error | module, MB | ms |")
    print("|---|---|--:|--:|--:|--:|")
    for name in arguments.names:
        measure(arguments.folder / f"{name}.onnx", arguments.rounds)


if __name__ == "__main__":
    main()
