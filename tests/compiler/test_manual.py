"""The pages on the compiler say what it does."""

import re

import kernelfarm as kf
import pytest
from kernelfarm.compiler.lowering import PASSES
from kernelfarm.compiler.schedule.instruction import KINDS
from support.manual import DOCS, run_examples

PAGES = [
    "language",
    "one-pass",
    "attention",
    "gpu-attention",
    "precision",
    "sizes",
    "operators",
    "schedules",
    "fast-matmul",
    "from-tvm",
    "extending",
    "cuda",
    "tensor-cores",
]


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run_and_print_what_the_page_shows(page, forget_extensions):
    run_examples(f"{page}.md")


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("schedules", list(KINDS)),
        ("extending", kf.experimental.__all__),
        ("compiler", list(PASSES.all)),
    ],
)
def test_nothing_is_left_out(page, names):
    text = (DOCS / f"{page}.md").read_text()
    assert [name for name in names if not re.search(rf"`{name}[`(]", text)] == []


def test_the_names_given_for_those_of_tvm_exist():
    rows = [line for line in (DOCS / "from-tvm.md").read_text().splitlines() if line.startswith("|")]
    ours = " ".join(row.split(" | ", 1)[-1] for row in rows)
    owners = {"kf": kf, "s": kf.Schedule(kf.ops.matmul())}
    names = re.findall(r"\b(kf|s)\.(\w+)", ours)
    assert names
    assert [name for owner, name in names if not hasattr(owners[owner], name)] == []
