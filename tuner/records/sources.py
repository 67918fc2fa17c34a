"""Reading the records that are to be imported, from an export or from another database."""

import io
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

from ...compiler import Trace, Workload
from ...rpc.measurement import Failure
from ...rpc.transport.text import printable
from ...runtime.errors import ArgumentError
from ...runtime.module.arguments import check_threads
from ...runtime.targets.target import Target
from .records import Mode, Records, StoredTask
from .rows import DAMAGE, EXPORT_VERSION, Trial, checked_variants
from .store import RecordStore

_DATABASE_MAGIC = b"SQLite format 3\0"


@dataclass
class ForeignTask:
    """One task of a source. Its `stored.id` and its trials' runs mean nothing here."""

    stored: StoredTask
    keys: list[str]
    unchecked: str | None
    # Models' choices of variants, by their documents' keys.
    variants: dict[str, Any]
    # The trial that each schedule is ranked by there, by its trace's JSON.
    trials: dict[str, Trial] = field(default_factory=dict)


def read_source(path: Path) -> list[ForeignTask]:
    """All of it is read and checked before anything is stored. An export may come through a pipe."""
    try:
        with path.open("rb") as file:
            if not file.peek().startswith(_DATABASE_MAGIC):
                return _read_export(io.TextIOWrapper(file, "utf-8-sig", errors="replace"), str(path))
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}.") from None
    if not path.is_file():
        raise ArgumentError("a database cannot be read through a pipe. Give its file, or pipe its export.")
    records = Records(RecordStore(path, writable=False))
    try:
        return [_read_task(records, task) for task in records.tasks()]
    finally:
        records.close()


def _read_task(records: Records, task: StoredTask) -> ForeignTask:
    trials = {trace.to_json(): record.trial for record, trace in records.traces(records.of(task.id))}
    return ForeignTask(
        task, records.keys_of(task), records.unchecked(task.id), records.variants_with(task), trials
    )


def _read_export(lines: Iterable[str], name: str) -> list[ForeignTask]:
    tasks: dict[tuple[object, ...], ForeignTask] = {}
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            fields = json.loads(line)
            if (version := fields["version"]) > EXPORT_VERSION:
                raise ValueError(f"it has format {version}, newer than this kernelfarm's {EXPORT_VERSION}")
            identity = tuple(fields[each] for each in ("workload_hash", "target", "threads", "mode"))
            if identity not in tasks:
                tasks[identity] = _decode_task(fields)
            trace = Trace.from_json(json.dumps(fields["trace"]))
            tasks[identity].trials[trace.to_json()] = _decode_trial(fields)
        except (*DAMAGE, KeyError, AttributeError, OverflowError, RecursionError) as error:
            cause = f"it has no field {error}" if isinstance(error, KeyError) else printable(str(error))
            raise ArgumentError(
                f"line {number} of {name} is not a record from `kernelfarm export` ({cause}). "
                "Nothing was imported."
            ) from None
    return list(tasks.values())


def _decode_task(fields: dict[str, Any]) -> ForeignTask:
    workload, mode = Workload.from_json(json.dumps(fields["definition"])), fields["mode"]
    if workload.structural_hash != fields["workload_hash"]:
        raise ValueError("its definition does not match its hash")
    if mode not in get_args(Mode):
        raise ValueError(f"its mode is {mode!r:.40}")
    # The first release's export has only the target's identity.
    target = replace(Target.parse(fields["target"]), emulated=mode == "emulated")
    if "target_details" in fields:
        target = Target.from_json(json.dumps(fields["target_details"]))
    keys = [printable(key) for key in fields.get("keys", ())]
    unchecked = fields.get("unchecked")
    task = StoredTask(0, workload, target, check_threads(fields["threads"]), mode)
    variants = {printable(key): checked_variants(each) for key, each in fields.get("variants", {}).items()}
    return ForeignTask(task, keys, printable(unchecked) if unchecked else None, variants)


def _decode_trial(fields: dict[str, Any]) -> Trial:
    failed = fields["failure"]
    ranked_by = next(
        (each for each in reversed(fields.get("history", ())) if each["failure"] == failed), fields
    )
    seconds = None if failed else _number(fields["seconds"])
    if not (failed or seconds):
        raise ValueError("it has neither a time nor a failure")
    return Trial(
        run=0,
        elapsed=_number(ranked_by["elapsed"]) or 0.0,
        device=printable(ranked_by["device"]) if ranked_by["device"] else None,
        seconds=seconds,
        measured_seconds=_number(ranked_by["measured_seconds"]),
        spread=_number(ranked_by["spread"]),
        failure=Failure(str(failed["cause"]), str(failed["message"])) if failed else None,
        hops=int(bool(fields.get("imported"))),
    )


def _number(value: Any) -> float | None:
    if value is not None and not 0 <= value < math.inf:
        raise ValueError(f"it has {value!r:.40} for a time")
    return None if value is None else float(value)
