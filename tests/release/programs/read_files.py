"""Open and use what write_files.py stored, and print all that can be seen. Usage: read_files.py FOLDER"""

import io
import json
import sys
from pathlib import Path

import kernelfarm as kf
from pickles import inputs_for, observe


def outputs(module):
    return {each.name: observe(module[each.name](*inputs_for(each.inputs))) for each in module.kernels}


def records(text):
    """Exported lines, with their documents opened: the text of those may take a later version."""
    lines = [json.loads(line) for line in text.splitlines()]
    for line in lines:
        workload = kf.Workload.from_json(json.dumps(line.pop("definition")))
        line["schedule"] = kf.Trace.from_json(json.dumps(line.pop("trace"))).apply(workload)
        del line["version"]
    return lines


def read(folder):
    database, exported = kf.Database(folder / "tuned.db"), io.StringIO()
    database.export(exported)
    stored = records(exported.getvalue())
    modules = {name: kf.load(folder / f"{name}.kfm") for name in ("cpu", "cuda", "simulated")}
    workload = kf.Workload.from_json((folder / "workload.json").read_text())
    schedule = kf.Trace.from_json((folder / "trace.json").read_text()).apply(kf.ops.matmul(4, 8, 8))
    best = database.best(stored[0]["schedule"].workload)
    # A later compiler may round differently, which these few digits hide.
    rounded = kf.build(workload)(*inputs_for(workload.inputs)).astype(float).round(4)
    return {
        "database": [stored, best, outputs(kf.build(best))],
        "exported records": records((folder / "records.jsonl").read_text()),
        "CPU module": [modules["cpu"], outputs(modules["cpu"])],
        "CUDA module": [modules["cuda"], modules["cuda"].source("ptx")],
        "simulated module": [modules["simulated"], outputs(modules["simulated"])],
        "workload": [workload, rounded],
        "trace": [schedule, outputs(kf.build(schedule))],
    }


if __name__ == "__main__":
    print(json.dumps(observe(read(Path(sys.argv[1])))))
