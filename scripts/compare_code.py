"""Check that a refactoring changes no generated code. Usage: compare_code.py REVISION [--keep FOLDER]

REVISION chooses about 200 traces (see code_samples.py). It and the working tree then each build them all, and
their object code or PTX is compared byte for byte. The exit status is 1 if any differs.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from revisions import ROOT, install_revision

SAMPLES = ROOT / "scripts" / "code_samples.py"


def compare(revision: str, folder: Path) -> bool:
    older, listing = install_revision(revision, folder), folder / "samples.json"
    subprocess.run([older, SAMPLES, "choose", folder / "source", listing], check=True)
    for python, side in ((older, "before"), (sys.executable, "after")):
        subprocess.run([python, SAMPLES, "build", listing, folder / side], check=True)

    built: Counter[str] = Counter()
    identical: Counter[str] = Counter()
    for number, sample in enumerate(json.loads(listing.read_text())):
        before, after = (folder / side / f"{number}.code" for side in ("before", "after"))
        if not before.exists():  # Some schedules need an instruction that the target lacks.
            continue
        built[sample["target"]] += 1
        if after.exists() and before.read_bytes() == after.read_bytes():
            identical[sample["target"]] += 1
        else:
            verdict = "differs" if after.exists() else f"fails: {after.with_suffix('.error').read_text()}"
            print(f"sample {number}, {sample['name']} for {sample['target']}, {verdict}")
    for target, count in built.items():
        print(f"{target:16}{identical[target]:4} of {count} identical")
    print(f"{'all':16}{identical.total():4} of {built.total()} identical")
    return identical.total() == built.total() > 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision")
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="a new folder, to keep before/N.ll and after/N.ll in"
    )
    options = parser.parse_args()
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists. Name a new folder.")
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(0 if compare(options.revision, (options.keep or Path(temporary)).resolve()) else 1)


if __name__ == "__main__":
    main()
