from support.emulators import EMULATORS
from support.manual import DOCS, run_examples


def test_the_example_of_modules_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples("modules.md")
    assert (tmp_path / "dense.kfm").exists()


def test_the_documented_emulators_are_the_tested_ones():
    page = (DOCS / "cross-compiling.md").read_text()
    for each in EMULATORS.values():
        assert f"| `{each.target}` | `{each.program} -cpu {each.cpu} -L /usr/{each.system}` |" in page
