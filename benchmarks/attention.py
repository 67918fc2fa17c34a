"""Time attention beside PyTorch's scaled_dot_product_attention, with the results checked.

    python benchmarks/attention.py
    python benchmarks/attention.py --rows causal --threads 1 2 --tune 30

PyTorch gets the faster of two layouts of the same numbers: the one that we are given, and heads outermost.
The ratio is its time over ours. Prints a Markdown table for each thread count. Run it on an idle machine.
"""

import argparse
import sys
from dataclasses import dataclass
from functools import partial

import kernelfarm as kf
import numpy as np
import torch
from interleaving import race


@dataclass(frozen=True)
class Row:
    heads: int
    length: int
    depth: int
    causal: bool = False
    #: How many query heads share a head of the keys and the values.
    group: int = 1
    #: Whether q, k and v are slices of one tensor, of shape (length, 3, heads, depth).
    merged: bool = False


ROWS = {
    "causal, 12 heads of 2,048 x 64": Row(12, 2048, 64, causal=True),
    "causal, 32 heads of 2,048 x 128 in groups of 4": Row(32, 2048, 128, causal=True, group=4),
    "causal, 4 heads of 8,192 x 64": Row(4, 8192, 64, causal=True),
    "6 heads of 1,500 x 64": Row(6, 1500, 64),
    "12 heads of 128 x 32": Row(12, 128, 32),
    "the same, from one merged projection": Row(12, 128, 32, merged=True),
}


def problem(row: Row) -> tuple[kf.Workload, list[torch.Tensor], list[torch.Tensor]]:
    """The workload, its inputs, and q, k and v as views of those."""
    shapes = [(1, row.heads // group, row.length, row.depth) for group in (1, row.group, row.group)]
    arrays = [
        torch.randn(shape) for shape in ([(row.length, 3, row.heads, row.depth)] if row.merged else shapes)
    ]
    inputs = operands = [kf.placeholder(tuple(each.shape)) for each in arrays]
    views = arrays
    if row.merged:
        operands = [kf.compute(shapes[0], lambda b, h, i, d: inputs[0][i, n, h, d]) for n in range(3)]  # noqa: B023
        views = [arrays[0][None, :, n].transpose(1, 2) for n in range(3)]
    return kf.Workload(inputs, [kf.nn.attention(*operands, causal=row.causal)]), arrays, views


def measure(name: str, row: Row, threads: int, options: argparse.Namespace) -> None:
    """Print a row of the table."""
    workload, arrays, views = problem(row)
    if options.tune:
        module = kf.tune(workload, time_limit=options.tune, threads=threads).module
    else:
        module = kf.compile(workload, threads=threads)
    attend = partial(
        torch.nn.functional.scaled_dot_product_attention, is_causal=row.causal, enable_gqa=row.group > 1
    )
    peers = [partial(attend, *views), *[partial(attend, *(each.contiguous() for each in views))] * row.merged]
    out = torch.empty(views[0].shape).numpy()
    call = partial(module, *(each.numpy() for each in arrays), out=out)
    call()
    if not np.abs(out - peers[0]().numpy()).max() <= 1e-5 * np.abs(out).max():
        sys.exit(f"{name}: the result is wrong")
    ours, *theirs = race([call, *peers], turns=options.turns, turn_seconds=0.02)
    scratch = sum(pool.bytes for pool in module.plan.pools) // 1024
    print(
        f"| {name} | {ours * 1e3:.2f} | {min(theirs) * 1e3:.2f} | {min(theirs) / ours:.2f} | {scratch:,} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", nargs="+", default=[""], help="only the rows whose names have one of these")
    parser.add_argument("--threads", type=int, nargs="+", default=[1])
    parser.add_argument(
        "--tune", type=float, default=0, metavar="SECONDS", help="for each row; by default, none"
    )
    parser.add_argument("--turns", type=int, default=7)
    options = parser.parse_args()
    torch.manual_seed(0)
    for threads in options.threads:
        torch.set_num_threads(threads)
        print(f"\n| threads: {threads} | kernelfarm, ms | PyTorch | ratio | our scratch, KiB |")
        print("|---|--:|--:|--:|--:|")
        with torch.inference_mode():
            for name, row in ROWS.items():
                if any(part in name for part in options.rows):
                    measure(name, row, threads, options)


if __name__ == "__main__":
    main()
