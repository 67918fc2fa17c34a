"""Race torch.compile's back end "kernelfarm" against Inductor with freezing and eager mode, outputs checked.

    pip install --constraint constraints.txt '.[torch-tests]' onnxruntime scikit-image
    python benchmarks/inductor.py [NAME ...] [--threads 1] [--tune SECONDS] [--keep FOLDER]

Prints a Markdown table. Run it on an idle machine. Inductor needs a C++ compiler; ours has an empty PATH.
"""

import argparse
import functools
import os
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

from interleaving import race

# isort: split
# This takes the benchmarks' folder off the path, so it comes last.
import make_models
import torch
from torch._inductor import config as inductor
from torch.utils._pytree import tree_leaves

# The most that an output may differ from eager mode's, as a share of its largest value.
TOLERANCE = 1e-4


def first_call(net, inputs, **named):
    """The compiled module, and the seconds until its first call has returned."""
    started = time.perf_counter()
    compiled = torch.compile(net, dynamic=False, **named)
    compiled(*inputs)
    return compiled, time.perf_counter() - started


def ours(net, inputs, **options):
    with mock.patch.dict(os.environ, PATH=""):
        return first_call(net, inputs, backend="kernelfarm", options={"cache": False, **options})


def error(outputs, expected):
    pairs = zip(tree_leaves(outputs), tree_leaves(expected), strict=True)
    return max(((a - b).abs().max() / b.abs().max()).item() for a, b in pairs)


def measure(name, folder, given):
    """Print a row of the table, and return our speed as a multiple of Inductor's."""
    net, inputs, *_ = make_models.MODULES[name]()
    net, inputs = net.eval(), list(inputs.values())
    torch.compiler.reset()
    untuned, our_seconds = ours(net, inputs)
    peer, peer_seconds = first_call(net, inputs, backend="inductor")
    print(
        f"{name}: first calls took {our_seconds:.1f} s, and Inductor's {peer_seconds:.1f} s", file=sys.stderr
    )
    tuned = (
        ours(net, inputs, db=folder / "kernelfarm.db", time_limit=given.tune)[0] if given.tune else untuned
    )
    calls = [functools.partial(each, *inputs) for each in (tuned, untuned, peer, net)]
    if not (worst := max(error(call(), net(*inputs)) for call in calls[:2])) <= TOLERANCE:
        sys.exit(f"{name}: our outputs differ from eager mode's by {worst:.1e}")
    times = race(calls, turns=given.rounds, turn_seconds=0.05)
    milliseconds = " | ".join(f"{each * 1e3:.1f}" for each in times)
    speeds = f"{times[2] / times[0]:.2f} | {times[2] / times[1]:.2f}"
    print(f"| {name} | {milliseconds} | {speeds} | {our_seconds:.1f} | {peer_seconds:.1f} |", flush=True)
    return times[2] / times[0]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(make_models.MODULES))
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--tune", type=float, default=60, metavar="SECONDS", help="0 tunes nothing")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for our records and Inductor's cache")
    parser.add_argument("--rounds", type=int, default=9)
    given = parser.parse_args()
    warnings.filterwarnings("error", "kernelfarm leaves")
    torch.set_num_threads(given.threads)
    inductor.freezing = True
    with tempfile.TemporaryDirectory() as scratch:
        folder = given.keep or Path(scratch)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
        # The rows then leave out each side's start-up, such as Inductor's precompiled header.
        small = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Softmax(-1)), [torch.ones(8, 8)]
        starts = ours(*small)[1], first_call(*small, backend="inductor")[1]
        print(
            "A process's first graph, of two small layers: {:.1f} s, and Inductor's {:.1f} s\n".format(
                *starts
            )
        )
        heads = "tuned, ms | untuned | Inductor | eager | speed, tuned | untuned | first call, s | Inductor's"
        print(f"| threads: {given.threads} | {heads} |\n|---|{'--:|' * 8}")
        speeds = [measure(name, folder, given) for name in given.names]
    print(f"| geometric mean | | | | | {statistics.geometric_mean(speeds):.2f} | | | |")


if __name__ == "__main__":
    main()
