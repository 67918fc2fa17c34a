"""Run ONNX's node tests through `kernelfarm.onnx_backend`, and so through compiled kernels.

    python scripts/onnx_node_tests.py              every case
    python scripts/onnx_node_tests.py Conv Gemm    the cases of some operators
    python scripts/onnx_node_tests.py --write      and then record the outcomes, and write the docs' table

It prints only faults: a wrong answer, an exception that is not a kf.Error, or a case that used to pass.
With --write, the last kind is recorded instead.
"""

import argparse
import collections
import concurrent.futures
import functools
import gc
import multiprocessing
import re
import sys
import textwrap
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import kernelfarm as kf
import ml_dtypes
import numpy as np
import onnx
from kernelfarm import onnx_backend
from kernelfarm.frontends.onnx.registry import OPERATORS
from kernelfarm.frontends.onnx.structure import has_body
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

ROOT = Path(__file__).resolve().parent.parent
#: A line for each case that does not pass, with its outcome. Every other case must pass.
RECORD = ROOT / "tests/frontends/onnx/node_tests_not_passed.txt"
PAGE = ROOT / "docs/onnx-operators.md"


class Outcome(NamedTuple):
    #: A case is `rounded` if ONNX's tolerance rejects it, but `_differs_by_rounding`.
    kind: Literal["passed", "refused", "rounded", "failed"]
    cause: str = ""


PASSED = Outcome("passed")


@functools.cache
def cases() -> dict[str, TestCase]:
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return {case.name: case for case in load_model_tests(kind="node")}


def _full_name(domain: str, operator: str) -> str:
    return f"{domain}.{operator}".lstrip(".")


def operator_of(name: str) -> str:
    """An expanded case runs an operator's function body, and counts for that operator."""
    node = cases()[re.sub(r"_expanded(_ver\d+)?$", "", name)].model.graph.node[0]
    return _full_name(node.domain, node.op_type)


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


def _differs_by_rounding(result: Any, expected: Any) -> bool:
    """Whether no element is further off than twice the dtype's epsilon times the greatest expected value."""
    if (result.shape, result.dtype) != (expected.shape, expected.dtype):
        return False
    if expected.dtype.name not in ("bfloat16", "float16", "float32"):
        return bool(np.array_equal(result, expected))
    wide = expected.astype(np.float64)
    bound = 2 * float(ml_dtypes.finfo(expected.dtype).eps) * abs(wide[np.isfinite(wide)]).max(initial=0)
    return bool(np.allclose(result.astype(np.float64), wide, rtol=0, atol=bound, equal_nan=True))


def _cause(error: kf.Error) -> str:
    """What is missing, without the node's name and the remedy."""
    if missing := re.findall(r"^  (\w+) of domain", str(error), re.MULTILINE):
        return f"no {', '.join(sorted(missing))}"
    cause = re.sub(r"^((cannot import |in )?(node|input) [^:]*: )+", "", str(error).splitlines()[0])
    return cause.split(". ")[0].rstrip(".")


def outcome(name: str) -> Outcome:
    """A case passes by ONNX's own comparison and tolerances."""
    case, found = cases()[name], PASSED
    try:
        prepared = onnx_backend.prepare(case.model, threads=1)
        for inputs, outputs in case.data_sets:
            results, expected = _as_tensors(prepared.run(list(inputs))), _as_tensors(outputs)
            try:
                Runner.assert_similar_outputs(expected, results, case.rtol, case.atol)
            except AssertionError:
                if len(results) != len(expected) or not all(map(_differs_by_rounding, results, expected)):
                    raise
                found = Outcome("rounded", "differs by rounding")
    except kf.Error as error:
        return Outcome("refused", _cause(error))
    except Exception as error:
        return Outcome("failed", f"{type(error).__name__}: {' '.join(str(error).split())[:400]}")
    return found


def fault(name: str, found: Outcome, record: Mapping[str, Outcome]) -> str | None:
    if found.kind == "failed":
        return found.cause
    return None if found == PASSED or name in record else f"no longer passes: {found.cause}"


def recorded() -> dict[str, Outcome]:
    lines = (line.split(": ", 2) for line in RECORD.read_text().splitlines())
    return {name: Outcome(kind, cause) for name, kind, cause in lines}


def _support() -> dict[str, str]:
    """For each operator that has a test, a function or a body, which of them imports it."""
    bodies = [each for each in onnx.defs.get_all_schemas() if has_body(each)]
    return (
        dict.fromkeys(map(operator_of, cases()), "missing")
        | {_full_name(each.domain, each.name): "body" for each in bodies}
        | {_full_name(*key): "built in" for key in OPERATORS}
    )


def page(record: Mapping[str, Outcome]) -> str:
    outcomes, support, rows = collections.defaultdict(list), _support(), []
    for name in cases():
        outcomes[operator_of(name)].append(record.get(name, PASSED))
    for operator in sorted(support, key=lambda name: ("." in name, name.lower())):
        own = outcomes[operator]
        score = f"{own.count(PASSED)} of {len(own)}" if own else ""
        causes = sorted({each.cause for each in own} - {""}) if support[operator] != "missing" else []
        rows.append(f"| {operator} | {support[operator]} | {score} | {'; '.join(causes)} |\n")
    total, counts = len(cases()), collections.Counter(each.kind for each in record.values())
    paragraphs = [
        f"""Of the {total:,} node tests in onnx {onnx.__version__}, **{total - len(record):,} pass** through
        compiled kernels, by ONNX's own comparison and tolerances, and {counts["refused"]:,} are refused with
        a `kf.Error`. They run on [`kernelfarm.onnx_backend`](onnx.md#the-backend-interface), which
        specialises only on values that decide a shape. `python scripts/onnx_node_tests.py --write` runs
        them and writes this page.""",
        f"""The other {counts["rounded"]} *differ by rounding*, and do not count as passed. Their expected
        values hold the rounding errors of NumPy's intermediate results, which the tolerance does not
        cover. No element is further off than twice its type's epsilon times the output's greatest
        value.""",
        """An operator is *built in*, or is imported through the standard's function *body*, or is *missing*
        and can be [supplied](onnx.md#supplying-an-operator). The tests of an expanded body count for its
        operator.""",
    ]
    prose = [textwrap.fill(" ".join(each.split()), 120, break_on_hyphens=False) for each in paragraphs]
    head = "| operator | support | tests passed | why the others do not |\n|---|---|--:|---|\n"
    return "\n\n".join(["# ONNX operators", *prose, head + "".join(rows)])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("operators", nargs="*", metavar="OPERATOR")
    parser.add_argument("--write", action="store_true", help="record the outcomes, and write the docs' table")
    parser.add_argument("--jobs", type=int, default=1, help="the number of processes")
    options = parser.parse_args()
    if unknown := set(options.operators) - set(_support()):
        parser.error(f"there is no operator {', '.join(sorted(unknown))}")
    names = [
        name for name in sorted(cases()) if not options.operators or operator_of(name) in options.operators
    ]
    record, counts = recorded(), collections.Counter[str]()
    # Forked workers have the cases already, which take seconds to make and would slow every collection.
    gc.freeze()
    with concurrent.futures.ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        for name, found in zip(names, pool.map(outcome, names, chunksize=8), strict=True):
            if problem := fault(name, found, {name: found} if options.write else record):
                print(f"{name}: {problem}", flush=True)
            else:
                record[name] = found
            counts["failed" if problem else found.kind] += 1
    print(", ".join(f"{counts[kind]:,} {kind}" for kind in ("passed", "refused", "rounded", "failed")))
    if options.write:
        record = {name: record[name] for name in sorted(cases()) if record.get(name, PASSED) != PASSED}
        RECORD.write_text("".join(f"{name}: {kind}: {cause}\n" for name, (kind, cause) in record.items()))
        # The page would count a case that failed as passed.
        if not counts["failed"]:
            PAGE.write_text(page(record))
    return int(counts["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
