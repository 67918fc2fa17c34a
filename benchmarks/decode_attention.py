"""One step of attention on part of a cache, from one module, in turns with PyTorch.

    pip install --constraint constraints.txt '.[benchmarks]'
    python benchmarks/decode_attention.py [--threads 1] [--tune SECONDS]

Both sides read the same arrays: a prefix of a cache with room for 2,048 tokens, and then a dense copy.
Calls come from Python and alternate between two lengths, one token apart, since a decoder never repeats one.
PyTorch's time is the better of its fused attention and its separate operators. Prints a Markdown table. Run
it on an idle machine.
"""

import argparse
import itertools
import sys
from collections.abc import Callable

import kernelfarm as kf
import numpy as np
import torch
from interleaving import race
from torch.nn.functional import scaled_dot_product_attention

HEADS, DEPTH, CAPACITY, USUAL = 12, 64, 2048, 128
LENGTHS = (16, 128, 2048)


def attention_step() -> kf.Workload:
    tokens = kf.size("tokens", most=CAPACITY, usual=USUAL, least=1)
    query = kf.placeholder((1, HEADS, 1, DEPTH), name="query")
    key, value = (kf.placeholder((1, HEADS, tokens, DEPTH), name=name) for name in ("key", "value"))
    return kf.Workload([query, key, value], [kf.nn.attention(query, key, value)], "attention_step")


def separate_operators(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    return torch.softmax(query @ key.mT * DEPTH**-0.5, -1) @ value


def in_turn(function: Callable, steps: list[tuple]) -> Callable[[], list]:
    return lambda: [function(*step) for step in steps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--tune", type=float, metavar="SECONDS", help="by default, nothing is tuned")
    options = parser.parse_args()
    if options.tune:
        module = kf.tune(attention_step(), time_limit=options.tune, threads=options.threads).module
    else:
        module = kf.compile(attention_step(), threads=options.threads)
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    query, caches = torch.randn(1, HEADS, 1, DEPTH), torch.randn(2, 1, HEADS, CAPACITY, DEPTH)
    print(f"| tokens, threads: {options.threads} | arrays | ours, µs | PyTorch, µs | speed |")
    print("|--:|---|--:|--:|--:|")
    for length, layout in itertools.product(LENGTHS, ("prefix", "dense")):
        steps = [(query, *caches[..., :each, :]) for each in (length - 1, length)]
        if layout == "dense":
            steps = [tuple(each.contiguous() for each in step) for step in steps]
        ours = in_turn(module, [tuple(each.numpy() for each in step) for step in steps])
        peers = [in_turn(each, steps) for each in (scaled_dot_product_attention, separate_operators)]
        with torch.inference_mode():
            if not np.allclose(ours(), peers[0](), atol=1e-5):
                sys.exit(f"the results differ at {length} tokens")
            own, *others = (seconds / len(steps) for seconds in race([ours, *peers], turns=15))
        times = f"{own * 1e6:.1f} | {min(others) * 1e6:.1f} | {min(others) / own:.2f}"
        print(f"| {length:,} | {layout} | {times} |", flush=True)


if __name__ == "__main__":
    main()
