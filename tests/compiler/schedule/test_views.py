"""Golden views. After a deliberate change, run with UPDATE_GOLDEN=1 and read the diff."""

import io
import os
import shutil
import subprocess
from pathlib import Path

import kernelfarm as kf
import pytest
from rich.console import Console
from support.schedule_cases import SCHEDULES, assert_right, blur, packed_matmul


@pytest.mark.parametrize("make", SCHEDULES)
def test_views_match_their_golden_files(make):
    s = make()
    views = {"schedule": s, "trace": s.trace, "simple": kf.lower(s, simple=True), "lowered": kf.lower(s)}
    text = "".join(f"=== {title}\n{view}\n" for title, view in views.items())
    golden = Path(__file__).parent / "golden" / f"{make.__name__}.txt"
    if os.environ.get("UPDATE_GOLDEN"):
        golden.write_text(text)
    assert text == golden.read_text()
    assert_right(s)


def test_a_producer_and_its_consumer_print_different_loop_names():
    s = kf.Schedule(blur())
    s.compute_at("across", s.loops("blurred")[1])
    for view in (s, kf.lower(s, simple=True)):
        names = [line.split()[1] for line in str(view).splitlines() if line.strip().startswith("for ")]
        assert len(names) == len(set(names)) == 4


def test_tensors_of_one_name_are_told_apart():
    data = kf.placeholder(4, name="data")
    first = kf.compute(4, lambda i: data[i] + 1, "t")
    second = kf.compute(4, lambda i: first[i] * 2, "t")
    s = kf.Schedule(kf.Workload([data], [kf.compute(4, lambda i: second[i] - first[i], "out")]))
    assert "out[i] = t_1[i] - t[i]" in str(s)
    assert repr(s.split(s.loops(second)[0], 2)[0]) == "loop i_outer of stage t_1"


def test_stages_are_a_read_only_snapshot():
    s = kf.Schedule(blur())
    before = s.stages
    s.compute_at("across", s.loops("blurred")[0])
    assert [(stage.name, stage.kind) for stage in s.stages] == [
        ("image", "placeholder"),
        ("across", "compute"),
        ("blurred", "compute"),
    ]
    assert (before[1].location, s.stages[1].location.name) == ("root", "y")
    with pytest.raises(AttributeError):
        s.stages[1].location = "root"


def test_views_are_highlighted_and_names_stay_text():
    s = kf.Schedule(blur(names=("<b>image", "[bold]across", "blurred")))
    s.split(s.loops("[bold]across")[0], 2)
    for view in (s, s.trace, kf.lower(s)):
        assert "<span" in view._repr_html_() and "<b>" not in view._repr_html_()
        colour, plain = io.StringIO(), io.StringIO()
        Console(file=colour, force_terminal=True, color_system="standard").print(view, soft_wrap=True)
        Console(file=plain, force_terminal=False).print(view, soft_wrap=True)
        assert "\x1b[" in colour.getvalue()
        assert plain.getvalue() == f"{view}\n"


def test_graphviz_draws_stages_and_loop_relations():
    if not shutil.which("dot") and not os.environ.get("CI"):
        pytest.skip("Graphviz is not installed")
    odd = kf.Schedule(blur(names=('say "hi"\\', "größe", "out")))
    odd.fuse(*odd.loops("out"))
    drawn = [
        subprocess.run(["dot", "-Tsvg"], input=s.to_dot(), text=True, capture_output=True, check=True).stdout
        for s in (packed_matmul(), odd)
    ]
    assert all(word in drawn[0] for word in ("B_cache", "split 16", "computed at", "vectorized(16)"))
    assert all(word in drawn[1] for word in ("say &quot;hi&quot;\\", "größe", "fuse"))
