"""Time scans, scatters, sorts, recurrences and maths on one thread, beside PyTorch, NumPy and onnxruntime.

    python benchmarks/language.py
    python benchmarks/language.py --rows lstm --tune 30

Each peer gets every spelling that might be its fastest, and an output array where it takes one. The ratio is
the fastest peer's time over ours. Prints a Markdown table. Run it on an idle machine.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import kernelfarm as kf
import numpy as np
import onnx
import onnxruntime
import torch
from interleaving import race

RANDOM = np.random.default_rng(0)
PEERS = ("PyTorch", "NumPy", "onnxruntime")
Call = Callable[[], object]


@dataclass(frozen=True)
class Row:
    model: kf.Model
    inputs: Sequence[np.ndarray]
    #: The first output, in any shape.
    expected: np.ndarray
    #: For each peer that has the operator, the ways to call it.
    peers: dict[str, list[Call]]


def aligned(array: np.ndarray) -> np.ndarray:
    """A copy that starts on a cache line, as PyTorch's and onnxruntime's own arrays do."""
    return torch.from_numpy(array).clone().numpy()


def floats(*shape: int) -> np.ndarray:
    return aligned(RANDOM.standard_normal(shape, np.float32))


def model_of(function: Callable, *arrays: np.ndarray, weights: Sequence[np.ndarray] = ()) -> kf.Model:
    tensors = [kf.placeholder(each.shape, each.dtype) for each in (*arrays, *weights)]
    results = function(*tensors)
    outputs = list(results) if isinstance(results, tuple) else [results]
    return kf.Model(
        tensors[: len(arrays)], outputs, weights=dict(zip(tensors[len(arrays) :], weights, strict=True))
    )


def by_onnxruntime(nodes: str, outputs: Sequence[str], inputs: dict, **weights: np.ndarray) -> list[Call]:
    """A session with its inputs and outputs bound once, so that a call copies and allocates nothing."""
    text = f'<ir_version: 10, opset_import: ["": 20]> g () => () {{ {nodes} }}'
    model = onnx.parser.parse_model(text)
    for name, array in inputs.items():
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, array.shape))
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs))
    model.graph.initializer.extend(onnx.numpy_helper.from_array(each, name) for name, each in weights.items())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    results = [onnxruntime.OrtValue.ortvalue_from_numpy(aligned(each)) for each in session.run(None, inputs)]
    for name, result in zip(outputs, results, strict=True):
        binding.bind_ortvalue_output(name, result)
    return [lambda: (session.run_with_iobinding(binding), results), partial(session.run, None, inputs)]


def cumsum(axis: int) -> Row:
    x, out = floats(1024, 1024), floats(1024, 1024)
    peers = {
        "PyTorch": [partial(torch.cumsum, torch.from_numpy(x), axis, out=torch.from_numpy(out))],
        "NumPy": [partial(np.cumsum, x, axis, out=out)],
        "onnxruntime": by_onnxruntime("y = CumSum(x, axis)", ["y"], {"x": x}, axis=np.array(axis)),
    }
    return Row(model_of(partial(kf.nn.cumsum, axis=axis), x), [x], np.cumsum(x, axis, float), peers)


def scatter_add() -> Row:
    x, rows, updates, out = (
        floats(1024, 128),
        RANDOM.integers(0, 1024, 8192),
        floats(8192, 128),
        floats(1024, 128),
    )
    base, index, source, result = map(torch.from_numpy, (x, rows, updates, out))
    spread = index[:, None].expand(updates.shape)

    def by_numpy() -> np.ndarray:
        out[...] = x
        np.add.at(out, rows, updates)
        return out

    inputs = {"x": x, "rows": rows[:, None], "updates": updates}
    peers = {
        "PyTorch": [
            partial(torch.index_add, base, 0, index, source, out=result),
            partial(torch.scatter_add, base, 0, spread, source, out=result),
        ],
        "NumPy": [by_numpy],
        "onnxruntime": by_onnxruntime('y = ScatterND<reduction="add">(x, rows, updates)', ["y"], inputs),
    }
    model = model_of(partial(kf.nn.scatter, combine="sum"), x, rows, updates)
    return Row(model, [x, rows, updates], by_numpy().copy(), peers)


def histogram() -> Row:
    x = floats(2**20)
    peers = {
        "PyTorch": [
            partial(torch.histc, torch.from_numpy(x), 256, -4, 4),
            partial(torch.histogram, torch.from_numpy(x), 256, range=(-4, 4)),
        ],
        "NumPy": [partial(np.histogram, x, 256, (-4, 4))],
    }
    model = model_of(partial(kf.nn.histogram, bins=256, low=-4, high=4), x)
    return Row(model, [x], np.histogram(x, 256, (-4, 4))[0], peers)


def bincount() -> Row:
    x = aligned(RANDOM.integers(0, 256, 2**20))
    nodes = 'y = ScatterElements<reduction="add">(zeros, x, ones)'
    peers = {
        "PyTorch": [partial(torch.bincount, torch.from_numpy(x), minlength=256)],
        "NumPy": [partial(np.bincount, x, minlength=256)],
        "onnxruntime": by_onnxruntime(nodes, ["y"], {"x": x}, zeros=np.zeros(256, int), ones=np.ones_like(x)),
    }
    return Row(model_of(partial(kf.nn.bincount, length=256), x), [x], np.bincount(x), peers)


def top_k() -> Row:
    x = floats(1, 50_000)
    row = x[0]

    def by_argpartition() -> object:
        best = np.argpartition(row, -40)[-40:]
        best = best[np.argsort(-row[best])]
        return row[best], best

    def by_partition() -> object:
        best = np.flatnonzero(row >= np.partition(row, -40)[-40])
        best = best[np.argsort(-row[best])]
        return row[best], best

    peers = {
        "PyTorch": [partial(torch.topk, torch.from_numpy(x), 40)],
        "NumPy": [by_argpartition, by_partition],
        "onnxruntime": by_onnxruntime("y, at = TopK(x, k)", ["y", "at"], {"x": x}, k=np.array([40])),
    }
    return Row(model_of(partial(kf.nn.top_k, k=40), x), [x], np.sort(row)[:-41:-1], peers)


def lstm(batch: int) -> Row:
    x, layer = floats(100, batch, 256), torch.nn.LSTM(256, 256).eval().requires_grad_(False)
    weights = [each.numpy() for each in layer.parameters()]
    # ONNX's gates are input, output, forget and cell.
    w, r, *biases = (
        np.concatenate([np.split(each, 4)[gate] for gate in (0, 3, 1, 2)])[None] for each in weights
    )
    nodes = "y, h, c = LSTM<hidden_size=256>(x, w, r, b)"
    peers = {
        "PyTorch": [partial(layer, torch.from_numpy(x))],
        "onnxruntime": by_onnxruntime(
            nodes, ["y", "h", "c"], {"x": x}, w=w, r=r, b=np.concatenate(biases, 1)
        ),
    }
    return Row(model_of(kf.nn.lstm, x, weights=weights), [x], layer(torch.from_numpy(x))[0].numpy(), peers)


def snake() -> Row:
    x, out = floats(2**18), floats(2**18)
    given, result = torch.from_numpy(x), torch.from_numpy(out)

    def by_numpy() -> np.ndarray:
        return np.add(x, np.square(np.sin(x, out=out), out=out), out=out)

    peers = {
        "PyTorch": [
            lambda: torch.addcmul(given, torch.sin(given, out=result), result, out=result),
            lambda: torch.sin(given, out=result).square_().add_(given),
        ],
        "NumPy": [by_numpy],
        "onnxruntime": by_onnxruntime("s = Sin(x) t = Mul(s, s) y = Add(x, t)", ["y"], {"x": x}),
    }
    model = model_of(partial(kf.nn.elementwise, lambda value: value + kf.sin(value) ** 2), x)
    return Row(model, [x], by_numpy().copy(), peers)


def softplus() -> Row:
    x, out = floats(2**18), floats(2**18)
    given, result = torch.from_numpy(x), torch.from_numpy(out)
    # The short spellings overflow past 88, which ours does not.
    peers = {
        "PyTorch": [
            partial(torch.nn.functional.softplus, given, out=result),
            lambda: torch.exp(given, out=result).log1p_(),
        ],
        "NumPy": [partial(np.logaddexp, x, 0, out=out), lambda: np.log1p(np.exp(x, out=out), out=out)],
        "onnxruntime": by_onnxruntime("y = Softplus(x)", ["y"], {"x": x}),
    }
    return Row(model_of(kf.nn.softplus, x), [x], np.logaddexp(x, 0), peers)


ROWS: dict[str, Callable[[], Row]] = {
    "cumsum of 1024 x 1024, along rows": partial(cumsum, 1),
    "cumsum of 1024 x 1024, down columns": partial(cumsum, 0),
    "scatter-add of 8,192 rows of 128 into 1,024": scatter_add,
    "histogram of 2^20 floats in 256 bins": histogram,
    "histogram of 2^20 integers below 256": bincount,
    "top-40 of 50,000": top_k,
    "LSTM, 100 steps of 256, batch 1": partial(lstm, 1),
    "LSTM, 100 steps of 256, batch 16": partial(lstm, 16),
    "x + sin(x)^2 of 2^18": snake,
    "softplus of 2^18": softplus,
}


def measure(name: str, row: Row, tune_seconds: float, turns: int) -> None:
    """Print a row of the table."""
    if tune_seconds:
        module = kf.tune(row.model, time_limit=tune_seconds, threads=1, inputs=row.inputs, db=None).module
    else:
        module = kf.compile(row.model, threads=1)
    outputs = [aligned(np.zeros(each.shape, each.dtype.numpy)) for each in row.model.outputs]
    call = partial(module, *row.inputs, out=outputs)
    call()
    if np.abs(outputs[0].ravel() - row.expected.ravel()).max() > 2e-4 * np.abs(row.expected).max():
        sys.exit(f"{name}: the result is wrong")
    calls = [(peer, each) for peer, ways in row.peers.items() for each in ways]
    ours, *times = race([call, *(each for _, each in calls)], turns=turns, turn_seconds=0.004)
    best = {
        peer: min(time for (own, _), time in zip(calls, times, strict=True) if own == peer)
        for peer in row.peers
    }
    cells = " | ".join(f"{best[peer] * 1e6:,.0f}" if peer in best else "" for peer in PEERS)
    print(f"| {name} | {ours * 1e6:,.0f} | {cells} | {min(times) / ours:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", nargs="+", default=[""], help="only the rows whose names have one of these")
    parser.add_argument(
        "--tune", type=float, default=0, metavar="SECONDS", help="for each row; by default, none"
    )
    parser.add_argument("--turns", type=int, default=11)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(f"{kf.Target.parse('native').cpu}, one thread, microseconds\n")
    print(f"| | kernelfarm | {' | '.join(PEERS)} | ratio |\n|---|{'--:|' * (len(PEERS) + 2)}")
    with torch.inference_mode():
        for name, make in ROWS.items():
            if any(part.lower() in name.lower() for part in options.rows):
                measure(name, make(), options.tune, options.turns)


if __name__ == "__main__":
    main()
