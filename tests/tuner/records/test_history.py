"""A measurement is never lost, whatever later runs see."""

import kernelfarm as kf
import pytest
from support.tuning import ScriptedBuilder, SimulatedRunner, doubling, exported, number_of, rows, simulate


@pytest.fixture
def db(tmp_path):
    simulate(40, trials=30, db=tmp_path / "db")
    return tmp_path / "db"


def failing(cause):
    return SimulatedRunner(lambda *_: kf.Failure(cause, "no"))


def served(db):
    best = kf.Database(db).best(doubling())
    return best and number_of(best)


def times(db):
    return {line["id"]: line["seconds"] for line in exported(db)}


@pytest.mark.parametrize("cause", ["wrong_output", "crash", "time_limit", "invalid"])
def test_a_sick_runner_costs_no_time_no_rank_and_no_candidate(db, cause):
    before, best = times(db), served(db)
    with pytest.raises(kf.KernelError, match="passed before failed on runner, so suspect that device"):
        simulate(40, trials=1, runner=(sick := failing(cause)), db=db)
    assert len(sick.measured) < 30
    assert before.items() < times(db).items() and served(db) == best
    assert simulate(40, db=db).trials == 10  # The candidate that the sick runner failed is among them.
    assert sorted(times(db).values()) == pytest.approx([1e-3 * (1 + number) for number in range(40)])


def test_rows_are_only_ever_added(db):
    def tables():
        return [{tuple(row) for row in rows(db, f"SELECT * FROM {name}")} for name in ("records", "retrials")]

    slower = SimulatedRunner(pace=lambda _: 3.0)
    half_sick = SimulatedRunner(lambda number, _: kf.Failure("crash") if number % 2 == 0 else 1.0 + number)
    for runner in (slower, half_sick, SimulatedRunner()):
        before = tables()
        simulate(40, trials=3, runner=runner, db=db)
        assert all(old < new for old, new in zip(before, tables(), strict=True))


def test_a_device_that_sickens_in_the_middle_of_a_run_withholds_nothing(tmp_path):
    def seconds(number, _):
        return kf.Failure("wrong_output") if len(runner.measured) > 12 else 1.0 + number

    with pytest.raises(kf.KernelError, match="suspect"):
        simulate(12, runner=(runner := SimulatedRunner(seconds)), db=tmp_path / "db")
    assert served(tmp_path / "db") == 0 and None not in times(tmp_path / "db").values()


def test_code_that_fails_where_others_pass_is_withheld_until_it_passes(db):
    best = served(db)
    runner = SimulatedRunner(lambda number, _: kf.Failure("crash") if number == best else 1e-3 * (1 + number))
    assert number_of(simulate(40, trials=1, runner=runner, db=db).schedule) == served(db) != best
    [line] = [line for line in exported(db) if line["failure"]]
    assert line["seconds"] is None and line["measured_seconds"] == pytest.approx(1e-3 * (1 + best))
    assert number_of(simulate(40, trials=1, db=db).schedule) == served(db) == best


def test_a_schedule_whose_new_code_is_wrong_is_not_served(db):
    best, miscompiling = served(db), ScriptedBuilder(lambda number: number + 100)
    with pytest.raises(kf.KernelError):
        simulate(40, trials=1, builder=miscompiling, runner=failing("wrong_output"), db=db)
    assert served(db) is None
    assert sum(line["measured_seconds"] is not None for line in exported(db)) == 30
    assert number_of(simulate(40, trials=1, db=db).schedule) == served(db) == best


def test_resuming_parses_a_bounded_part_of_the_history_and_repeats_none_of_it(tmp_path, monkeypatch):
    monkeypatch.setattr("kernelfarm.tuner.run.campaign._REPLAYED", 4)
    monkeypatch.setattr("kernelfarm.tuner.run.campaign._DUPLICATES_IN_A_ROW", 5)
    simulate(100, trials=90, runner=(first := SimulatedRunner()), db=tmp_path / "db")
    parsed, parse = [], kf.Trace.from_json
    monkeypatch.setattr(kf.Trace, "from_json", lambda text: parsed.append(text) or parse(text))
    assert simulate(100, builder=(builder := ScriptedBuilder()), db=tmp_path / "db").trials == 10
    assert len(parsed) < 30 and len(set(builder.built) & set(first.measured)) <= 5
