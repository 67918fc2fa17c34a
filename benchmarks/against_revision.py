"""Start-up time and trials a second, for a revision and the working tree. Usage: against_revision.py REVISION

Both are installed alike and compiled to bytecode. They run in alternation and swap places each round, so that
a drift of the machine reaches both. Each figure is a median over the rounds, and so is the ratio.
"""

import argparse
import json
import operator
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "scripts"))
from revisions import ROOT, install_revision, install_source

FIRST_BUILD = "import kernelfarm as kf; kf.build(kf.ops.matmul(8, 8, 8))"


def milliseconds(python: Path, *arguments: str) -> float:
    started = time.perf_counter()
    subprocess.run([python, *arguments], check=True, stdout=subprocess.DEVNULL)
    return 1e3 * (time.perf_counter() - started)


def trials_a_second(python: Path, trials: int) -> float:
    """Each tune starts from an empty database."""
    workload = ["matmul", "m=128", "n=128", "k=128"]
    command = [python, "-m", "kernelfarm", "tune", *workload, f"--trials={trials}", "--threads=1", "--json"]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    summary = json.loads(done.stdout)
    return float(summary["trials"] / summary["wall_seconds"])


def alternate(measure: Callable[[Path], float], pythons: list[Path], rounds: int) -> list[list[float]]:
    figures: dict[Path, list[float]] = {python: [] for python in pythons}
    for number in range(rounds):
        for python in pythons[::-1] if number % 2 else pythons:
            figures[python].append(measure(python))
    return list(figures.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision")
    parser.add_argument("--starts", type=int, default=20, help="rounds of each start-up time")
    parser.add_argument("--tunes", type=int, default=6, help="rounds of tuning")
    parser.add_argument("--trials", type=int, default=64, help="trials in each tune")
    options = parser.parse_args()
    if min(options.starts, options.tunes, options.trials) < 1:
        parser.error("each count must be at least 1.")
    measures: list[tuple[str, int, Callable[[Path], float]]] = [
        ("import and first build, ms", options.starts, lambda each: milliseconds(each, "-c", FIRST_BUILD)),
        (
            "kernelfarm --help, ms",
            options.starts,
            lambda each: milliseconds(each, "-m", "kernelfarm", "--help"),
        ),
        ("trials a second", options.tunes, lambda each: trials_a_second(each, options.trials)),
    ]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        pythons = [install_revision(options.revision, folder / "old"), install_source(ROOT, folder / "new")]
        libraries = [python.parents[1] / "lib" for python in pythons]
        subprocess.run([sys.executable, "-m", "compileall", "-q", *libraries], check=True)
        print(f"{'':28}{options.revision[:12]:>13}{'working tree':>14}{'ratio':>7}  range of ratios")
        for name, rounds, measure in measures:
            old, new = alternate(measure, pythons, rounds)
            ratios = list(map(operator.truediv, new, old))
            before, after, ratio = map(statistics.median, (old, new, ratios))
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            print(f"{name:28}{before:13.1f}{after:14.1f}{ratio:7.2f}  {spread}", flush=True)


if __name__ == "__main__":
    main()
