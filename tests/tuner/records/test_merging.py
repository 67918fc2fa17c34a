"""Importing a colleague's records. Candidates are numbers, and each machine gives them times of its own."""

import json
import shutil
from pathlib import Path

import kernelfarm as kf
import pytest
from support.lab import kernelfarm
from support.tuning import SimulatedRunner, doubling, exported, number_of, rows, simulate

FIXTURES = Path(__file__).parents[2] / "fixtures"


def machine(best, pace=1.0, wrong=None):
    def seconds(number, _):
        return kf.Failure("wrong_output") if number == wrong else pace * 1e-3 * (1 + abs(number - best))

    return SimulatedRunner(seconds)


def best(db):
    return number_of(kf.Database(db).best(doubling()))


def contents(db):
    tables = [row[0] for row in rows(db, "SELECT name FROM sqlite_master WHERE type = 'table'")]
    return {table: list(map(tuple, rows(db, f"SELECT * FROM {table}"))) for table in tables}


@pytest.fixture(params=["database", "export"])
def bring(request, tmp_path):
    def bring(source, db):
        if request.param == "export":
            with (tmp_path / "records.jsonl").open("w") as file:
                kf.Database(source).export(file)
        return kf.Database(db).merge(tmp_path / "records.jsonl" if request.param == "export" else source)

    return bring


def test_an_import_serves_the_sources_best_and_a_second_changes_nothing(tmp_path, bring):
    theirs, ours = tmp_path / "theirs", tmp_path / "ours"
    simulate(runner=machine(7, wrong=3), db=theirs)
    rows(theirs, "INSERT INTO keys SELECT 'pi', target FROM keys")
    assert bring(theirs, ours) == 20
    assert best(ours) == 7
    assert [each["failure"] for each in exported(ours)] == [each["failure"] for each in exported(theirs)]
    before = contents(ours), contents(theirs)
    assert before[0]["keys"] == [row for row in before[1]["keys"] if row[0] == "pi"]
    assert [bring(theirs, ours), bring(ours, theirs), bring(ours, ours)] == [0, 0, 0]
    assert (contents(ours), contents(theirs)) == before


@pytest.mark.parametrize("pace", [0.01, 100.0])
def test_imported_times_count_only_once_they_are_raced_here(tmp_path, bring, pace):
    theirs, ours, third = tmp_path / "theirs", tmp_path / "ours", tmp_path / "third"
    simulate(40, trials=2, runner=machine(30), db=ours)
    own = best(ours)
    simulate(40, runner=machine(30, pace), db=theirs)
    bring(theirs, ours)
    bring(ours, third)
    assert best(ours) == best(third) == own != 30
    # Here the source's best is wrong, and its runner-up is the best.
    result = simulate(40, trials=1, runner=machine(31, wrong=30), db=ours)
    assert (best(ours), result.best_seconds) == (31, pytest.approx(1e-3))
    before = contents(ours)
    assert (bring(theirs, ours), contents(ours)) == (0, before)
    simulate(40, trials=1, runner=(again := machine(31, wrong=30)), db=ours)
    assert 30 not in again.measured


def test_records_that_are_slower_here_never_displace_the_best(tmp_path, bring):
    theirs, ours = tmp_path / "theirs", tmp_path / "ours"
    simulate(40, trials=3, runner=machine(0), db=ours)
    own = best(ours)
    simulate(40, trials=15, runner=machine(39, 0.001), db=theirs)
    bring(theirs, ours)
    result = simulate(40, trials=1, runner=machine(own), db=ours)
    assert (best(ours), result.best_seconds) == (own, pytest.approx(1e-3))


def test_a_record_that_its_source_has_since_withheld_is_withheld_here(tmp_path, bring):
    theirs, ours = tmp_path / "theirs", tmp_path / "ours"
    simulate(runner=machine(0), db=theirs)
    bring(theirs, ours)
    simulate(runner=machine(0, wrong=0), db=theirs)
    bring(theirs, ours)
    assert best(ours) == best(theirs) == 1


def test_a_models_variants_come_along_unless_some_were_chosen_here(tmp_path, bring):
    def choose(db, weights):
        simulate(2, db=db)
        choice = {"weights": weights, "chosen": {"kernel": doubling().structural_hash}}
        rows(db, "INSERT INTO documents VALUES ('variants', 'model', 1, ?)", json.dumps(choice))

    def chosen(db):
        return [
            json.loads(row[0])["weights"]
            for row in rows(db, "SELECT content FROM documents WHERE key = 'model'")
        ]

    theirs, ours, empty = tmp_path / "theirs", tmp_path / "ours", tmp_path / "empty"
    choose(theirs, 1)
    choose(ours, 2)
    for db in (ours, empty, empty):
        bring(theirs, db)
    assert (chosen(ours), chosen(empty)) == ([2], [1])


@pytest.mark.slow
def test_the_command_reads_the_first_releases_files_and_a_pipe(tmp_path):
    db, export = tmp_path / "db", (FIXTURES / "records-v1.jsonl").read_text()
    assert "Imported 4 records." in kernelfarm("import", "-", "--db", db, input=export).stdout
    again = kernelfarm("import", shutil.copy(FIXTURES / "database-1.db", tmp_path), "--db", db)
    assert "Imported 0 records. 4 were in" in again.stdout
    assert kernelfarm("report", "--db", db, "-o", tmp_path / "page.html").returncode == 0
    assert "has not been checked or timed here" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ({"version": 2}, "newer than"),
        ({"seconds": -1}, "for a time"),
        ({"seconds": None}, "neither a time nor a failure"),
        ({"trace": {}}, "not a"),
        ({"workload_hash": "0"}, "does not match its hash"),
        ({"mode": "hot"}, "its mode"),
        ({"threads": 0}, "threads"),
        ({"target": "abacus"}, "not a target"),
        ({"failure": {"cause": "crash"}}, "no field 'message'"),
    ],
)
def test_a_damaged_export_is_refused_whole(tmp_path, damage, cause):
    first, second, *_ = (FIXTURES / "records-v1.jsonl").read_text().splitlines()
    (tmp_path / "export").write_text(f"{first}\n{json.dumps(json.loads(second) | damage)}\n")
    with pytest.raises(kf.ArgumentError, match=f"line 2 of .*{cause}.*Nothing was imported"):
        kf.Database(tmp_path / "db").merge(tmp_path / "export")
    assert not (tmp_path / "db").exists()
