"""Run ONNX's node tests through `kernelfarm.onnx_backend`, and so through compiled kernels.

    python scripts/onnx_node_tests.py              every case
    python scripts/onnx_node_tests.py Conv Gemm    the cases of some operators
    python scripts/onnx_node_tests.py --write      and then record the outcome, and write the docs' table

It prints only faults: a wrong answer, an exception that is not a kf.Error, or the refusal of a case that
is not recorded as refused. With --write, the last kind is recorded instead.
"""

import argparse
import collections
import concurrent.futures
import functools
import multiprocessing
import re
import sys
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import kernelfarm as kf
import numpy as np
import onnx
from kernelfarm import onnx_backend
from kernelfarm.frontends.onnx.registry import OPERATORS
from kernelfarm.frontends.onnx.structure import has_body
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

ROOT = Path(__file__).resolve().parent.parent
#: A line for each case that is refused, with the cause. Every other case must pass.
RECORD = ROOT / "tests/frontends/onnx/refused_node_tests.txt"
PAGE = ROOT / "docs/onnx-operators.md"


@functools.cache
def cases() -> dict[str, TestCase]:
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return {case.name: case for case in load_model_tests(kind="node")}


def operator_of(name: str) -> str:
    """An expanded case runs an operator's function body, and counts for that operator."""
    node = cases()[re.sub(r"_expanded(_ver\d+)?$", "", name)].model.graph.node[0]
    return f"{node.domain}.{node.op_type}".lstrip(".")


def _plain(value: Any) -> Any:
    value = onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
    return np.asarray(value) if isinstance(value, np.generic) else value


def _as_tensors(values: Iterable[Any]) -> list[Any]:
    """Each sequence as its length and then its tensors, since ONNX's comparison reads only part of one."""
    return [
        _plain(each)
        for value in values
        for each in ([np.array(len(value)), *value] if isinstance(value, list) else [value])
    ]


def refusal(name: str) -> str | None:
    """None if the case passes, by ONNX's own comparison and tolerances, or the cause if it is refused."""
    case = cases()[name]
    try:
        prepared = onnx_backend.prepare(case.model, threads=1)
        for inputs, expected in case.data_sets:
            results = prepared.run(list(inputs))
            Runner.assert_similar_outputs(_as_tensors(expected), _as_tensors(results), case.rtol, case.atol)
    except kf.Error as error:
        if missing := re.findall(r"^  (\w+) of domain", str(error), re.MULTILINE):
            return f"no {', '.join(sorted(missing))}"
        return (
            re.sub(r"^(cannot import |in )?(node|input|the) [^:]*: ", "", str(error).splitlines()[0])
            .split(". ")[0]
            .rstrip(".")
        )
    return None


def _outcome(name: str) -> tuple[str | None, str | None]:
    """The cause of a refusal, and any other fault."""
    try:
        return refusal(name), None
    except Exception as error:
        return None, f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def recorded() -> dict[str, str]:
    return dict(line.split(": ", 1) for line in RECORD.read_text().splitlines())


def page(refused: Mapping[str, str]) -> str:
    names = collections.defaultdict(list)
    for name in cases():
        names[operator_of(name)].append(name)
    built_in = {f"{domain}.{operator}".lstrip(".") for domain, operator in OPERATORS}
    defined = {
        f"{each.domain}.{each.name}".lstrip(".") for each in onnx.defs.get_all_schemas() if has_body(each)
    }
    rows = []
    for operator in sorted({*names, *built_in, *defined}, key=lambda name: ("." in name, name.lower())):
        own, way = (
            names[operator],
            "built in" if operator in built_in else "body" if operator in defined else "missing",
        )
        causes = sorted({refused[name] for name in own if name in refused} if way != "missing" else ())
        score = f"{sum(name not in refused for name in own)} of {len(own)}" if own else ""
        rows.append(f"| {operator} | {way} | {score} | {'; '.join(causes)} |")
    total, version = len(cases()), onnx.__version__
    return f"""# ONNX operators

Of the {total:,} node tests in onnx {version}, **{total - len(refused):,} pass** through compiled
kernels, by ONNX's own comparison and tolerances. The other {len(refused):,} are refused with a `kf.Error`.
They run on the [back end](onnx.md#the-backend-interface), so no input is folded.

`python scripts/onnx_node_tests.py --write` runs them and writes this page. An operator is *built in*, or is
imported through the standard's function *body*, or is *missing* and
[can be supplied](onnx.md#supplying-an-operator).
The tests of an expanded body count for its operator.

| operator | support | tests passed | why the others are refused |
|---|---|--:|---|
""" + "".join(f"{row}\n" for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("operators", nargs="*", metavar="OPERATOR")
    parser.add_argument("--write", action="store_true", help="record the refusals, and write the docs' table")
    parser.add_argument("--jobs", type=int, default=1, help="the number of processes")
    options = parser.parse_args()
    wanted, known = (
        {each.lower() for each in options.operators},
        {operator_of(name).lower() for name in cases()},
    )
    if unknown := wanted - known:
        parser.error(f"no node test is of the operator {', '.join(sorted(unknown))}")
    names = [name for name in sorted(cases()) if operator_of(name).lower() in (wanted or known)]
    refused, counts = recorded(), collections.Counter[str]()
    # Forked workers have the cases already, which take seconds to make.
    with concurrent.futures.ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        for name, (cause, fault) in zip(names, pool.map(_outcome, names, chunksize=8), strict=True):
            if cause and name not in refused and not options.write:
                fault = f"no longer passes: {cause}"
            if fault:
                print(f"{name}: {fault}", flush=True)
            counts["failed" if fault else "refused" if cause else "passed"] += 1
            refused.pop(name, None)
            refused.update({name: cause} if cause else {})
    print(", ".join(f"{counts[kind]:,} {kind}" for kind in ("passed", "refused", "failed")))
    if options.write:
        refused = {name: refused[name] for name in sorted(cases()) if name in refused}
        RECORD.write_text("".join(f"{name}: {cause}\n" for name, cause in refused.items()))
        # The page counts every case that is not refused as passed.
        if not counts["failed"]:
            PAGE.write_text(page(refused))
    return int(counts["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
