from dataclasses import replace
from html.parser import HTMLParser

import kernelfarm as kf
import pytest
from kernelfarm.tuner.records.report import render
from kernelfarm.tuner.records.report.chart import BOTTOM, LEFT, RIGHT, TOP, TrialPoint, chart
from support.tuning import SimulatedRunner, doubling, simulate

HOSTILE = '<img src="x" onerror=alert(1)></title>{{ 7 * 7 }}'


class Page(HTMLParser):
    def __init__(self, db):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(render(db))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_the_page_shows_the_run_and_names_stay_text(tmp_path):
    runner = SimulatedRunner(
        lambda number, _: kf.Failure(HOSTILE, HOSTILE) if number == 3 else 1e-3 * (2 + number)
    )
    simulate(10, workload=doubling(name=HOSTILE), runner=runner, db=tmp_path / "db")
    page = Page(tmp_path / "db")
    assert not {"img", "script", "link"} & set(page.tags)
    assert page.tags.count("circle") == 10
    for shown in (HOSTILE, "2.00 ms", "GFLOP/s", "runner", "measure", "annotate", "for i"):
        assert shown in page.text


def test_emulated_times_are_marked_and_get_no_rate(tmp_path):
    runner = SimulatedRunner()
    runner.target = replace(kf.Target.parse("raspberry-pi-5"), emulated=True)
    simulate(2, runner=runner, db=tmp_path / "db")
    assert "emulator's" in (text := Page(tmp_path / "db").text) and "GFLOP/s" not in text


def test_a_task_with_only_failures_has_a_page_too(tmp_path):
    with pytest.raises(kf.KernelError):
        simulate(2, runner=SimulatedRunner(lambda *_: kf.Failure("crash")), db=tmp_path / "db")
    assert "none passed" in Page(tmp_path / "db").text


@pytest.mark.parametrize("times", [[1e-3], [3e-9, None, 2e-9, 1.0], [5.0, 5.0, 4.999]])
def test_every_mark_lies_inside_the_frame(times):
    drawn = chart([TrialPoint(elapsed, seconds, "") for elapsed, seconds in enumerate(times)])
    assert len(drawn.x_ticks) >= 2 and len(drawn.y_ticks) >= 2
    for mark in drawn.trials + drawn.failures + drawn.x_ticks + drawn.y_ticks:
        assert LEFT <= mark.x <= RIGHT and TOP <= mark.y <= BOTTOM
