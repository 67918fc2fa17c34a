"""Race models with run-time sizes against onnxruntime, and against modules that were built for one size.

    python benchmarks/make_models.py FOLDER minilm
    python benchmarks/sizes.py encoder FOLDER/minilm.onnx [--threads 1 2] [--tune SECONDS]

    python examples/export_decoder.py smollm2.onnx
    python benchmarks/sizes.py decoder smollm2.onnx [--threads 1 2] [--tune SECONDS]

Each prints a Markdown table, and stops if our results differ from onnxruntime's. Run it on an idle machine.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib
import itertools
import os
import runpy
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import kernelfarm as kf
import model_runners
import numpy as np
import onnxruntime
from interleaving import normalised_medians, wait_for_idle_threads

LENGTHS, BATCHES = (1, 7, 37, 128, 300, 512), (1, 8)
PROMPT, TOKENS = 100, 200
# The decoders take turns of this many tokens, so that a drift of the machine reaches both.
TOKENS_A_TURN = 20
TOLERANCE = 1e-4
EXAMPLE = Path(__file__).resolve().parent.parent / "examples/generate.py"


def built(name: str, make: Callable[[], kf.Model], threads: int, options: argparse.Namespace) -> Path:
    path = options.keep / f"{name}-{threads}{'-tuned' * bool(options.tune)}.kfm"
    if not path.exists():
        if options.tune:
            kf.tune(make(), time_limit=options.tune, threads=threads).module.save(path)
        else:
            kf.compile(make(), threads=threads).save(path)
    return path


def encoder(threads: int, options: argparse.Namespace) -> None:
    def module(name: str, batch: object, length: object) -> kf.Module:
        sizes = {"batch_size": batch, "sequence_length": length}
        return kf.load(built(name, lambda: kf.Model.from_onnx(options.model, sizes=sizes), threads, options))

    general = module("general", kf.size(most=16, usual=1), kf.size(most=512, usual=128))
    print(
        f"\n| threads: {threads} | length | ours, ms | built for it | onnxruntime | over built | over peer |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    for batch, length in itertools.product(BATCHES, options.lengths):
        ids = np.random.default_rng(0).integers(1000, 30000, (batch, length))
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        # onnxruntime gets a session of its own for each size, which lets it fold the shapes.
        sizes = {"batch_size": batch, "sequence_length": length}
        peer = model_runners.onnxruntime(str(options.model), inputs, threads, sizes=sizes)()
        fixed = module(f"fixed-{batch}-{length}", batch, length)
        calls = [functools.partial(general, inputs), functools.partial(fixed, inputs), lambda: peer()[0]]  # noqa: B023
        *outputs, expected = (call() for call in calls)
        if not all(abs(each - expected).max() <= TOLERANCE * abs(expected).max() for each in outputs):
            sys.exit(f"at batch {batch} and length {length}, our output differs from onnxruntime's")
        times = normalised_medians([list(map(turn, calls)) for _ in range(options.rounds)])
        milliseconds = " | ".join(f"{each * 1e3:.2f}" for each in times)
        speeds = " | ".join(f"{each / times[0]:.2f}" for each in times[1:])
        print(f"| batch {batch} | {length} | {milliseconds} | {speeds} |", flush=True)


def turn(call: Callable[[], object], seconds: float = 0.1) -> float:
    """The median time of a call. Where there are several, the first only warms up."""
    wait_for_idle_threads()
    times: list[float] = []
    while sum(times) < seconds:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return float(np.median(times[1:] or times))


Decoder = Callable[[list[int]], Iterator[int]]


def our_decoder(path: str, threads: int) -> Decoder:
    module = kf.load(path)

    def tokens(new: list[int]) -> Iterator[int]:
        step = module.with_state()
        while True:
            new = [int(step(np.array([new]))[0, -1].argmax())]
            yield new[0]

    return tokens


def peer_decoder(path: str, threads: int) -> Decoder:
    """Its cache stays in onnxruntime's own tensors, so none is converted."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.inter_op_num_threads = threads, 1
    session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
    ids, *cache = session.get_inputs()
    wrap, names = onnxruntime.OrtValue.ortvalue_from_numpy, [each.name for each in (ids, *cache)]

    def tokens(new: list[int]) -> Iterator[int]:
        past = [wrap(np.zeros((*each.shape[:2], 0, each.shape[3]), np.float32)) for each in cache]
        while True:
            inputs = dict(zip(names, [wrap(np.array([new])), *past], strict=True))
            logits, *past = session.run_with_ort_values(None, inputs)
            new = [int(logits.numpy()[0, -1].argmax())]
            yield new[0]

    return tokens


def short_run(
    path: str, inputs: object, threads: int, *, load: Callable[..., Decoder]
) -> model_runners.Loader:
    """A contender for a Runner, which measures its memory in a process of its own."""

    def loader() -> Callable[[], object]:
        tokens = load(path, threads)
        return lambda: list(itertools.islice(tokens(list(range(PROMPT))), 2))

    return loader


def decoder(threads: int, options: argparse.Namespace) -> None:
    make = functools.partial(runpy.run_path(str(EXAMPLE))["load_decoder"], options.model)
    contenders = {our_decoder: built("decoder", make, threads, options), peer_decoder: options.model}
    decoders = [load(str(path), threads) for load, path in contenders.items()]
    prompt = np.random.default_rng(0).integers(100, 40000, PROMPT).tolist()
    for each in decoders:
        next(each(prompt))
    streams = [each(prompt) for each in decoders]
    texts: list[list[int]] = [[], []]
    seconds: list[list[float]] = [[], []]
    # The first turn reads the prompt. Each token after it takes a step of its own.
    for count in [1, *[TOKENS_A_TURN] * (TOKENS // TOKENS_A_TURN)]:
        for stream, text, times in zip(streams, texts, seconds, strict=True):
            wait_for_idle_threads()
            started = time.perf_counter()
            text += itertools.islice(stream, count)
            times.append(time.perf_counter() - started)
    if texts[0] != texts[1]:
        sys.exit("our tokens differ from onnxruntime's")
    print(
        f"\n| threads: {threads} | prompt, ms | a token, ms | tokens a second, with the prompt | memory, MB |"
    )
    print("|---|--:|--:|--:|--:|")
    for name, (first, *rest), (load, path) in zip(
        ("ours", "onnxruntime"), seconds, contenders.items(), strict=True
    ):
        contender = functools.partial(short_run, load=load)
        with contextlib.closing(model_runners.Runner(contender, path, {}, threads)) as runner:
            figures = (
                f"{first * 1e3:.0f} | {sum(rest) / TOKENS * 1e3:.1f} | {TOKENS / (first + sum(rest)):.1f}"
            )
            print(f"| {name} | {figures} | {runner.megabytes} |")
    weights = kf.load(contenders[our_decoder]).plan.weight_bytes
    print(
        f"\nSpeed: {sum(seconds[1]) / sum(seconds[0]):.2f}x. Our module holds {weights >> 20} MB of weights."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=["encoder", "decoder"])
    parser.add_argument("model", type=Path)
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, os.cpu_count()}))
    parser.add_argument("--tune", type=float, metavar="SECONDS", help="for each module; by default, none")
    parser.add_argument("--lengths", type=int, nargs="+", default=LENGTHS)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="for the modules, which are then built once"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        options.keep = options.keep or Path(folder)
        options.keep.mkdir(parents=True, exist_ok=True)
        for threads in options.threads:
            {"encoder": encoder, "decoder": decoder}[options.kind](threads, options)


if __name__ == "__main__":
    # A contender's process must find this script's functions by their module's name.
    importlib.import_module("sizes").main()
