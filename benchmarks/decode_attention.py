"""One step of attention on part of a cache, from one module, in turns with PyTorch.

    pip install --constraint constraints.txt '.[benchmarks]'
    python benchmarks/decode_attention.py [--threads 1] [--tune SECONDS]

The cache has room for 2,048 tokens, and both sides read a prefix of it in place. PyTorch's time is the best
of its fused attention and its separate operators, on that prefix and on a dense copy of it. Prints a Markdown
table. Run it on an idle machine.
"""

import argparse
import sys
from functools import partial

import kernelfarm as kf
import numpy as np
import torch
from interleaving import race

HEADS, DEPTH, CAPACITY, USUAL = 12, 64, 2048, 128
LENGTHS = (16, 128, 2048)


def attention_step() -> kf.Workload:
    tokens = kf.size("tokens", most=CAPACITY, usual=USUAL, least=1)
    query = kf.placeholder((1, HEADS, 1, DEPTH), name="query")
    key, value = (kf.placeholder((1, HEADS, tokens, DEPTH), name=name) for name in ("key", "value"))
    return kf.Workload([query, key, value], [kf.nn.attention(query, key, value)], "attention_step")


def separate_operators(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    return torch.softmax(query @ key.mT * DEPTH**-0.5, -1) @ value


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
    query, result = torch.randn(1, HEADS, 1, DEPTH), torch.empty(1, HEADS, 1, DEPTH).numpy()
    caches = torch.randn(2, 1, HEADS, CAPACITY, DEPTH)
    print(
        f"| cached tokens, threads: {options.threads} | ours, µs | PyTorch, µs | speed |\n|--:|--:|--:|--:|"
    )
    for length in LENGTHS:
        prefixes = list(caches[..., :length, :])
        ours = partial(module, query.numpy(), *(each.numpy() for each in prefixes), out=result)
        peers = [
            partial(function, query, *operands)
            for function in (torch.nn.functional.scaled_dot_product_attention, separate_operators)
            for operands in (prefixes, [each.contiguous() for each in prefixes])
        ]
        with torch.inference_mode():
            if not np.allclose(ours(), peers[0]().numpy(), atol=1e-5):
                sys.exit(f"the results differ at {length} tokens")
            own, *others = race([ours, *peers], turns=15)
        print(
            f"| {length:,} | {own * 1e6:.1f} | {min(others) * 1e6:.1f} | {min(others) / own:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
