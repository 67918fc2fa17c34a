"""Runs the examples of a page in docs/. After a deliberate change, UPDATE_GOLDEN=1 rewrites their output."""

import contextlib
import io
import os
import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
_EXAMPLE = re.compile(r"```python\n(?P<code>.*?)```\n(?:\n```text\n(?P<output>.*?)```\n)?", re.DOTALL)


def run_examples(page, start=""):
    """The Python blocks after `start` share one namespace. A text block right after one is what it prints."""
    path, namespace = DOCS / page, {"__name__": "__main__"}
    text = path.read_text()

    def with_real_output(example):
        if example.start() < text.index(start):
            return example[0]
        # The blank lines give a traceback the page's own line numbers.
        code = "\n" * text.count("\n", 0, example.start("code")) + example["code"]
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, path, "exec"), namespace)
        if example["output"] is None:
            return example[0]
        return text[example.start() : example.start("output")] + printed.getvalue() + "```\n"

    actual, examples = _EXAMPLE.subn(with_real_output, text)
    assert examples
    if os.environ.get("UPDATE_GOLDEN"):
        path.write_text(actual)
    assert actual == path.read_text(), f"the examples in {page} print something else now"
