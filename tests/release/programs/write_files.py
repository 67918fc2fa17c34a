"""Store one of each kind of file in a folder. Usage: write_files.py FOLDER CALL..., for the calls to tune."""

import sys
from pathlib import Path

import kernelfarm as kf
from catalogue import workload_of
from pickles import example_schedule, example_workload

if __name__ == "__main__":
    folder, calls = Path(sys.argv[1]), sys.argv[2:]
    database = kf.Database(folder / "tuned.db")
    results = kf.tune_all(list(map(workload_of, calls)), trials=3 * len(calls), threads=1, db=database)
    with (folder / "records.jsonl").open("w") as file:
        database.export(file)
    kf.build([results[0].schedule, example_workload()], threads=2).save(folder / "cpu.kfm")
    kf.build(example_workload(), "nvidia/h100").save(folder / "cuda.kfm")
    kf.build(example_workload(), "nvidia/h100", simulate=True).save(folder / "simulated.kfm")
    (folder / "workload.json").write_text(example_workload().to_json())
    (folder / "trace.json").write_text(example_schedule().trace.to_json())
