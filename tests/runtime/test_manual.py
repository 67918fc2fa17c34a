import re
from pathlib import Path

from cross_support import EMULATORS

DOCS = Path(__file__).parents[2] / "docs"


def test_the_example_of_modules_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```python\n(.*?)```", (DOCS / "modules.md").read_text(), re.DOTALL)
    exec(example, {})
    assert (tmp_path / "dense.kfm").exists()


def test_the_documented_emulators_are_the_tested_ones():
    page = (DOCS / "cross-compiling.md").read_text()
    for each in EMULATORS.values():
        assert f"| `{each.target}` | `{each.program} -cpu {each.cpu} -L /usr/{each.system}` |" in page
